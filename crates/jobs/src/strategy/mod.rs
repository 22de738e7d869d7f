//! Where a job's strategy comes from: a file, or a search on the machines that it has.

mod cluster;
mod explanation;

use shardwise_comm::Compression;
use shardwise_data::spelling::{LOCAL_BATCH_NORM, SYNC_EVERY};
use shardwise_runtime::Team;
use shardwise_runtime::cost::{Cluster, Simulator};
use shardwise_runtime::search::Search;
use shardwise_runtime::split::{Layer, Split, Strategy, layers};

pub use self::cluster::ClusterOptions;
pub(crate) use self::cluster::describe_cluster;
pub use self::explanation::{Explanation, LayerExplanation};
pub(crate) use self::explanation::{rows, verdict};
use crate::run::Teamwork;
use crate::task::{BY_SAMPLE, Model, Parts};
use crate::team::{agree, even_shares, spread};
use crate::{Error, Event, Learner, LearnerOptions, Monitor, Result, memory, units};
pub(crate) use shardwise_learner::strategy::*;

/// A model's training step, as something to find a strategy for.
pub(crate) struct Subject {
    /// It has no weights. Its engine takes the measurements.
    pub learner: Learner,
    pub parts: Parts,
    pub compression: Compression,
}

impl Subject {
    pub fn new(
        model: &Model,
        options: LearnerOptions,
        parts: Parts,
        compression: Compression,
    ) -> Result<Self> {
        Ok(Self { learner: model.learner(options)?, parts, compression })
    }

    pub fn layers(&mut self) -> Result<Vec<Layer>> {
        let step = self.learner.step_program(
            self.parts.batch_size,
            &Strategy::new(),
            Compression::None,
        )?;
        Ok(layers(&step))
    }

    pub fn simulator(&self, measured: Measurements, cluster: Cluster) -> Simulator {
        let compressed_share = match self.compression {
            Compression::F16 | Compression::Bf16 => 0.5,
            // Every worker sends an index and a value to every other.
            Compression::TopK(fraction) => fraction * cluster.workers as f64,
            _ => 1.0,
        };
        let (precision, backend) =
            (self.learner.options().precision, self.learner.engine().planning());
        let parts = self.parts.count();
        Simulator {
            kernels: measured.kernels,
            cluster,
            precision,
            backend,
            compressed_share,
            parts,
        }
    }

    /// Gives `work` a search on the cluster of `simulator`.
    pub fn search<T>(
        &mut self,
        simulator: &Simulator,
        work: impl FnOnce(&mut Search) -> Result<T, shardwise_graph::GraphError>,
    ) -> Result<T> {
        let (samples, compression) = (self.parts.size(), self.compression);
        let split = Split {
            shares: even_shares(samples, simulator.cluster.workers),
            by_sample: BY_SAMPLE.map(String::from).into(),
            ..Split::default()
        };
        let record =
            &mut |strategy: &Strategy| self.learner.step_program(samples, strategy, compression);
        Ok(work(&mut Search { simulator, split, record })?)
    }
}

/// Settles the strategy of `teamwork`. All workers call it, and worker 0 decides.
pub(crate) fn choose(
    choice: &StrategyChoice,
    teamwork: &mut Teamwork,
    (model, options, parts): (&Model, LearnerOptions, Parts),
    monitor: &mut dyn Monitor,
) -> Result<()> {
    let team: &Team = &options.engine.team.clone();
    let is_exact = teamwork.sync_every.is_none() && !teamwork.local_batch_norm;
    teamwork.is_searched = *choice == StrategyChoice::Auto;
    let subject = || agree(team, Subject::new(model, options, parts, teamwork.compress));
    let found = match choice {
        StrategyChoice::File(_) if !is_exact => {
            let cause = format!(
                "{SYNC_EVERY} and {LOCAL_BATCH_NORM} give each worker the whole model, so they take no strategy file"
            );
            Err(Error::Usage(cause.into()))
        }
        StrategyChoice::File(path) => {
            let mut subject = subject()?;
            (team.rank() == 0).then(|| read(path, &subject.layers()?, team.size())).transpose()
        }
        StrategyChoice::Auto if is_exact && team.size() > 1 => {
            let mut subject = subject()?;
            let measured = Measurements::take(&mut subject.learner)?;
            let found = (team.rank() == 0).then(|| search(&mut subject, measured, monitor));
            // All keep their engines until the search is over, as GPUs leave NCCL together.
            Ok(agree(team, found.transpose())?)
        }
        _ => Ok(Some(Strategy::new())),
    };
    teamwork.strategy = spread(team, agree(team, found)?.map(Stored))?;
    Ok(())
}

fn search(
    subject: &mut Subject,
    measured: Measurements,
    monitor: &mut dyn Monitor,
) -> Result<Strategy> {
    let (workers, link) = (subject.learner.team().size(), measured.link);
    let memory_bytes = memory::room_for_plan(&subject.learner, subject.learner.team().on_machine());
    let cluster = Cluster { workers, per_node: workers, within: link, between: link, memory_bytes };
    let found = subject.search(&subject.simulator(measured, cluster), |search| search.run())?;
    let [chosen, plain] =
        [found.choice(), &found.data_parallel].map(|it| units::milliseconds(it.simulation.seconds));
    monitor.observe(Event::Notice(&match found.is_clear_gain {
        true => format!("the strategy that was found is predicted to take {chosen} a step, and data parallelism {plain}"),
        false => format!("no strategy is clearly faster than data parallelism, at a predicted {plain} a step"),
    }));
    Ok(found.choice().strategy.clone())
}
