//! What the workers of a team tell each other between plans. For a team of one it is all trivial.
//!
//! A loop keeps its workers in step by passing the result of anything that may fail on only some of
//! them through [`agree`]. An error of the communicator needs no agreeing, as it reaches all.

mod start;

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shardwise_data::Share;
use shardwise_runtime::Team;

pub use self::start::{FUSION_LIMIT, SCRIPT_JOIN_TIMEOUT, run_processes, run_threads};
use crate::{Error, Result};

/// As [`Team::gather`] for one value from each, in a single exchange. It is for workers that
/// go in step, so it times out on one that is late, however busy that is.
pub fn gather_one<T: Pod>(team: &Team, own: T) -> Result<Vec<T>> {
    let mut all = vec![own; team.size()];
    if let Some(mut world) = team.world() {
        world.all_gather(&mut all, &vec![1; team.size()])?;
    }
    Ok(all)
}

fn gather_json<T: Serialize + DeserializeOwned>(team: &Team, own: &T) -> Result<Vec<T>> {
    let texts = team.gather(&serde_json::to_vec(own).expect("it is plain data"))?;
    let parse = |(rank, text): (usize, &Vec<u8>)| {
        serde_json::from_slice(text).map_err(|_| unlike(rank, "runs another version of shardwise"))
    };
    texts.iter().enumerate().map(parse).collect()
}

/// The value that worker 0 has, for all. The others pass `None`.
pub fn broadcast<T: Serialize + DeserializeOwned>(team: &Team, first: Option<T>) -> Result<T> {
    let first = if team.size() > 1 { gather_json(team, &first)?.swap_remove(0) } else { first };
    first.ok_or_else(|| Error::Usage("worker 0 has no value to broadcast".into()))
}

/// Has worker 0 alone do `work`, and gives every worker its value. All of `team` must call this,
/// and they [`agree`] on a failure.
pub fn decide<T: Serialize + DeserializeOwned>(
    team: &Team,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    broadcast(team, agree(team, (team.rank() == 0).then(work).transpose())?)
}

/// Fails on every worker if `result` is an error on any, so that none waits for one that has left.
///
/// All of `team` must call this. Worker 0 keeps an error of its own and is the one to report it.
/// Any other comes as [`Error::Worker`].
pub fn agree<T>(team: &Team, result: Result<T>) -> Result<T> {
    if team.size() == 1 || matches!(result, Err(Error::Comm(_))) {
        return result;
    }
    let own = result.as_ref().err().map(|error| {
        (error.to_string(), matches!(error, Error::Interrupted), error.is_between_steps())
    });
    let failure = gather_json(team, &own)?.into_iter().enumerate().find(|(_, it)| it.is_some());
    match failure {
        Some((_, Some((_, true, _)))) => Err(Error::Interrupted),
        Some((rank, Some((cause, _, between_steps)))) if rank > 0 || team.rank() > 0 => {
            Err(Error::Worker { rank, cause, between_steps })
        }
        _ => result,
    }
}

/// Refuses workers whose `settings` are not those of worker 0, and names the first difference.
pub fn check_alike(team: &Team, settings: impl Serialize) -> Result<()> {
    fn difference(name: &str, first: &Value, other: &Value) -> Option<String> {
        let (Value::Object(ours), Value::Object(theirs)) = (first, other) else {
            let (ours, theirs) = (first.to_string(), other.to_string());
            return (ours != theirs).then(|| match name {
                "data_fingerprint" => "has other data than worker 0".into(),
                "digest" => "starts from other weights than worker 0".into(),
                "isa" => {
                    format!("has {theirs} kernels, and worker 0 {ours}; set SHARDWISE_ISA on all")
                }
                _ if ours.len() + theirs.len() > 120 => {
                    format!("differs from worker 0 in `{name}`")
                }
                _ => format!("has `{name}` {theirs}, but worker 0 has {ours}"),
            });
        };
        // Other data explains other settings, and not the other way round.
        let mut keys: Vec<_> = ours.keys().chain(theirs.keys()).collect();
        keys.sort_by_key(|key| *key != "data_fingerprint");
        keys.into_iter().find_map(|key| difference(key, &first[key], &other[key]))
    }
    let settings = serde_json::to_value(settings).map_err(|it| Error::Usage(it.to_string()))?;
    let all = gather_json(team, &settings)?;
    let mut differences = all.iter().map(|other| difference("job", &all[0], other)).enumerate();
    let found = differences.find_map(|(rank, cause)| Some(unlike(rank, &cause?)));
    agree(team, found.map_or(Ok(()), Err))
}

fn unlike(rank: usize, cause: &str) -> Error {
    Error::Unlike(format!("worker {rank} {cause}"))
}

/// Each worker's share of `samples`, as the loaders divide them.
pub fn even_shares(samples: usize, workers: usize) -> Vec<usize> {
    (0..workers).map(|rank| Share { rank, workers }.rows(samples).len()).collect()
}
