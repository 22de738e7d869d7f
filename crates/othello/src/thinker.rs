//! A net with its search, as it plays and analyses.

use std::sync::Arc;

use crate::Result;
use crate::alpha_beta::{self, Depth, Limits, Searcher};
use crate::clock::{Clock, Stop};
use crate::compute::Compute;
use crate::error::check_range;
use crate::mcts::Puct;
use crate::model::{Model, utility};
use crate::resnet::Server;
use crate::rules::{Board, Move};

/// An NNUE's positions for each simulation. They take about as long as a ResNet's one.
const NODES_PER_SIMULATION: u64 = 500;

/// How hard a net thinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strength {
    /// Simulations for a move. With 0 it plays its first choice. By default they are
    /// [`USUAL_SIMULATIONS`](Self::USUAL_SIMULATIONS), or as many as a clock allows.
    pub simulations: Option<u32>,
    /// It solves positions with up to this many empty squares.
    pub exact: u32,
    /// The most plies that an NNUE looks ahead before that.
    pub plies: Option<u32>,
}

impl Strength {
    /// Without a clock.
    pub const USUAL_SIMULATIONS: u32 = 800;
    /// A ResNet's tree of this many takes about 150 MB.
    pub const MAX_SIMULATIONS: u32 = 200_000;

    pub(crate) fn new(simulations: u32, exact: u32) -> Self {
        Self { simulations: Some(simulations), exact, plies: None }
    }

    pub(crate) fn check(self) -> Result<()> {
        check_range("--sims", self.simulations.unwrap_or(0), 0..=Self::MAX_SIMULATIONS)?;
        check_range("--exact", self.exact, 0..=alpha_beta::MAX_EMPTIES)
    }

    /// For an NNUE that has no clock.
    pub(crate) fn limits(self) -> Limits<'static> {
        let usual = self.plies.map_or(Self::USUAL_SIMULATIONS, |_| Self::MAX_SIMULATIONS);
        let nodes = u64::from(self.simulations.unwrap_or(usual)) * NODES_PER_SIMULATION;
        Limits { nodes: Some(nodes), plies: self.plies, exact: self.exact, ..Limits::default() }
    }
}

impl Default for Strength {
    fn default() -> Self {
        Self { simulations: None, exact: 12, plies: None }
    }
}

/// What bounds one search.
#[derive(Clone, Copy, Default)]
pub struct Effort<'a> {
    pub strength: Strength,
    /// That of the side to move.
    pub clock: Option<Clock>,
    pub stop: Stop<'a>,
}

/// A move with the play that is expected to follow, and its worth to the side that makes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub moves: Vec<Move>,
    /// From -1 to 1.
    pub value: f32,
    /// The final lead, in discs.
    pub margin: f32,
    pub is_exact: bool,
    /// The plies that the search has looked ahead. All lines of one search have the same.
    pub depth: u32,
}

enum Search {
    AlphaBeta(Searcher),
    Puct(Puct),
}

pub struct Thinker(Search);

/// Starts thinkers, whose ResNets all share one server.
pub struct Thinkers<'a> {
    compute: &'a Compute,
    server: Option<Arc<Server>>,
}

impl<'a> Thinkers<'a> {
    pub fn new(compute: &'a Compute) -> Result<Self> {
        compute.check().map(|()| Self { compute, server: None })
    }

    pub fn start(&mut self, model: Model) -> Result<Thinker> {
        let thinker = Thinker(match model {
            Model::Nnue(net) => Search::AlphaBeta(Searcher::new(net)),
            Model::Resnet(net) => {
                let running = self.server.take();
                let server =
                    running.map_or_else(|| Server::start(self.compute).map(Arc::new), Ok)?;
                Search::Puct(Puct::new(self.server.insert(server).clone(), net))
            }
        });
        Ok(thinker.twin(self.compute.threads(), None))
    }
}

