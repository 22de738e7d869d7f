//! The jobs that work on a file: solving its positions, and checking its games.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use serde::Serialize;

use crate::alpha_beta::{MAX_EMPTIES, Searcher};
use crate::compute::Compute;
use crate::formats::{Record, obf, read_games};
use crate::rules::Move;
use crate::{Error, Result};

/// The positions of a file, solved.
#[derive(Clone, Debug, Serialize)]
pub struct Solutions {
    /// In the file's order.
    pub positions: Vec<Solved>,
}

/// One position's best play.
#[derive(Clone, Debug, Serialize)]
pub struct Solved {
    /// Where it is in the file.
    pub line: usize,
    /// Its empty squares.
    pub empties: u32,
    /// A best move, or `PA` if there is none.
    pub r#move: String,
    /// The final lead of the side to move.
    pub score: i32,
    /// The time that it took.
    pub seconds: f64,
}

/// Solves the positions of an OBF file, one on each thread. Threads that are left over help.
pub fn solve(path: &Path, threads: Option<usize>) -> Result<Solutions> {
    let compute = Compute { threads, ..Compute::default() };
    compute.check()?;
    let positions = obf::read(path)?;
    if let Some((line, it)) = positions.iter().find(|it| it.1.board.empties() > MAX_EMPTIES) {
        let (empties, limit) = (it.board.empties(), MAX_EMPTIES);
        return Err(Error::file(
            path,
            format!(
                "line {line}: it has {empties} empty squares, and the solver takes up to {limit}"
            ),
        ));
    }
    let (next, solved) = (AtomicUsize::new(0), vec![OnceLock::new(); positions.len()]);
    let at_once = compute.threads().min(positions.len());
    let work = || {
        let mut solver = Searcher::solver();
        solver.threads = compute.threads() / at_once;
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(&(line, position)) = positions.get(index) else { break };
            let began = Instant::now();
            let (score, best) = solver.solve(position.board);
            let (r#move, seconds) = (best.to_string(), began.elapsed().as_secs_f64());
            solved[index].get_or_init(|| Solved {
                line,
                empties: position.board.empties(),
                r#move,
                score,
                seconds,
            });
        }
    };
    thread::scope(|scope| (0..at_once).for_each(|_| drop(scope.spawn(work))));
    Ok(Solutions { positions: solved.into_iter().filter_map(OnceLock::into_inner).collect() })
}

/// The games of a file, all of which are legal.
#[derive(Clone, Debug, Serialize)]
pub struct Games {
    /// In the file's order.
    pub games: Vec<Replayed>,
}

/// One game, replayed.
#[derive(Clone, Debug, Serialize)]
pub struct Replayed {
    /// Black's name.
    pub black: String,
    /// White's name.
    pub white: String,
    /// Its moves, with `PA` for a pass.
    pub moves: String,
    /// Black's final lead, if the game was played to its end.
    pub score: Option<i32>,
}

/// Replays the games of a file, and writes them to the new GGF file `out`, one on each line.
pub fn replay(path: &Path, out: Option<&Path>) -> Result<Games> {
    let records = read_games(path)?;
    if let Some(out) = out {
        let written = File::create_new(out).map(BufWriter::new).and_then(|mut file| {
            records.iter().try_for_each(|record| writeln!(file, "{record}"))?;
            file.flush()
        });
        written.map_err(|cause| Error::file(out, cause))?;
    }
    let replayed = |record: &Record| Replayed {
        black: record.tag("PB").unwrap_or("?").into(),
        white: record.tag("PW").unwrap_or("?").into(),
        moves: record.game.moves().iter().map(Move::to_string).collect(),
        score: record.game.result(),
    };
    Ok(Games { games: records.iter().map(replayed).collect() })
}
