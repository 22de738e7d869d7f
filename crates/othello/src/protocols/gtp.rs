//! The engine's side of GTP 2, as Othello programs use it.

use std::io::{BufRead, Write};
use std::str::FromStr;
use std::time::{Duration, Instant};

use serde_json::json;

use super::time_control::TimeControl;
use super::{EngineOptions, read_line, send};
use crate::Result;
use crate::clock::{Clock, Stop};
use crate::rules::{Colour, Game, Move, Position, Size, squares};
use crate::thinker::{Effort, Line, Strength, Thinker};

const COMMANDS: [&str; 23] = [
    "boardsize",
    "clear_board",
    "final_score",
    "genmove",
    "known_command",
    "komi",
    "list_commands",
    "list_games",
    "name",
    "play",
    "protocol_version",
    "quit",
    "reg_genmove",
    "set_game",
    "shardwise-evaluate",
    "shardwise-human",
    "shardwise-state",
    "shardwise-strength",
    "showboard",
    "time_left",
    "time_settings",
    "undo",
    "version",
];
/// Deeper, a ResNet would spend half of a visitor's time on a solution that may not come.
const VISITORS_DEEPEST_SOLVE: u32 = 16;
const SYNTAX: &str = "syntax error";

/// Answers the commands of `input`, until `quit` or its end.
pub fn gtp(options: &EngineOptions, mut input: impl BufRead, mut output: impl Write) -> Result<()> {
    let (mut thinker, mut session) = (options.thinker()?, Session::new(options.strength, None));
    while let Some(line) = read_line(&mut input)? {
        let reply = session.reply(&line, &mut thinker).unwrap_or_default();
        if !send(&mut output, &reply)? || session.has_quit {
            break;
        }
    }
    Ok(())
}

/// One controller's game and settings.
pub struct Session {
    game: Game,
    /// The game's length before each command that `undo` can take back.
    history: Vec<usize>,
    /// The colour that a person plays in this game. The page keeps it here, so that a reload or a
    /// second tab cannot take the other side.
    human: Option<Colour>,
    komi: f32,
    strength: Strength,
    time: TimeControl,
    longest_search: Option<Duration>,
    has_quit: bool,
}

impl Session {
    pub fn new(strength: Strength, longest_search: Option<Duration>) -> Self {
        let (game, history) = (Game::new(Position::start(Size::EIGHT)), Vec::new());
        Self {
            game,
            history,
            human: None,
            komi: 0.0,
            strength,
            time: TimeControl::default(),
            longest_search,
            has_quit: false,
        }
    }

    /// The whole reply to a line, with its closing empty line. None if it holds no command.
    pub fn reply(&mut self, line: &str, thinker: &mut Thinker) -> Option<String> {
        let line = line
            .split('#')
            .next()?
            .replace(|it: char| it.is_control() && it != '\t', "")
            .to_lowercase();
        let words: Vec<_> = line.split_whitespace().collect();
        let (id, words) = match words.split_first()? {
            (id, rest) if id.bytes().all(|it| it.is_ascii_digit()) => (*id, rest),
            _ => ("", &words[..]),
        };
        Some(match self.obey(words, thinker) {
            Ok(text) => format!("={id} {text}\n\n"),
            Err(cause) => format!("?{id} {cause}\n\n"),
        })
    }

    fn obey(&mut self, words: &[&str], thinker: &mut Thinker) -> Result<String, String> {
        match *words {
            ["protocol_version"] => return Ok("2".into()),
            ["name"] => return Ok("shardwise".into()),
            ["version"] => return Ok(env!("CARGO_PKG_VERSION").into()),
            ["known_command", name] => return Ok(COMMANDS.contains(&name).to_string()),
            ["list_commands"] => return Ok(COMMANDS.join("\n")),
            ["list_games"] => return Ok("Othello".into()),
            ["showboard"] => return Ok(self.picture()),
            ["final_score"] => return self.final_score(),
            ["shardwise-state"] => return Ok(self.state()),
            ["shardwise-evaluate"] => return self.evaluation(thinker),
            ["genmove", colour] => return self.generate(parse_colour(colour)?, true, thinker),
            ["reg_genmove", colour] => return self.generate(parse_colour(colour)?, false, thinker),
            ["quit"] => self.has_quit = true,
            ["set_game", "othello" | "reversi"] => {}
            ["set_game", ..] => return Err("unsupported game".into()),
            ["boardsize", side] => {
                self.start(Size::try_from(number::<usize>(side)?).or(Err("unacceptable size"))?)
            }
            ["clear_board"] => self.start(self.game.size()),
            ["komi", komi] => {
                self.komi = Some(number::<f32>(komi)?).filter(|it| it.is_finite()).ok_or(SYNTAX)?
            }
            ["play", colour, vertex] => self
                .play(parse_colour(colour)?, vertex.parse().or(Err(SYNTAX))?)
                .or(Err("illegal move"))?,
            ["undo"] => {
                let length = self.history.pop().ok_or("cannot undo")?;
                while self.game.moves().len() > length {
                    self.game.undo();
                }
            }
            ["time_settings", main, period, moves] => {
                self.time = TimeControl::new(seconds(main)?, seconds(period)?, number(moves)?)
            }
            ["time_left", colour, left, moves] => {
                self.time.correct(parse_colour(colour)?, seconds(left)?, number(moves)?)
            }
            ["shardwise-human", colour] => self.human = Some(parse_colour(colour)?),
            ["shardwise-strength", simulations, exact] => {
                let strength = Strength::new(number(simulations)?, number(exact)?);
                strength.check().map_err(|cause| cause.to_string())?;
                let deepest = self.longest_search.map_or(u32::MAX, |_| VISITORS_DEEPEST_SOLVE);
                self.strength = Strength { exact: strength.exact.min(deepest), ..strength };
            }
            [name, ..] if COMMANDS.contains(&name) => return Err(SYNTAX.into()),
            _ => return Err("unknown command".into()),
        }
        Ok(String::new())
    }

