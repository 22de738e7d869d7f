//! One engine, with the nets that are loaded into it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use super::{Evaluation, Resnet, Shape, encode, forward, margin_unit};
use crate::library::{Engine, Error, Graph, Input, Mode, Net, Plan, Precision};
use crate::rules::{Board, Size, squares};

/// A place for one net's weights. The next net of its shape takes it over, plans and all.
struct Slot {
    model: Weak<Resnet>,
    shape: Shape,
    plans: HashMap<(Size, usize), Plan>,
}

pub(super) struct Lane {
    engine: Engine,
    precision: Precision,
    /// Batches are padded to a multiple of this, or a power of two below it, so that plans are few.
    granule: usize,
    slots: Vec<Slot>,
    planes: Vec<f32>,
}

impl Lane {
    pub fn new(engine: Engine, precision: Precision, batch: usize) -> Self {
        Self {
            engine,
            precision,
            granule: batch.div_ceil(16),
            slots: Vec::new(),
            planes: Vec::new(),
        }
    }

    /// Evaluates some boards of one size.
    pub fn run(&mut self, model: &Arc<Resnet>, boards: &[Board]) -> Result<Vec<Evaluation>, Error> {
        let (index, size) = (self.load(model)?, boards[0].size);
        let padded =
            boards.len().next_power_of_two().min(boards.len().next_multiple_of(self.granule));
        let plan = match self.slots[index].plans.entry((size, padded)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let graph = Graph::new();
                Net::build(&graph, Mode::Inference, |net| {
                    let heads = forward(&net.scope(index.to_string()), model.shape, size, padded);
                    graph.output("logits", &heads.logits);
                    graph.output("outcome", &heads.outcome);
                });
                entry.insert(self.engine.compile(&graph, self.precision)?)
            }
        };
        self.planes.clear();
        boards.iter().for_each(|&board| encode(board, &mut self.planes));
        self.planes.resize(self.planes.len() / boards.len() * padded, 0.0);

        let outputs = self.engine.run(plan, &[("planes", Input::F32(&self.planes))])?;
        let rows =
            outputs.get("logits")?.chunks(size.area()).zip(outputs.get("outcome")?.chunks(2));
        let evaluation = |(board, (row, outcome)): (&Board, (&[f32], &[f32]))| {
            let mut logits = [0.0; 64];
            squares(board.moves()).for_each(|it| logits[it.index()] = row[it.place(size)]);
            Evaluation { logits, value: outcome[0].tanh(), margin: outcome[1] * margin_unit(size) }
        };
        Ok(boards.iter().zip(rows).map(evaluation).collect())
    }

    /// The slot that holds `model`.
    fn load(&mut self, model: &Arc<Resnet>) -> Result<usize, Error> {
        if let Some(index) =
            self.slots.iter().position(|it| it.model.as_ptr() == Arc::as_ptr(model))
        {
            return Ok(index);
        }
        let is_free = |slot: &Slot| slot.model.strong_count() == 0 && slot.shape == model.shape;
        let index = self.slots.iter().position(is_free).unwrap_or_else(|| {
            self.slots.push(Slot { model: Weak::new(), shape: model.shape, plans: HashMap::new() });
            self.slots.len() - 1
        });
        for (parameter, values) in Resnet::parameters(model.shape).iter().zip(&model.tensors) {
            self.engine.set_state(
                &format!("{index}.{}", parameter.name),
                &parameter.shape,
                values,
            )?;
        }
        self.slots[index].model = Arc::downgrade(model);
        Ok(index)
    }
}
