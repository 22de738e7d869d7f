//! A table, as the jobs see it. A sample is a row.

use shardwise_data::images::Augmentation;
use shardwise_data::tables::{Dataset, Loader};
use shardwise_data::{LoaderOptions, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::columns::Columns;
use super::model::IDS;
use super::{LinearFit, TableModel, defaults};
use crate::report::{Confusion, Findings};
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, INPUTS, Model, Score, TARGETS, TaskData};
use crate::{Learner, Monitor, Result, TrainOptions, units};

pub(super) struct TableData {
    pub(super) model: TableModel,
    pub(super) dataset: Dataset,
    pub(super) columns: Columns,
    pub(super) fingerprint: String,
    /// Absent if the validation rows are of another file.
    pub(super) held_out_lines: Option<Vec<u32>>,
    /// As of the last report.
    pub(super) fit: Option<LinearFit>,
}

impl TaskData for TableData {
    fn model(&self) -> Model {
        Model::Table(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.dataset.len(split)
    }

    fn labels(&self, split: Split) -> Vec<i32> {
        self.dataset.labels(split).into()
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn is_held_out(&self) -> bool {
        self.held_out_lines.is_some()
    }

    fn defaults(&self, _: Option<&Origin>, epochs: Option<u64>, _: usize) -> Defaults {
        let rows = self.len(Split::Train);
        Defaults {
            batch_size: defaults::batch_size(&self.model, rows, epochs),
            epochs: defaults::epochs(&self.model, rows),
            // Copying a batch takes less time than waking a thread.
            loaders: 0,
            augment: Augmentation::None,
            keep: defaults::keep(&self.model, self.len(Split::Validation), epochs),
        }
    }

    fn optimizer(
        &self,
        options: &TrainOptions,
        _: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        Ok(defaults::optimizer(options, &self.model, self.len(Split::Train), steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(Loader::new(&self.dataset, options)?))
    }

    fn illustrate(&mut self, learner: &mut Learner, _: &mut dyn Monitor) {
        // Weights that cannot be read have already failed to be saved.
        self.fit = LinearFit::of(&self.model, learner).ok().flatten();
    }

    fn describe_columns(&self) -> Vec<(&'static str, String)> {
        self.columns.lines()
    }

    fn findings(&self, score: Option<&Score>) -> Findings<'_> {
        let schema = &self.model.schema;
        let mut facts = vec![
            ("Target column", schema.target.clone()),
            ("Input columns", units::count(schema.inputs.len() as u64)),
            ("Training rows", self.count(Split::Train)),
            ("Validation rows", self.count(Split::Validation)),
        ];
        facts.extend(self.model.classes().map(|it| ("Classes", units::count(it as u64))));
        let classified = score.filter(|_| self.model.classes().is_some());
        let terms = self.fit.iter().flat_map(LinearFit::terms);
        Findings {
            facts,
            tables: vec![self.columns.table()],
            confusion: classified.map(|score| Confusion::new(&score.confusion, &schema.classes)),
            coefficients: terms.map(|(name, value)| (name, units::number(value))).collect(),
            ..Findings::default()
        }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        let text = |lines: &Vec<u32>| lines.iter().map(|line| format!("{line}\n")).collect();
        self.held_out_lines.iter().map(|lines| ("held_out_lines.txt", text(lines))).collect()
    }
}

impl Batches for Loader {
    fn advance(&mut self) -> Result<bool> {
        Ok(self.next_batch().is_some())
    }

    fn current(&self) -> Batch<'_> {
        let batch = self.batch();
        let targets = match batch.labels.is_empty() {
            true => Input::F32(&batch.values),
            false => Input::I32(&batch.labels),
        };
        let ids = self.has_ids().then_some((IDS, Input::I32(&batch.ids)));
        let inputs = [(INPUTS, Input::F32(&batch.inputs))].into_iter().chain(ids);
        Batch::new(batch.rows, inputs.chain([(TARGETS, targets)]))
    }
}
