//! The workers that a user describes, who need not exist.

use shardwise_data::spelling::OptionName;
use shardwise_runtime::cost::{Cluster, Link};
use shardwise_runtime::{Device, Team};

use super::Measurements;
use crate::{Error, Result};

const MOST_WORKERS: usize = 4096;
/// Ordinary Ethernet, for a cluster whose links are not described.
pub(super) const USUAL_GIGABITS: f64 = 10.0;
pub(super) const USUAL_MICROSECONDS: f64 = 50.0;

/// The workers that a strategy is [explained](crate::Learner::explain) for. Whatever is `None` is as on the team that runs it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClusterOptions {
    /// The number of workers.
    pub workers: Option<usize>,
    /// The number of machines.
    pub nodes: Option<usize>,
    /// The workers on each.
    pub workers_per_node: Option<usize>,
    /// What a machine can send to others, in Gbit/s.
    pub bandwidth: Option<f64>,
    /// The time for a short message between machines, in microseconds.
    pub latency: Option<f64>,
    /// Each worker's memory, in GB.
    pub memory: Option<f64>,
}

impl ClusterOptions {
    /// The number of workers and of those on one machine, where `team` takes the measurements.
    pub fn shape(&self, team: &Team) -> Result<(usize, usize)> {
        let refuse = |cause: String| Err(Error::Usage(cause));
        let Self { workers, nodes, workers_per_node, bandwidth, latency, memory } = *self;
        let amounts = [
            (OptionName("bandwidth"), bandwidth),
            (OptionName("memory"), memory),
            (OptionName("latency"), latency.filter(|&it| it != 0.0)),
        ];
        if let Some((flag, _)) =
            amounts.iter().find(|(_, it)| it.is_some_and(|it| !(it > 0.0 && it.is_finite())))
        {
            return refuse(format!("{flag} must be above 0 and finite"));
        }
        let implied = nodes.map(|nodes| nodes.saturating_mul(workers_per_node.unwrap_or(1)));
        let all = workers.or(implied).or(workers_per_node).unwrap_or(team.size());
        let is_own = bandwidth.is_none() && latency.is_none();
        let usual = match (is_own, all == team.size()) {
            (true, true) => team.on_machine(),
            (true, false) => all,
            (false, _) => 1,
        };
        let per_node =
            workers_per_node.or(nodes.map(|nodes| all.div_ceil(nodes.max(1)))).unwrap_or(usual);
        if !(1..=MOST_WORKERS).contains(&all) || per_node == 0 {
            return refuse(format!(
                "a plan is for 1 to {MOST_WORKERS} workers, with at least 1 on each node"
            ));
        }
        match nodes.filter(|&nodes| nodes != all.div_ceil(per_node)) {
            Some(nodes) => {
                refuse(format!("{all} workers at {per_node} a node do not make {nodes} nodes"))
            }
            None => Ok((all, per_node.min(all))),
        }
    }

    /// The link between machines, unless it is the one that the team has.
    pub(crate) fn between(&self, per_node: usize, team: &Team, device: Device) -> Option<Link> {
        let is_described = self.bandwidth.is_some() || self.latency.is_some();
        let bytes_per_second =
            self.bandwidth.unwrap_or(USUAL_GIGABITS) * 1e9 / 8.0 / per_node as f64;
        let latency = self.latency.unwrap_or(USUAL_MICROSECONDS) * 1e-6;
        (is_described || team.on_machine() == team.size() && team.transport(device) != "mpi")
            .then(|| Measurements::network(bytes_per_second, latency, device))
    }
}

pub(crate) fn describe_cluster(
    Cluster { workers, per_node, within, between, .. }: &Cluster,
    device: &str,
) -> String {
    let link = |it: &Link, sharers: usize| {
        format!(
            "{:.3} Gbit/s and {:.1} µs",
            it.bytes_per_second * sharers as f64 * 8e-9,
            it.latency * 1e6
        )
    };
    let mut text = format!("{workers} workers, each {device}");
    if *per_node > 1 {
        text += &format!("; {per_node} on a node, at {}", link(within, 1));
    }
    if per_node < workers {
        text +=
            &format!("; {} nodes, at {}", workers.div_ceil(*per_node), link(between, *per_node));
    }
    text
}
