//! Predicting a table's column, as the jobs see it. A sample is a row.

use shardwise_data::images::Augmentation;
use shardwise_data::tables::{self, Dataset, Loader};
use shardwise_data::{LoaderOptions, Skipped, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::{LinearFit, TableModel, defaults};
use crate::report::{Confusion, Findings};
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, Model, Score, Scorer, Task};
use crate::{Learner, Monitor, Result, TrainOptions, units};

pub(crate) struct TableTask {
    pub(super) model: TableModel,
    pub(super) dataset: Dataset,
    pub(super) fingerprint: String,
    /// Absent if the validation rows are of another file.
    pub(super) held_out_lines: Option<Vec<u64>>,
    /// As of the last report.
    pub(super) fit: Option<LinearFit>,
}

impl TableTask {
    fn count_rows(&self, split: Split) -> String {
        units::count(self.len(split) as u64)
    }
}

impl Task for TableTask {
    fn model(&self) -> Model {
        Model::Table(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.dataset.len(split)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn describe_parts(&self) -> String {
        let [train, validation] = [Split::Train, Split::Validation].map(|it| self.count_rows(it));
        let kind = if self.held_out_lines.is_some() { "held-out" } else { "validation" };
        format!("{train} training and {validation} {kind} rows")
    }

    fn defaults(&self, _: Option<&Origin>, epochs: Option<u64>, _: usize) -> Defaults {
        let rows = self.len(Split::Train);
        Defaults {
            batch_size: defaults::batch_size(&self.model, rows, epochs),
            epochs: defaults::epochs(&self.model, rows),
            // Copying a batch takes less time than waking a thread.
            loaders: 0,
            augment: Augmentation::None,
            keep: defaults::keep(&self.model),
        }
    }

    fn optimizer(
        &self,
        options: &TrainOptions,
        _: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        Ok(defaults::optimizer(options, &self.model, steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(Loader::new(&self.dataset, options)?))
    }

    fn score(
        &self,
        learner: &mut Learner,
        options: &LoaderOptions,
        score: &mut Scorer,
        after_batch: &mut dyn FnMut(&[Skipped]) -> Result<()>,
    ) -> Result<()> {
        let mut loader = Loader::new(&self.dataset, options)?;
        while let Some(batch) = loader.next_batch() {
            score.start_batch();
            let first = batch.position.batch * options.batch_size;
            for (row, outputs) in self.model.infer(learner, batch)?.enumerate() {
                if let Some(&label) = batch.labels.get(row) {
                    score.classify(first + row, label as usize, outputs);
                } else {
                    score.regress(batch.values[row], outputs[0]);
                }
            }
            after_batch(&[])?;
        }
        Ok(())
    }

    fn illustrate(&mut self, learner: &mut Learner, _: &mut dyn Monitor) {
        // Weights that cannot be read have already failed to be saved.
        self.fit = LinearFit::of(&self.model, learner).ok().flatten();
    }

    fn findings(&self, score: Option<&Score>) -> Findings<'_> {
        let schema = &self.model.schema;
        let mut facts = vec![
            ("Target column", schema.target.clone()),
            ("Input columns", units::count(schema.inputs.len() as u64)),
            ("Training rows", self.count_rows(Split::Train)),
            ("Validation rows", self.count_rows(Split::Validation)),
        ];
        facts.extend(self.model.classes().map(|it| ("Classes", units::count(it as u64))));
        let classified = score.filter(|_| self.model.classes().is_some());
        let terms = self.fit.iter().flat_map(LinearFit::terms);
        Findings {
            facts,
            confusion: classified.map(|score| Confusion::new(&score.confusion, &schema.classes)),
            coefficients: terms.map(|(name, value)| (name, units::number(value))).collect(),
            ..Findings::default()
        }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        let text = |lines: &Vec<u64>| lines.iter().map(|line| format!("{line}\n")).collect();
        self.held_out_lines.iter().map(|lines| ("held_out_lines.txt", text(lines))).collect()
    }
}

impl Batches for Loader {
    fn advance(&mut self) -> Result<()> {
        self.next_batch().expect("the training loader has no last epoch");
        Ok(())
    }

    fn current(&self) -> Batch<'_> {
        self.batch().current()
    }
}

/// One batch, again and again.
impl Batches for tables::Batch {
    fn advance(&mut self) -> Result<()> {
        Ok(())
    }

    fn current(&self) -> Batch<'_> {
        let targets = match self.labels.is_empty() {
            true => Input::F32(&self.values),
            false => Input::I32(&self.labels),
        };
        Batch { len: self.rows, inputs: Input::F32(&self.inputs), targets, skipped: &[] }
    }
}
