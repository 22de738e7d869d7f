//! What the workers of a run tell each other. For one worker it is all trivial.

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::library::{self, Op, Team};
use crate::{Error, Result};

pub struct Crew(pub Team);

impl Crew {
    pub fn leads(&self) -> bool {
        self.0.rank() == 0
    }

    /// This worker's part of `total`.
    pub fn share(&self, total: usize) -> usize {
        (total + self.0.size() - 1 - self.0.rank()) / self.0.size()
    }

    /// Every worker's `part`, one after the other.
    pub fn gather<T: Pod>(&self, part: Vec<T>) -> Result<Vec<T>> {
        match self.0.world() {
            Some(mut world) => Ok(world.all_gather_uneven(&part)?.concat()),
            None => Ok(part),
        }
    }

    pub fn sum(&self, values: &mut [f32]) -> Result<()> {
        Ok(self.0.world().map_or(Ok(()), |mut world| world.all_reduce(values, Op::Sum))?)
    }

    pub fn count<const N: usize>(&self, mut counts: [u64; N]) -> Result<[u64; N]> {
        self.0.world().map(|mut world| world.all_reduce(&mut counts, Op::Sum)).transpose()?;
        Ok(counts)
    }

    /// Gives every worker the leader's `values`.
    pub fn broadcast(&self, values: &mut [f32]) -> Result<()> {
        Ok(self.0.world().map_or(Ok(()), |mut world| world.broadcast(values, 0))?)
    }

    /// Has the leader do `work`, and gives every worker its result.
    pub fn decide<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = self.agree(self.leads().then(work).transpose())?;
        let text = own.map(|it| serde_json::to_vec(&it).expect("it is plain data"));
        serde_json::from_slice(&self.gather(text.unwrap_or_default())?)
            .map_err(|_| Error::Failed("worker 0 runs another version of shardwise".into()))
    }

    /// Fails on every worker if `result` is an error on any. The communicator's errors reach all anyway.
    pub fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let is_shared = matches!(result, Err(Error::Library(library::Error::Comm(_))));
        let Some(mut world) = self.0.world().filter(|_| !is_shared) else { return result };
        let own = result.as_ref().err().map(Error::to_string).unwrap_or_default();
        let causes = world.all_gather_uneven(own.as_bytes())?;
        match causes.iter().position(|cause| !cause.is_empty()) {
            Some(rank) if rank > 0 || !self.leads() => {
                Err(Error::Worker { rank, cause: String::from_utf8_lossy(&causes[rank]).into() })
            }
            _ => result,
        }
    }
}
