//! A model of a table with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardwise_data::Source;
use shardwise_data::tables::{Scaling, Schema};
use shardwise_data::unseen::Ledger;
use shardwise_graph::Expr;
use shardwise_models::Tabular;
use shardwise_nn::Net;

use super::predict::predict;
use super::setup::{TableReader, unchosen_id};
use super::{LinearFit, TableData, defaults};
use crate::run::{Config, RunFolder};
use crate::task::{
    DataSource, INPUTS, TARGETS, Target, Task, TaskData, TensorSpec, Trained, history, split,
};
use crate::{Error, Event, InferenceOptions, Learner, Monitor, Predictions, Result};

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
        vec![TensorSpec::reals(INPUTS, &[self.schema.inputs.len()]), targets]
    }

    fn target(&self) -> Target<'_> {
        match self.scaling.target() {
            Some(scale) => Target::Number { name: &self.schema.target, spread: scale.spread },
            None => Target::Class(&self.schema.classes),
        }
    }

    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        self.architecture.forward(net, &tensor(INPUTS), self.outputs(), self.dropout)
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
        let agree = schema.is_consistent()
            && scaling.fits(schema.inputs.len())
            && scaling.target().is_some() == schema.classes.is_empty();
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
