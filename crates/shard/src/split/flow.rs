//! How the tasks depend on each other, and what ordering must know of each.

use super::Prepared;
use super::forms::{Form, Task, Work};

/// Tasks and forms are named by their index.
pub(super) struct Flow<'a> {
    pub prepared: &'a Prepared,
    pub forms: &'a [Form],
    pub tasks: &'a [Task],
    /// For each form, the task that makes it and those that read it.
    pub makers: Vec<usize>,
    pub readers: Vec<Vec<usize>>,
    /// For each task, whether it can run at any time and costs next to nothing: a source, or a part or a view of one.
    pub is_free: Vec<bool>,
    is_urgent: Vec<bool>,
    /// The sums that depend on the inputs alone, such as a count of tokens or a check of their ids, where layers have
    /// workers of their own. They come first, or else one worker would wait for another in the middle of its work.
    pub first_sums: Vec<usize>,
}

impl<'a> Flow<'a> {
    pub fn new(
        prepared: &'a Prepared,
        forms: &'a [Form],
        tasks: &'a [Task],
        has_placements: bool,
    ) -> Self {
        let (mut makers, mut readers) = (vec![0; forms.len()], vec![Vec::new(); forms.len()]);
        let mut is_free = Vec::<bool>::new();
        for (index, Task { work, operands, results }) in tasks.iter().enumerate() {
            results.iter().for_each(|&form| makers[form] = index);
            operands.iter().for_each(|&form| readers[form].push(index));
            let is_cheap = match work {
                Work::Compute { node, .. } => {
                    operands.is_empty() || prepared.roles[*node].is_cheap()
                }
                Work::Route => forms[operands[0]].sharding.includes(&forms[results[0]].sharding),
                _ => false,
            };
            is_free.push(is_cheap && operands.iter().all(|&form| is_free[makers[form]]));
        }
        let mut is_urgent = vec![false; forms.len()];
        let (mut is_stateless, mut first_sums) = (Vec::<bool>::new(), Vec::new());
        for (index, Task { work, operands, results }) in tasks.iter().enumerate() {
            let is_state = prepared.program.is_state(forms[results[0]].value);
            is_stateless.push(!is_state && operands.iter().all(|&form| is_stateless[makers[form]]));
            if has_placements && is_stateless[index] && matches!(work, Work::AllReduce { .. }) {
                first_sums.push(index);
                is_urgent[results[0]] = true;
            }
        }
        for Task { work, operands, results } in tasks.iter().rev() {
            let is_layer = matches!(work, Work::Compute { node, .. } if prepared.roles[*node].layer().is_some());
            if is_layer || results.iter().any(|&form| is_urgent[form]) {
                operands.iter().for_each(|&form| is_urgent[form] = true);
            }
        }
        Self { prepared, forms, tasks, makers, readers, is_free, is_urgent, first_sums }
    }

    /// Whether some layer's work still depends on a task, as opposed to the optimiser's alone.
    pub fn is_urgent(&self, task: usize) -> bool {
        self.tasks[task].results.iter().any(|&form| self.is_urgent[form])
    }

    /// Whether a task is a route between workers.
    pub fn moves(&self, task: usize) -> bool {
        let Task { work, operands, results } = &self.tasks[task];
        matches!(work, Work::Route)
            && !self.forms[operands[0]].sharding.includes(&self.forms[results[0]].sharding)
    }

    /// Whether a task is a route with other work beside it: the backward pass, or another micro-batch.
    pub fn is_in_background(&self, task: usize) -> bool {
        self.moves(task)
            && (!self.is_urgent(task) || self.is_gather(task) || self.prepared.is_unrolled())
    }

    /// Whether a task brings a weight to a layer that needs it.
    pub fn is_gather(&self, task: usize) -> bool {
        let is_kept =
            |form: usize| self.is_state(form) && self.tasks[self.makers[form]].operands.is_empty();
        self.moves(task) && self.is_urgent(task) && is_kept(self.tasks[task].operands[0])
    }

    pub fn is_state(&self, form: usize) -> bool {
        self.prepared.program.is_state(self.forms[form].value)
    }

    /// Those of the whole of a task's first result.
    pub fn elements(&self, task: usize) -> usize {
        self.prepared.program.ty(self.forms[self.tasks[task].results[0]].value).elements()
    }

    /// One worker's operations in a task.
    pub fn operations(&self, task: usize) -> u64 {
        let Work::Compute { node, tiling } = &self.tasks[task].work else { return 0 };
        let program = &self.prepared.program;
        program.flops(&program.nodes[*node]) / tiling.0.len() as u64
    }

    /// Whether `task` is an all-reduce that can travel with those of `group`.
    pub fn can_join(&self, group: &[usize], task: &Task) -> bool {
        let kind = |task: &Task| match task.work {
            Work::AllReduce { feedback: None } => self.forms[task.operands[0]].sharding.partial,
            _ => None,
        };
        let reads_it = |&it: &usize| self.tasks[it].results == task.operands;
        kind(task).is_some()
            && kind(&self.tasks[group[0]]) == kind(task)
            && !group.iter().any(reads_it)
    }
}
