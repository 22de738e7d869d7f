use crate::ops::Op;
use crate::{Program, ValueId};

/// Who needs what in a program.
pub struct Uses {
    /// For each node, whether a result depends on it.
    pub live: Vec<bool>,
    readers: Vec<Vec<usize>>,
    is_result: Vec<bool>,
}

impl Uses {
    /// For each node, whether a result depends on it. So do other workers on every transfer.
    pub fn live_nodes(program: &Program) -> Vec<bool> {
        let mut live = vec![false; program.nodes.len()];
        program.results().for_each(|result| live[program.values[result.0].node] = true);
        for (index, node) in program.nodes.iter().enumerate().rev() {
            live[index] |= matches!(node.op, Op::Transfer(_));
            if live[index] {
                node.inputs.iter().for_each(|input| live[program.values[input.0].node] = true);
            }
        }
        live
    }

    /// The uses in `program`.
    pub fn of(program: &Program) -> Self {
        let mut uses = Self {
            live: Self::live_nodes(program),
            readers: vec![Vec::new(); program.values.len()],
            is_result: vec![false; program.values.len()],
        };
        program.results().for_each(|result| uses.is_result[result.0] = true);
        for (index, node) in program.nodes.iter().enumerate().filter(|it| uses.live[it.0]) {
            node.inputs.iter().for_each(|input| uses.readers[input.0].push(index));
        }
        uses.readers.iter_mut().for_each(Vec::dedup);
        uses
    }

    /// The live nodes that read `value`, in order.
    pub fn readers(&self, value: ValueId) -> &[usize] {
        &self.readers[value.0]
    }

    /// Whether `value` must exist when the run ends.
    pub fn is_result(&self, value: ValueId) -> bool {
        self.is_result[value.0]
    }

    /// Whether anything needs `value`.
    pub fn is_needed(&self, value: ValueId) -> bool {
        self.is_result(value) || !self.readers(value).is_empty()
    }

    /// The one node that needs `value`, if nothing else does.
    pub fn only_reader(&self, value: ValueId) -> Option<usize> {
        match self.readers(value) {
            &[reader] if !self.is_result(value) => Some(reader),
            _ => None,
        }
    }
}