    fn start(&mut self, size: Size) {
        (self.game, self.history) = (Game::new(Position::start(size)), Vec::new());
        self.human = None;
        self.time.restart();
    }

    fn play(&mut self, colour: Colour, played: Move) -> Result<(), String> {
        let length = self.game.moves().len();
        // Referees from Go end a game with two passes. More than those are not kept.
        if played != Move::Pass || self.game.result().is_none() {
            self.game.play_as(colour, played)?;
        } else if self.history.ends_with(&[length; 2]) {
            return Ok(());
        }
        self.history.push(length);
        Ok(())
    }

    fn generate(
        &mut self,
        colour: Colour,
        plays: bool,
        thinker: &mut Thinker,
    ) -> Result<String, String> {
        let now = self.game.now();
        if colour != now.turn && now.board.moves() != 0 {
            return Err(format!("it is not {colour}'s turn"));
        }
        let position = Position {
            board: if colour == now.turn { now.board } else { now.board.passed() },
            turn: colour,
        };
        let began = Instant::now();
        let played =
            self.think(position, self.time.clock(colour), self.longest_search, thinker)?.moves[0];
        if plays {
            self.play(colour, played)?;
            self.time.charge(colour, began.elapsed());
        }
        Ok(vertex(played))
    }

    fn think(
        &self,
        position: Position,
        clock: Option<Clock>,
        longest: Option<Duration>,
        thinker: &mut Thinker,
    ) -> Result<Line, String> {
        let stop = Stop { flag: None, deadline: longest.map(|it| Instant::now() + it) };
        let effort = Effort { strength: self.strength, clock, stop };
        thinker.best(position.board, effort).map_err(|it| it.to_string())
    }

    fn final_score(&self) -> Result<String, String> {
        Ok(match self.game.result().ok_or("cannot score")? as f32 - self.komi {
            0.0 => "0".into(),
            lead @ 0.0.. => format!("B+{lead}"),
            lead => format!("W+{}", -lead),
        })
    }

    fn picture(&self) -> String {
        let spaced = |row: &str| row.chars().flat_map(|it| [' ', it]).collect::<String>();
        let now = self.game.now();
        let rows = (1..)
            .zip(now.rows(['X', 'O', '.']))
            .map(|(number, row)| format!("{number}{}\n", spaced(&row)));
        let [black, white] = [Colour::Black, Colour::White].map(|it| now.discs(it).count_ones());
        let turn =
            if now.board.is_over() { "game over".into() } else { format!("{} to move", now.turn) };
        let columns = spaced(&"ABCDEFGH"[..self.game.size().side()]);
        format!(
            "\n {columns}\n{}X (black) {black}, O (white) {white}, {turn}",
            rows.collect::<String>()
        )
    }

    fn state(&self) -> String {
        let now = self.game.now();
        let moves = self.game.moves().iter().zip(self.game.positions());
        let state = json!({
            "rows": now.rows(['X', 'O', '-']).collect::<Vec<_>>(),
            "turn": now.turn.to_string(),
            "legal": squares(now.board.moves()).map(|it| it.to_string()).collect::<Vec<_>>(),
            "moves": moves.map(|(&it, before)| [before.turn.to_string(), vertex(it)]).collect::<Vec<_>>(),
            "result": self.game.result(),
            "human": self.human.map(|it| it.to_string()),
        });
        state.to_string()
    }

    /// For Black, whoever is to move.
    fn evaluation(&self, thinker: &mut Thinker) -> Result<String, String> {
        // A visitor's next move waits for it.
        let longest = self.longest_search.map(|it| it / 10);
        let line = self.think(self.game.now(), None, longest, thinker)?;
        let sign = self.game.now().turn.sign() as f32;
        let moves: Vec<_> = line.moves.iter().copied().map(vertex).collect();
        Ok(json!({ "value": sign * line.value, "lead": sign * line.margin, "exact": line.is_exact, "line": moves }).to_string())
    }
}

fn vertex(played: Move) -> String {
    if played == Move::Pass { "pass".into() } else { played.to_string() }
}

fn parse_colour(word: &str) -> Result<Colour, &'static str> {
    match word {
        "b" | "black" => Ok(Colour::Black),
        "w" | "white" => Ok(Colour::White),
        _ => Err(SYNTAX),
    }
}

fn number<T: FromStr>(word: &str) -> Result<T, &'static str> {
    word.parse().or(Err(SYNTAX))
}

fn seconds(word: &str) -> Result<Duration, &'static str> {
    let seconds = Some(number::<f64>(word)?).filter(|&it| it <= u32::MAX.into());
    Duration::try_from_secs_f64(seconds.ok_or(SYNTAX)?).or(Err(SYNTAX))
}
