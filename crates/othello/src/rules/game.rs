//! Positions with colours, and the moves that led to them.

use std::fmt;

use super::{Board, Move, Size, Square, squares};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Colour {
    Black,
    White,
}

impl Colour {
    pub fn opponent(self) -> Self {
        if self == Self::Black { Self::White } else { Self::Black }
    }

    /// Turns a lead of Black's into one of this colour's, and back.
    pub fn sign(self) -> i32 {
        if self == Self::Black { 1 } else { -1 }
    }

    /// The colour of a disc or a turn, as any of the usual formats writes it.
    fn of_mark(mark: char) -> Option<Self> {
        match mark.to_ascii_uppercase() {
            'X' | '*' | 'B' => Some(Self::Black),
            'O' | 'W' => Some(Self::White),
            _ => None,
        }
    }
}

impl fmt::Display for Colour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Black { "black" } else { "white" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Position {
    pub board: Board,
    pub turn: Colour,
}

impl Position {
    pub fn start(size: Size) -> Self {
        Self { board: Board::start(size), turn: Colour::Black }
    }

    /// Reads the squares row by row, and then the side to move. Spaces do not count.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut marks = text.chars().filter(|it| !it.is_whitespace());
        let size = match marks.clone().count() {
            17 => Size::try_from(4)?,
            37 => Size::try_from(6)?,
            65 => Size::EIGHT,
            16 | 36 | 64 => return Err("the side to move, X or O, must follow the squares".into()),
            count => {
                return Err(format!(
                    "a position is 64, 36 or 16 squares and the side to move, but this has \
                     {count} characters"
                ));
            }
        };
        let mut black = Board { own: 0, other: 0, size };
        for (square, mark) in squares(size.mask()).zip(marks.clone()) {
            match Colour::of_mark(mark) {
                Some(Colour::Black) => black.own |= square.bit(),
                Some(Colour::White) => black.other |= square.bit(),
                None if "-._".contains(mark) => {}
                None => return Err(format!("{square} holds {mark:?}, and not X, O or -")),
            }
        }
        match marks.next_back().and_then(Colour::of_mark) {
            Some(turn @ Colour::Black) => Ok(Self { board: black, turn }),
            Some(turn) => Ok(Self { board: black.passed(), turn }),
            None => Err("the side to move is neither X nor O".into()),
        }
    }

    pub fn discs(self, colour: Colour) -> u64 {
        if colour == self.turn { self.board.own } else { self.board.other }
    }

    /// The rows from the top, with these marks for black, white and empty.
    pub fn rows(self, [black, white, empty]: [char; 3]) -> impl Iterator<Item = String> {
        let side = self.board.size.side();
        let mark = move |square: Square| match square.bit() {
            bit if self.discs(Colour::Black) & bit != 0 => black,
            bit if self.discs(Colour::White) & bit != 0 => white,
            _ => empty,
        };
        (0..side).map(move |row| (0..side).map(|column| mark(Square::at(row, column))).collect())
    }

    pub fn must_pass(self) -> bool {
        self.board.moves() == 0 && !self.board.is_over()
    }

    /// The position after `played`, or why that is illegal.
    pub fn after(self, played: Move) -> Result<Self, String> {
        let board = match played {
            _ if self.board.is_over() => {
                return Err(format!("{played} comes after the game's end"));
            }
            Move::Pass if self.must_pass() => self.board.passed(),
            Move::Pass => return Err(format!("{} has a move, and may not pass", self.turn)),
            Move::Place(square) if self.board.moves() & square.bit() != 0 => {
                self.board.play(square)
            }
            Move::Place(square) => return Err(format!("{} may not play {square}", self.turn)),
        };
        Ok(Self { board, turn: self.turn.opponent() })
    }
}

/// Legal moves from any position, passes among them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Game {
    /// One more than the moves.
    positions: Vec<Position>,
    moves: Vec<Move>,
}

impl Game {
    pub fn new(start: Position) -> Self {
        Self { positions: vec![start], moves: Vec::new() }
    }

    /// The usual start and `placed` random discs, or fewer if the game ends.
    pub fn random(size: Size, placed: usize, rng: &mut fastrand::Rng) -> Self {
        let mut game = Self::new(Position::start(size));
        for _ in 0..placed {
            let moves: Vec<_> = squares(game.now().board.moves()).collect();
            let Some(square) = rng.choice(moves) else { break };
            game.play(Move::Place(square)).expect("it is one of the legal moves");
            game.pass_if_forced();
        }
        game
    }

    pub fn now(&self) -> Position {
        self.positions[self.moves.len()]
    }

    pub fn positions(&self) -> &[Position] {
        &self.positions
    }

    pub fn moves(&self) -> &[Move] {
        &self.moves
    }

    pub fn size(&self) -> Size {
        self.now().board.size
    }

    pub fn play(&mut self, played: Move) -> Result<(), String> {
        self.positions.push(self.now().after(played)?);
        self.moves.push(played);
        Ok(())
    }

    /// Plays for `colour`, after the other side's pass if that was forced and went unsaid.
    pub fn play_as(&mut self, colour: Colour, played: Move) -> Result<(), String> {
        if colour != self.now().turn {
            if !self.now().must_pass() && !self.now().board.is_over() {
                return Err(format!("it is not {colour}'s turn"));
            }
            Position { board: self.now().board.passed(), turn: colour }.after(played)?;
            self.pass_if_forced();
        }
        self.play(played)
    }

    pub fn pass_if_forced(&mut self) -> bool {
        self.play(Move::Pass).is_ok()
    }

    pub fn undo(&mut self) -> Option<Move> {
        self.moves.pop().inspect(|_| self.positions.truncate(self.moves.len() + 1))
    }

    /// Black's lead, once the game is over.
    pub fn result(&self) -> Option<i32> {
        let Position { board, turn } = self.now();
        board.is_over().then(|| board.score() * turn.sign())
    }
}
