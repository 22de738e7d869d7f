//! A model of a table with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardwise_data::Source;
use shardwise_data::tables::{Scaling, Schema};
use shardwise_data::unseen::Ledger;
use shardwise_graph::{CrossEntropyOptions, Expr};
use shardwise_models::Tabular;
use shardwise_nn::{Init, Net};

use super::predict::predict;
use super::setup::{TableReader, unchosen_id};
use super::{LinearFit, TableData, defaults};
use crate::run::{Config, RunFolder};
use crate::task::{
    DataSource, INPUTS, TARGETS, Target, Task, TaskData, TensorSpec, Trained, history, split,
};
use crate::{Error, Event, InferenceOptions, Learner, Monitor, Predictions, Result};

const MAX_DEPTH: usize = 100;
pub(super) const EMBEDDING_WIDTH: usize = 8;
/// Slows the embeddings down, as each has few rows to learn from and would soon memorise them.
const EMBEDDING_GAIN: f32 = 0.3;
/// The name of the rows of embeddings in a batch.
pub(super) const IDS: &str = "ids";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TableModel {
    pub architecture: Tabular,
    pub dropout: f32,
    pub schema: Schema,
    pub scaling: Scaling,
}

impl TableModel {
    /// `None` for a regression.
    pub fn classes(&self) -> Option<usize> {
        Some(self.schema.classes.len()).filter(|&classes| classes > 0)
    }

    pub fn outputs(&self) -> usize {
        self.classes().unwrap_or(1)
    }

    /// The rows of its table of embeddings.
    fn embeddings(&self) -> usize {
        self.scaling.features().first_ids().last().unwrap_or(0)
    }
}

impl Task for TableModel {
    fn name(&self) -> &'static str {
        self.architecture.name()
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        let targets = match self.classes() {
            Some(classes) => TensorSpec::indices(TARGETS, &[], classes),
            None => TensorSpec::reals(TARGETS, &[1]),
        };
        let embedded = self.scaling.features().embedded.len();
        let ids = (embedded > 0).then(|| TensorSpec::indices(IDS, &[embedded], self.embeddings()));
        [TensorSpec::reals(INPUTS, &[self.scaling.width()])]
            .into_iter()
            .chain(ids)
            .chain([targets])
            .collect()
    }

    fn target(&self) -> Target<'_> {
        match self.scaling.target() {
            Some(scale) => Target::Number { name: &self.schema.target, spread: scale.spread },
            None => Target::Class(&self.schema.classes),
        }
    }

    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        let mut rows = tensor(INPUTS);
        if !self.scaling.features().embedded.is_empty() {
            let embedded = net.layer("embedding", |net| {
                let start = Init::Normal { mean: 0.0, std: 0.02 };
                net.parameter("weight", [self.embeddings(), EMBEDDING_WIDTH], start)
                    .lookup(&tensor(IDS))
            });
            rows = net.graph().concat(&[rows, embedded.flatten() * EMBEDDING_GAIN], 1);
        }
        self.architecture.forward(net, &rows, self.outputs(), self.dropout)
    }

    /// An ensemble's is the mean of its members' values or probabilities.
    fn logits(&self, result: &Expr) -> Expr {
        match (self.architecture, self.classes()) {
            (Tabular::TabM(_), None) => result.mean_over(&[1]).flatten(),
            (Tabular::TabM(_), Some(_)) => {
                let logs = result.log_softmax();
                let most = logs.max_over(&[1]);
                ((logs - most.unsqueeze(1)).exp().mean_over(&[1]).log() + most).flatten()
            }
            _ => result.clone(),
        }
    }

    /// Each member of an ensemble has a loss of its own, which keeps them apart.
    fn loss(
        &self,
        net: &Net,
        result: &Expr,
        tensor: &dyn Fn(&str) -> Expr,
        options: CrossEntropyOptions,
    ) -> Expr {
        let targets = match (self.architecture, self.classes()) {
            (Tabular::TabM(_), None) => tensor(TARGETS).unsqueeze(1).broadcast_to(result.shape()),
            (Tabular::TabM(_), Some(_)) => {
                tensor(TARGETS).unsqueeze(1).broadcast_to(&result.shape()[..2])
            }
            _ => tensor(TARGETS),
        };
        self.target().loss(net, result, &targets, options)
    }

    fn dropout(&self) -> f32 {
        self.dropout
    }

    fn describe_samples(&self) -> String {
        let kind = self.classes().map_or("a number".into(), |it| format!("{it} classes"));
        format!("column `{}` ({kind}) from {} more", self.schema.target, self.schema.inputs.len())
    }

    fn usual_batch_size(&self, samples: usize) -> usize {
        defaults::batch_size(self, samples, None)
    }

    fn check(&self) -> Result<()> {
        let Self { schema, scaling, .. } = self;
        let has_sizes = match self.architecture {
            Tabular::TabM(it) => {
                it.members > 0 && it.width > 0 && it.pace > 0 && (1..=MAX_DEPTH).contains(&it.depth)
            }
            _ => true,
        };
        let agree = has_sizes && schema.is_consistent() && scaling.fits(schema);
        agree.then_some(()).ok_or(Error::Usage("its columns and their scaling disagree".into()))
    }

    fn reopen(
        &self,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Box<dyn TaskData>>> {
        let table = split::reopen(&TableReader(&self.schema), run, config, monitor)?;
        if table.is_some()
            && let Some(finding) = unchosen_id(&self.schema, Some(config), &config.dataset)?
        {
            monitor.observe(Event::Notice(&finding));
        }
        let is_held_out = config.validation.iter().all(|it| it.dataset.is_none());
        Ok(table.map(|table| Box::new(TableData::new(self.clone(), &table, is_held_out)) as _))
    }

    fn open_for_scoring(
        &self,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn TaskData>> {
        let reader = TableReader(&self.schema);
        let table = split::for_scoring(&reader, trained, source, options.all, monitor)?;
        if let Some(finding) = unchosen_id(&self.schema, trained.config.as_ref(), source)? {
            monitor.observe(Event::Notice(&finding));
        }
        Ok(Box::new(TableData::new(self.clone(), &table, false)))
    }

    fn rebuild_record(
        &self,
        _: &Path,
        config: &Config,
        nearby: &DataSource,
        ledger: &mut Ledger,
    ) -> Result<history::Found> {
        history::rebuild(TableReader(&self.schema), config, nearby, ledger)
    }

    fn predict(
        &self,
        trained: &Trained,
        files: &[Source],
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Predictions> {
        predict(trained, self, files, options, monitor)
    }

    fn export(&self, file: &mut crate::task::Exporter, _: &mut dyn Monitor) -> Result<()> {
        super::export::export(self, file)
    }

    fn schema(&self) -> Option<&Schema> {
        Some(&self.schema)
    }

    fn formula(&self, learner: &Learner) -> Result<Option<LinearFit>> {
        LinearFit::of(self, learner)
    }
}
