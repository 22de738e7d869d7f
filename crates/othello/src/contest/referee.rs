//! Plays one game, keeps its clocks and writes it down.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::formats::Record;
use crate::players::{Answer, Player, Turn};
use crate::rules::{Colour, Game};

pub struct Seat<'a> {
    pub name: &'a str,
    pub player: &'a mut dyn Player,
    pub elo: f64,
    pub time: Option<Duration>,
}

pub struct Finished {
    pub record: Record,
    /// Black's lead. A game that is resigned or lost on time counts as lost by every disc.
    pub lead: i32,
}

/// Plays on from `opening`, with Black in the first seat. None if it was stopped.
pub fn play(
    opening: &Game,
    mut seats: [Seat<'_>; 2],
    stop: &AtomicBool,
) -> Result<Option<Finished>, String> {
    let mut record = Record::new(opening.clone());
    record.add_tag("PC", "shardwise");
    for (seat, [name, rating, time]) in seats.iter().zip([["PB", "RB", "TB"], ["PW", "RW", "TW"]]) {
        record.add_tag(name, seat.name.replace(char::is_control, " "));
        record.add_tag(rating, seat.elo);
        if let Some(seconds) = seat.time.map(|it| it.as_secs()) {
            record.add_tag(time, format!("{}:{:02}", seconds / 60, seconds % 60));
        }
    }
    let mut used = [Duration::ZERO; 2];
    let (lead, ending) = loop {
        if record.game.pass_if_forced() {
            record.notes.push(String::new());
        } else if let Some(lead) = record.game.result() {
            break (lead, "");
        }
        let colour = record.game.now().turn;
        let (seat, used) = (
            &mut seats[usize::from(colour == Colour::White)],
            &mut used[usize::from(colour == Colour::White)],
        );
        let (clock, began) =
            (seat.time.map(|whole| (whole, whole.saturating_sub(*used))), Instant::now());
        let answer = seat.player.answer(&Turn { game: &record.game, clock, stop });
        let taken = began.elapsed();
        *used += taken;

        let moves: String = record.game.moves().iter().map(ToString::to_string).collect();
        let blame = |cause: String| {
            format!("{} {cause}\nIt had {colour}, after the moves `{moves}`.", seat.name)
        };
        let forfeit = -colour.sign() * opening.size().area() as i32;
        match answer {
            _ if stop.load(Ordering::Relaxed) => return Ok(None),
            Err(cause) => return Err(blame(cause)),
            Ok(_) if seat.time.is_some_and(|whole| *used > whole) => break (forfeit, ":t"),
            Ok(Answer::Resign) => break (forfeit, ":r"),
            Ok(Answer::Play(played, margin)) => {
                record
                    .game
                    .play(played)
                    .map_err(|cause| blame(format!("played an illegal move: {cause}")))?;
                let margin = margin.map(|it| format!("{it:.2}")).unwrap_or_default();
                record.notes.push(format!("/{margin}/{:.2}", taken.as_secs_f64()));
            }
        }
    };
    record.add_result(lead, ending);
    Ok(Some(Finished { record, lead }))
}
