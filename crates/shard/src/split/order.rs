//! Orders the tasks so that communication overlaps with work.
//!
//! An all-reduce starts as soon as its operand exists. Those that only the update waits for leave in
//! buckets, and whatever reads their results moves behind all other work. Buckets are as in Li et al.,
//! "PyTorch Distributed: Experiences on Accelerating Data Parallel Training" (2020).

use super::Prepared;
use super::forms::{Form, Task, Work};

/// A bucket leaves once it has this many values. More would delay it, and fewer would pay more
/// often for a round trip.
const BUCKET: usize = 1 << 18;

/// One task, or all-reduces that travel together.
pub(super) struct Group {
    pub tasks: Vec<usize>,
    pub background: bool,
}

pub(super) fn order(prepared: &Prepared, forms: &[Form], tasks: &[Task]) -> Vec<Group> {
    let program = &prepared.program;
    let is_urgent = urgent_forms(prepared, forms, tasks);
    let can_join = |group: &Group, task: &Task| {
        let first = &tasks[group.tasks[0]];
        let kind = |task: &Task| match task.work {
            Work::AllReduce { feedback: None } => forms[task.operands[0]].sharding.partial,
            _ => None,
        };
        let reads_it = |&it: &usize| tasks[it].results == task.operands;
        kind(first).is_some() && kind(first) == kind(task) && !group.tasks.iter().any(reads_it)
    };
    let elements = |task: &usize| program.ty(forms[tasks[*task].results[0]].value).elements();

    let (mut groups, mut later) = (Vec::<Group>::new(), Vec::new());
    let mut bucket = Group { tasks: Vec::new(), background: true };
    let mut is_late = vec![false; forms.len()];
    for index in earliest(forms, tasks) {
        let task = &tasks[index];
        let waits = task.operands.iter().any(|&form| is_late[form]);
        let background =
            matches!(task.work, Work::AllReduce { .. }) && !waits && !is_urgent[task.results[0]];
        task.results.iter().for_each(|&form| is_late[form] = waits || background);
        let alone = Group { tasks: vec![index], background };
        if waits {
            later.push(index);
        } else if !background {
            match groups.last_mut().filter(|last| !last.background && can_join(last, task)) {
                Some(last) => last.tasks.push(index),
                None => groups.push(alone),
            }
        } else if !can_join(if bucket.tasks.is_empty() { &alone } else { &bucket }, task) {
            groups.push(alone);
        } else {
            bucket.tasks.push(index);
            if bucket.tasks.iter().map(elements).sum::<usize>() >= BUCKET {
                groups.push(Group { tasks: std::mem::take(&mut bucket.tasks), background });
            }
        }
    }
    groups.extend((!bucket.tasks.is_empty()).then_some(bucket));

    // Buckets arrive in the order in which they leave, and their readers follow that.
    let mut arrivals = vec![0; forms.len()];
    for (number, group) in groups.iter().enumerate().filter(|(_, group)| group.background) {
        group.tasks.iter().for_each(|&task| arrivals[tasks[task].results[0]] = number);
    }
    let mut later: Vec<_> = (later.into_iter())
        .map(|index| {
            let Task { operands, results, .. } = &tasks[index];
            let arrival = operands.iter().map(|&form| arrivals[form]).max().unwrap_or(0);
            results.iter().for_each(|&form| arrivals[form] = arrival);
            (arrival, index)
        })
        .collect();
    later.sort_unstable();
    groups
        .extend(later.into_iter().map(|(_, task)| Group { tasks: vec![task], background: false }));
    groups
}

/// The tasks in their order, but with each all-reduce right behind the task that feeds it.
fn earliest(forms: &[Form], tasks: &[Task]) -> Vec<usize> {
    let mut made = vec![0; forms.len()];
    let place = |(index, task): (usize, &Task)| {
        let place = match task.work {
            Work::AllReduce { .. } | Work::AsPartial { .. } => made[task.operands[0]],
            _ => index,
        };
        task.results.iter().for_each(|&form| made[form] = place);
        (place, index)
    };
    let mut places: Vec<_> = tasks.iter().enumerate().map(place).collect();
    places.sort_unstable();
    places.into_iter().map(|(_, index)| index).collect()
}

/// The forms that some layer's work still depends on, as opposed to the optimiser's alone.
fn urgent_forms(prepared: &Prepared, forms: &[Form], tasks: &[Task]) -> Vec<bool> {
    let mut is_urgent = vec![false; forms.len()];
    for Task { work, operands, results } in tasks.iter().rev() {
        let is_layer =
            matches!(work, Work::Compute { node, .. } if prepared.roles[*node].layer().is_some());
        if is_layer || results.iter().any(|&form| is_urgent[form]) {
            operands.iter().for_each(|&form| is_urgent[form] = true);
        }
    }
    is_urgent
}
