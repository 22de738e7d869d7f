use shardwise_graph::ops::Op;
use shardwise_graph::{Program, ValueId};

/// Who needs what in a program.
pub(crate) struct Uses {
    /// For each node, whether a result depends on it.
    pub live: Vec<bool>,
    readers: Vec<Vec<usize>>,
    is_result: Vec<bool>,
}

impl Uses {
    pub fn of(program: &Program) -> Self {
        let mut uses = Self {
            live: vec![false; program.nodes.len()],
            readers: vec![Vec::new(); program.values.len()],
            is_result: vec![false; program.values.len()],
        };
        program.results().for_each(|result| uses.is_result[result.0] = true);
        for (index, node) in program.nodes.iter().enumerate().rev() {
            let serves_others = matches!(node.op, Op::Transfer(_));
            if serves_others || node.outputs.iter().any(|&value| uses.is_needed(value)) {
                uses.live[index] = true;
                node.inputs.iter().for_each(|input| uses.readers[input.0].push(index));
            }
        }
        for readers in &mut uses.readers {
            readers.reverse();
            readers.dedup();
        }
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
