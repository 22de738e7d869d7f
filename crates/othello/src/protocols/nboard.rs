//! The engine's side of the NBoard protocol, version 2.

use std::io::{BufReader, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Instant;

use super::{EngineOptions, read_line, send};
use crate::Result;
use crate::formats::ggf;
use crate::rules::{Game, Position, Size, Stop};
use crate::search::{Strength, Thinker};

/// A depth of 8 is about the usual 800 simulations.
const SIMULATIONS_PER_SQUARED_DEPTH: u32 = 12;
const MAX_DEPTH: u32 = 60;
const DEEPEST_SOLVE: u32 = 20;

/// The pings that have been read and not yet answered. Thinking stops while there is one.
#[derive(Default)]
struct Pings {
    count: Mutex<i64>,
    any: AtomicBool,
}

impl Pings {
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
    let ((sender, lines), pings) = (mpsc::sync_channel(1024), engine.pings.clone());
    thread::spawn(move || {
        let mut input = BufReader::new(input);
        std::iter::from_fn(|| read_line(&mut input).transpose()).try_for_each(|line| {
            pings.add(line.as_ref().is_ok_and(|line| split(line).0 == "ping").into());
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
    game: Game,
    /// Set from a refused game or move until the next game, as an answer would be about another board.
    is_lost: bool,
    strength: Strength,
    pings: Arc<Pings>,
}

impl Engine {
    pub fn new(thinker: Thinker, strength: Strength) -> Self {
        let game = Game::new(Position::start(Size::EIGHT));
        Self { thinker, game, is_lost: false, strength, pings: Arc::default() }
    }

    /// Stops its thinking, as a ping that waits for its turn does.
    pub fn hurry(&self) {
        self.pings.add(1);
    }

    pub fn obey(
        &mut self,
        line: &str,
        say: &mut dyn FnMut(String),
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (board, stop) =
            (self.game.now().board, Stop { flag: Some(&self.pings.any), deadline: None });
        match split(line) {
            ("nboard", _) => say("set myname shardwise".into()),
            ("ping", number) => {
                self.pings.add(-1);
                say(format!("pong {number}"));
            }
            // It has no opening book, which is all that `learn` and `set contempt` are about.
            ("learn", _) => say("learned".into()),
            ("set", setting) => match split(setting) {
                ("game", record) => {
                    let parsed = ggf::parse(record);
                    self.is_lost = parsed.is_err();
                    self.game = parsed?.swap_remove(0).game;
                }
                ("depth", depth) => {
                    let depth =
                        depth.parse::<u32>().or(Err("a depth is a whole number"))?.min(MAX_DEPTH);
                    let simulations = SIMULATIONS_PER_SQUARED_DEPTH * depth * depth;
                    self.strength = Strength { simulations, exact: (depth + 4).min(DEEPEST_SOLVE) };
                }
                _ => {}
            },
            ("move" | "go" | "hint" | "analyze", _) if self.is_lost => {
                return Err("the position is unknown; send `set game`".into());
            }
            ("move", played) => {
                self.is_lost = true;
                let played = played.split(['/', ' ']).next().unwrap_or_default().parse()?;
                // A forced pass may go unsaid.
                let mover = self.game.now().turn;
                self.game
                    .play(played)
                    .or_else(|cause| self.game.play_as(mover.opponent(), played).or(Err(cause)))?;
                self.is_lost = false;
            }
            ("go", _) => {
                let began = Instant::now();
                let line = self.thinker.best(board, self.strength, stop)?;
                say(format!(
                    "=== {}/{:.2}/{:.2}",
                    line.moves[0],
                    line.margin,
                    began.elapsed().as_secs_f64()
                ));
            }
            ("hint", count) => {
                let count = count.parse().or(Err("`hint` takes a number of moves"))?;
                say("status thinking".into());
                for line in
                    self.thinker.lines(board, self.strength, count, stop)?.iter().take(count)
                {
                    let moves: Vec<_> = line.moves.iter().map(ToString::to_string).collect();
                    let depth = if line.is_exact { "100%".into() } else { moves.len().to_string() };
                    say(format!("search {} {:.2} 0 {depth}", moves.join("-"), line.margin));
                }
                say("status".into());
            }
            ("analyze", _) => {
                // From the end, so that what the solver and the cache have learnt serves earlier moves.
                for (made, position) in self.game.positions().iter().enumerate().rev() {
                    let line = self.thinker.best(position.board, self.strength, stop)?;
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
