//! A model of a table with all that using it takes.

use serde::{Deserialize, Serialize};
use shardwise_data::tables::{Batch, Scaling, Schema};
use shardwise_graph::{Expr, Reduction};
use shardwise_models::Tabular;
use shardwise_nn::{Generator, Net};
use shardwise_runtime::Input;

use crate::task::{INPUTS, TARGETS};
use crate::{Error, Learner, LearnerOptions, Result};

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

    /// A learner for this model that has no weights yet. Its shape is the number of rows.
    pub fn learner(&self, options: LearnerOptions) -> Result<Learner> {
        let Self { architecture, dropout, .. } = *self;
        let (width, outputs, classes) = (self.schema.inputs.len(), self.outputs(), self.classes());
        let forward = move |net: &Net, rows: usize| {
            let inputs = net.graph().input(INPUTS, [rows, width]);
            let logits = architecture.forward(net, &inputs, outputs, dropout);
            net.graph().output("logits", &logits);
            (logits, rows)
        };
        let loss = move |net: &Net, (logits, rows): (Expr, usize)| {
            let graph = net.graph();
            net.layer("loss", |_| match classes {
                Some(_) => {
                    logits.cross_entropy(&graph.integer_input(TARGETS, [rows]), Reduction::Mean)
                }
                None => logits.squared_distance(&graph.input(TARGETS, [rows, 1])).mean(),
            })
        };
        Learner::unallocated(forward, loss, 1, options)
    }

    /// The logits or the scaled value of each row of `batch`, which has at least one.
    pub fn infer<'a>(
        &self,
        learner: &'a mut Learner,
        batch: &Batch,
    ) -> Result<std::slice::ChunksExact<'a, f32>> {
        let rows = learner.scoring_shape(batch.rows)?;
        let outputs = learner.infer(rows, &[(INPUTS, Input::F32(&batch.inputs))])?;
        Ok(outputs.get("logits")?.chunks_exact(self.outputs()))
    }

    /// The root of a regression's mean squared error in the target's units, from its loss.
    pub fn rmse(&self, loss: f64) -> Option<f64> {
        self.scaling.target().map(|scale| loss.sqrt() * scale.spread)
    }

    pub fn random_batch(&self, rows: usize, seed: u64) -> Batch {
        let (mut batch, mut random) = (Batch::default(), Generator::new(seed));
        batch.rows = rows;
        batch.inputs = random.uniform(rows * self.schema.inputs.len(), -1.7, 1.7);
        match self.classes() {
            Some(classes) => batch.labels = (0..rows).map(|row| (row % classes) as i32).collect(),
            None => batch.values = random.uniform(rows, -1.7, 1.7),
        }
        batch
    }

    /// Refuses a model from a file whose parts disagree.
    pub fn check(&self) -> Result<()> {
        let Self { schema, scaling, .. } = self;
        let agree = schema.is_consistent()
            && scaling.fits(schema.inputs.len())
            && scaling.target().is_some() == schema.classes.is_empty();
        agree.then_some(()).ok_or(Error::Usage("its columns and their scaling disagree".into()))
    }
}