impl Thinker {
    /// Another of the same net, with nothing remembered. Its alpha-beta searches take so many
    /// `threads`, and a table of up to so much `memory`.
    pub fn twin(&self, threads: usize, memory: Option<usize>) -> Self {
        let fit = |searcher: &mut Searcher| {
            (searcher.threads, searcher.memory) = (threads, memory.unwrap_or(searcher.memory));
        };
        let mut twin = match &self.0 {
            Search::AlphaBeta(it) => Search::AlphaBeta(Searcher::new(it.net().clone())),
            Search::Puct(it) => Search::Puct(it.twin()),
        };
        match &mut twin {
            Search::AlphaBeta(searcher) | Search::Puct(Puct { solver: searcher, .. }) => {
                fit(searcher)
            }
        }
        Self(twin)
    }

    /// The positions that it has visited so far.
    pub fn nodes(&self) -> u64 {
        match &self.0 {
            Search::AlphaBeta(it) => it.nodes,
            Search::Puct(it) => it.simulations + it.solver.nodes,
        }
    }

    /// The best line. It starts with a pass if the side to move has no move, or the game is over.
    pub fn best(&mut self, board: Board, effort: Effort<'_>) -> Result<Line> {
        Ok(self.lines(board, 1, effort)?.swap_remove(0))
    }

    /// The `count` best lines, from the best. There is one at least, however soon it is stopped.
    pub fn lines(&mut self, board: Board, count: usize, effort: Effort<'_>) -> Result<Vec<Line>> {
        let Effort { strength, clock, stop } = effort;
        if board.is_over() {
            let margin = board.score() as f32;
            let value = utility(margin, 0.0, board.size);
            return Ok(vec![Line {
                moves: vec![Move::Pass],
                value,
                margin,
                is_exact: true,
                depth: 0,
            }]);
        } else if board.moves() == 0 {
            // A pass is not worth time from the clock.
            let effort = Effort { clock: clock.map(|_| Clock::default()), ..effort };
            let reply = self.best(board.passed(), effort)?;
            let moves = [&[Move::Pass], &reply.moves[..]].concat();
            let (value, margin) = (-reply.value, 0.0 - reply.margin);
            return Ok(vec![Line { moves, value, margin, ..reply }]);
        }
        let pace = clock.map(|it| it.pace(board));
        match &mut self.0 {
            Search::AlphaBeta(searcher) => {
                let mut limits = Limits { pace, stop, ..strength.limits() };
                if let Some(pace) = pace {
                    limits.nodes = strength.simulations.and(limits.nodes);
                    limits.stop = stop.by(pace.began + pace.most);
                }
                Ok(alpha_beta_lines(searcher, board, count, limits))
            }
            Search::Puct(puct) => {
                let of_plies = strength.plies.map(Puct::simulations_for);
                let usual = pace.map_or(Strength::USUAL_SIMULATIONS, |_| Strength::MAX_SIMULATIONS);
                let simulations = strength.simulations.or(of_plies).unwrap_or(usual);
                let stop = pace.map_or(stop, |it| stop.by(it.began + it.aim));
                if board.empties() <= strength.exact {
                    // If the solver cannot finish, half of the time is left for the net.
                    let limits = Limits { stop: stop.halfway(), ..Limits::none() };
                    let lines = alpha_beta_lines(&mut puct.solver, board, count, limits);
                    if lines[0].is_exact {
                        return Ok(lines);
                    }
                }
                puct.lines(board, simulations, strength.exact, count, stop)
            }
        }
    }
}

fn alpha_beta_lines(
    searcher: &mut Searcher,
    board: Board,
    count: usize,
    limits: Limits<'_>,
) -> Vec<Line> {
    let found = searcher.search(board, count, limits);
    let (is_exact, depth) = (found.depth == Depth::EXACT, found.depth.plies(board.empties()));
    // About how far off a score still is.
    let spread = if is_exact { 0.0 } else { 2.0 + (board.empties() - depth) as f32 / 8.0 };
    let line = |it: &alpha_beta::Scored| Line {
        moves: searcher.line(board, it.square, found.depth),
        value: utility(it.discs(), spread, board.size),
        margin: it.discs(),
        is_exact,
        depth,
    };
    found.moves.iter().map(line).collect()
}
