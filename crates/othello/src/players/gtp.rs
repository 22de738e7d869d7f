//! An outside engine that speaks GTP.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::{Answer, Player, Process, Turn};
use crate::error::excerpt;
use crate::rules::{Game, Move, Position, Size, Symmetry, squares};

pub struct GtpEngine {
    process: Process,
    /// The game as far as the engine knows it.
    known: Option<Game>,
}

impl GtpEngine {
    /// Waits until it is ready, so that its start is not on its clock.
    pub fn new(process: Process, stop: &AtomicBool) -> Result<Self, String> {
        let (mut engine, game) =
            (Self { process, known: None }, Game::new(Position::start(Size::EIGHT)));
        engine.offer("set_game Othello", &Turn { game: &game, clock: None, stop }).map(|_| engine)
    }

    /// How to turn `game` so that it has the usual start. GTP cannot set up any other.
    pub fn view_of(game: &Game) -> Option<Symmetry> {
        let (start, usual) = (game.positions()[0], Position::start(game.size()));
        Symmetry::all().find(|it| Position { board: it.board(start.board), ..start } == usual)
    }

    /// The outer error is a crash or a hang, and the inner one a refusal.
    fn offer(&mut self, command: &str, turn: &Turn<'_>) -> Result<Result<String, String>, String> {
        let left = turn.clock.map_or(Duration::ZERO, |(_, left)| left);
        self.process.ask(command, (left, turn.stop), |line| {
            let text = line
                .strip_prefix(['=', '?'])
                .filter(|it| it.is_empty() || it.starts_with([' ', '\t']))?;
            Some(if line.starts_with('=') {
                Ok(text.trim().into())
            } else {
                Err(text.trim().into())
            })
        })
    }

    fn demand(&mut self, command: &str, turn: &Turn<'_>) -> Result<String, String> {
        self.offer(command, turn)?
            .map_err(|cause| format!("refused `{command}`: {}", excerpt(&cause)))
    }

    /// Brings the engine's board to the present position.
    fn catch_up(&mut self, turn: &Turn<'_>, symmetry: Symmetry) -> Result<(), String> {
        let (game, known) = (turn.game, self.known.take());
        let known = known.filter(|it| game.positions().starts_with(it.positions()));
        if known.is_none() {
            self.demand(&format!("boardsize {}", game.size()), turn)?;
            self.demand("clear_board", turn)?;
            if let Some((whole, _)) = turn.clock {
                let _ = self
                    .offer(&format!("time_settings {} 0 0", whole.as_secs_f64().round()), turn)?;
            }
        }
        for (played, before) in
            game.moves().iter().zip(game.positions()).skip(known.map_or(0, |it| it.moves().len()))
        {
            match *played {
                // Some engines need to hear of a pass, and others refuse to.
                Move::Pass => drop(self.offer(&format!("play {} pass", before.turn), turn)?),
                Move::Place(square) => drop(self.demand(
                    &format!("play {} {}", before.turn, symmetry.square(square, game.size())),
                    turn,
                )?),
            }
        }
        Ok(())
    }
}

impl Player for GtpEngine {
    fn answer(&mut self, turn: &Turn<'_>) -> Result<Answer, String> {
        let size = turn.game.size();
        let symmetry = Self::view_of(turn.game).ok_or("cannot be told an unusual start")?;
        self.catch_up(turn, symmetry)?;

        let colour = turn.game.now().turn;
        if let Some((_, left)) = turn.clock {
            let _ = self.offer(&format!("time_left {colour} {} 0", left.as_secs()), turn)?;
        }
        let reply = self.demand(&format!("genmove {colour}"), turn)?;
        if reply.eq_ignore_ascii_case("resign") {
            return Ok(Answer::Resign);
        }
        let said = reply.parse().map_err(|cause| format!("gave no move: {cause}"))?;
        let meant = squares(size.mask()).find(|&it| Move::Place(symmetry.square(it, size)) == said);
        let (played, mut game) = (meant.map_or(said, Move::Place), turn.game.clone());
        self.known = game.play(played).ok().map(|()| game);
        Ok(Answer::Play(played, None))
    }
}
