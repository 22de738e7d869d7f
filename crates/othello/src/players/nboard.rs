//! An outside engine that speaks the NBoard protocol.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::{Answer, Player, Process, Turn};
use crate::formats::Record;

pub struct NboardEngine {
    process: Process,
    pings: u64,
}

impl NboardEngine {
    /// Waits until it is ready, so that its start is not on its clock.
    pub fn new(mut process: Process, depth: u32, stop: &AtomicBool) -> Result<Self, String> {
        process.tell("nboard 2");
        process.tell(&format!("set depth {depth}"));
        let mut engine = Self { process, pings: 0 };
        engine.ping(stop).map(|()| engine)
    }

    /// Whatever it says before the pong is about an earlier position.
    fn ping(&mut self, stop: &AtomicBool) -> Result<(), String> {
        self.pings += 1;
        let number = self.pings.to_string();
        let is_pong = |line: &str| line.split_whitespace().eq(["pong", &number]).then_some(());
        self.process.ask(&format!("ping {number}"), (Duration::ZERO, stop), is_pong)
    }
}

impl Player for NboardEngine {
    fn answer(&mut self, turn: &Turn<'_>) -> Result<Answer, String> {
        let left = turn.clock.map_or(Duration::ZERO, |(_, left)| left);
        let mut record = Record::new(turn.game.clone());
        if turn.clock.is_some() {
            // A clock has whole seconds, so the rest of one is charged to the engine's last move.
            let (game, mut seconds) = (turn.game, left.as_secs());
            let mut movers = game.positions()[..game.moves().len()].iter().map(|it| it.turn);
            if let Some(last) = movers.rposition(|it| it == game.now().turn) {
                seconds += 1;
                record.notes[last] = format!("//{:.3}", seconds as f64 - left.as_secs_f64());
            }
            record.add_tag("TI", format!("{}:{:02}", seconds / 60, seconds.max(1) % 60));
        }
        self.process.tell(&format!("set game {record}"));
        self.ping(turn.stop)?;

        // A banner's rule of equals signs is no answer.
        let reply = self.process.ask("go", (left, turn.stop), |line| {
            line.strip_prefix("===")
                .filter(|it| !it.starts_with('='))
                .map(|it| it.trim().to_owned())
        })?;
        let mut parts = reply.split(['/', ' ', '\t']);
        let played = parts
            .next()
            .unwrap_or_default()
            .parse()
            .map_err(|cause| format!("gave no move: {cause}"))?;
        Ok(Answer::Play(
            played,
            parts.next().and_then(|it| it.parse().ok()).filter(|it: &f32| it.is_finite()),
        ))
    }
}
