//! The engine's side of the NBoard protocol, version 2.

use std::io::{BufReader, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::{EngineOptions, read_line, send};
use crate::Result;
use crate::clock::{OVERHEAD, Stop};
use crate::formats::{Record, ggf};
use crate::rules::{Game, Position, Size};
use crate::thinker::{Effort, Strength, Thinker};

const MAX_DEPTH: u32 = 60;
const DEEPEST_SOLVE: u32 = 20;

/// The `ping`s and `quit`s that have been read and not yet obeyed. Thinking stops while there is one.
#[derive(Default)]
struct Interruptions {
    count: Mutex<i64>,
    any: AtomicBool,
}

impl Interruptions {
    fn add(&self, change: i64) {
        let mut count = self.count.lock().expect("nothing panics with it");
        *count += change;
        self.any.store(*count > 0, Ordering::Relaxed);
    }
}

/// Answers the commands of `input`, until `quit` or its end.
pub fn nboard(
    options: &EngineOptions,
    input: impl Read + Send + 'static,
    mut output: impl Write,
) -> Result<()> {
    let mut engine = Engine::new(options.thinker()?, options.strength);
    let ((sender, lines), interruptions) = (mpsc::sync_channel(1024), engine.interruptions.clone());
    thread::spawn(move || {
        let mut input = BufReader::new(input);
        std::iter::from_fn(|| read_line(&mut input).transpose()).try_for_each(|line| {
            let interrupts = |line: &String| matches!(split(line).0, "ping" | "quit");
            interruptions.add(line.as_ref().is_ok_and(interrupts).into());
            sender.send(line).map_err(drop)
        })
    });
    for line in lines {
        let line = line?;
        if split(&line).0 == "quit" {
            break;
        }
        let mut sent = Ok(true);
        let mut say = |text: String| sent = send(&mut output, &(text + "\n"));
        if let Err(cause) = engine.obey(&line, &mut say) {
            say(format!("status error: {cause}"));
        }
        if !sent? {
            break;
        }
    }
    Ok(())
}

/// The first word, and the rest.
fn split(line: &str) -> (&str, &str) {
    let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
    (word, rest.trim_start())
}

pub struct Engine {
    thinker: Thinker,
    record: Record,
    /// Set from a refused game or move until the next game, as an answer would be about another board.
    is_lost: bool,
    /// The position of the last `go`, and how long that took.
    thought: Option<(Position, Duration)>,
    strength: Strength,
    interruptions: Arc<Interruptions>,
}

impl Engine {
    pub fn new(thinker: Thinker, strength: Strength) -> Self {
        let record = Record::new(Game::new(Position::start(Size::EIGHT)));
        Self {
            thinker,
            record,
            is_lost: false,
            thought: None,
            strength,
            interruptions: Arc::default(),
        }
    }

    /// Stops its thinking, as a ping that waits for its turn does.
    pub fn hurry(&self) {
        self.interruptions.add(1);
    }

    pub fn obey(
        &mut self,
        line: &str,
        say: &mut dyn FnMut(String),
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (now, stop) =
            (self.record.game.now(), Stop { flag: Some(&self.interruptions.any), deadline: None });
        let effort = Effort { strength: self.strength, clock: None, stop };
        let (began, nodes) = (Instant::now(), self.thinker.nodes());
        let statistics = |thinker: &Thinker| {
            format!("nodestats {} {:.3}", thinker.nodes() - nodes, began.elapsed().as_secs_f64())
        };
        match split(line) {
            ("nboard", _) => say("set myname shardwise".into()),
            ("ping", number) => {
                self.interruptions.add(-1);
                say(format!("pong {number}"));
            }
            // It has no opening book, which is all that `learn` and `set contempt` are about.
            ("learn", _) => say("learned".into()),
            ("set", setting) => match split(setting) {
                ("game", record) => {
                    let parsed = ggf::parse(record);
                    self.is_lost = parsed.is_err();
                    self.record = parsed?.swap_remove(0);
                }
                ("depth", depth) => {
                    let depth =
                        depth.parse::<u32>().or(Err("a depth is a whole number"))?.min(MAX_DEPTH);
                    let exact = (depth + 4).min(DEEPEST_SOLVE);
                    self.strength = Strength { simulations: None, exact, plies: Some(depth) };
                }
                _ => {}
            },
            ("move" | "go" | "hint" | "analyze", _) if self.is_lost => {
                return Err("the position is unknown; send `set game`".into());
            }
            ("move", played) => {
                self.is_lost = true;
                // Some programs put spaces for the slashes.
                let played = played.replace(' ', "/");
                let (played, note) = played.split_at(played.find('/').unwrap_or(played.len()));
                let played = played.parse()?;
                // The engine's own move may come back without the time that it took.
                let own =
                    self.thought.take().filter(|it| it.0 == now && Record::time_in(note).is_none());
                let note =
                    &own.map_or(note.into(), |it| format!("//{}", (it.1 + OVERHEAD).as_secs_f64()));
                // A forced pass may go unsaid.
                let mut play = |colour| self.record.play(colour, played, note);
                play(now.turn).or_else(|cause| play(now.turn.opponent()).or(Err(cause)))?;
                self.is_lost = false;
            }
            ("go", _) => {
                let line = self
                    .thinker
                    .best(now.board, Effort { clock: self.record.clock(), ..effort })?;
                say(statistics(&self.thinker));
                let seconds = self.thought.insert((now, began.elapsed())).1.as_secs_f64();
                say(format!("=== {}/{:.2}/{seconds:.3}", line.moves[0], line.margin));
            }
            ("hint", count) => {
                let count = count.parse().or(Err("`hint` takes a number of moves"))?;
                say("status thinking".into());
                for line in self.thinker.lines(now.board, count, effort)?.iter().take(count) {
                    let moves: Vec<_> = line.moves.iter().map(ToString::to_string).collect();
                    let depth = if line.is_exact { "100%".into() } else { line.depth.to_string() };
                    say(format!("search {} {:.2} 0 {depth}", moves.join("-"), line.margin));
                }
                say(statistics(&self.thinker));
                say("status".into());
            }
            ("analyze", _) => {
                // From the end, so that what the solver and the cache have learnt serves earlier moves.
                for (made, position) in self.record.game.positions().iter().enumerate().rev() {
                    let line = self.thinker.best(position.board, effort)?;
                    if stop.is_due() {
                        break;
                    }
                    say(format!("analysis {made} {:.2}", line.margin));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
