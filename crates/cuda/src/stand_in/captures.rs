//! Holds workers to NCCL's rule for graphs: all capture at the same moment, and all launch the graph
//! of the same capture. Where GPUs would hang, the stand-in fails.

use std::fmt;

use crate::{CudaError, Group, Result};

/// What a worker is about to do with a joint schedule.
#[derive(Clone, Copy)]
pub(super) enum Action {
    Capture,
    Launch,
    /// It runs the launches one by one, with no graph.
    Time,
}

/// Waits for the other workers, and fails unless all do the same with their `capture`th graph.
pub(super) fn check_even(group: &Group, action: Action, capture: u64) -> Result<()> {
    let own = [action as u64, capture];
    let all = group.lock().patiently(|world| world.all_gather_uneven(&own))?;
    let Some(rank) = all.iter().position(|other| *other != all[0]) else { return Ok(()) };
    let (first, other) = (Deed(&all[0]), Deed(&all[rank]));
    let cause = format!("worker 0 {first} while worker {rank} {other}, which would hang NCCL");
    Err(CudaError::Call { function: "a capture on the stand-in", cause })
}

struct Deed<'a>(&'a [u64]);

impl fmt::Display for Deed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self.0 {
            [action @ 0..3, capture] => {
                write!(f, "{} graph {capture}", ["captures", "launches", "times"][action as usize])
            }
            _ => f.write_str("does something else"),
        }
    }
}
