//! Orders the tasks so that communication overlaps with work.
//!
//! A sum starts as soon as its operand exists. All-reduces that only the update waits for leave in buckets, and
//! whatever reads their results moves behind all other work. Buckets are as in Li et al., "PyTorch Distributed:
//! Experiences on Accelerating Data Parallel Training" (2020). A sharded update instead follows its gradient's route
//! after a while, so that the new weights travel during the backward pass too.

use std::collections::VecDeque;

use super::flow::Flow;
use super::forms::{Task, Work};
use super::sequence::sequence;

/// A bucket leaves once it has this many values. More would delay it, and fewer would pay more
/// often for a round trip.
const BUCKET: usize = 1 << 18;
/// A gradient's route gets the time of this many operations for each of its values, before a step waits for it.
const OPERATIONS_PER_VALUE: u64 = 500;

/// One task, or all-reduces that travel together.
pub(super) struct Group {
    pub tasks: Vec<usize>,
    pub background: bool,
    /// Whether only the update waits for it.
    pub is_for_update: bool,
}

impl Group {
    fn of(flow: &Flow, task: usize) -> Self {
        Self {
            tasks: vec![task],
            background: flow.is_in_background(task),
            is_for_update: !flow.is_urgent(task),
        }
    }
}

pub(super) fn order(flow: &Flow) -> Vec<Group> {
    let states = flow.tasks.iter().enumerate().filter(|it| flow.is_state(it.1.results[0]));
    let mut order = Order {
        flow,
        groups: Vec::new(),
        bucket: Vec::new(),
        later: Vec::new(),
        is_placed: vec![false; flow.tasks.len()],
        is_late: vec![false; flow.forms.len()],
        operations: 0,
        scattering: VecDeque::new(),
        window: 3 * states.map(|(task, _)| flow.elements(task)).max().unwrap_or(0) / 2,
    };
    for index in sequence(flow) {
        order.place(index);
        order.follow_routes();
    }
    order.finish()
}

struct Order<'a> {
    flow: &'a Flow<'a>,
    groups: Vec<Group>,
    /// The all-reduces that have yet to leave.
    bucket: Vec<usize>,
    /// The tasks that wait for a bucket, and whether each form does.
    later: Vec<usize>,
    is_late: Vec<bool>,
    is_placed: Vec<bool>,
    /// Those of one worker so far.
    operations: u64,
    /// The routes of gradients that nothing has read yet, each with the count of operations at which it is due.
    scattering: VecDeque<(usize, u64)>,
    /// The most values that those may have together, as they are kept meanwhile.
    window: usize,
}

impl Order<'_> {
    fn place(&mut self, index: usize) {
        if std::mem::replace(&mut self.is_placed[index], true) {
            return;
        }
        let (flow, task) = (self.flow, &self.flow.tasks[index]);
        let waits = task.operands.iter().any(|&form| self.is_late[form]);
        let is_sum = matches!(task.work, Work::AllReduce { .. });
        let in_bucket = is_sum && !waits && !flow.is_urgent(index);
        task.results.iter().for_each(|&form| self.is_late[form] = waits || in_bucket);
        self.operations += flow.operations(index);
        let mut alone = Group::of(flow, index);
        alone.background |= in_bucket;
        if waits {
            self.later.push(index);
        } else if !in_bucket {
            if alone.background && alone.is_for_update {
                let time = OPERATIONS_PER_VALUE * flow.elements(index) as u64;
                self.scattering.push_back((index, self.operations + time));
            }
            match self
                .groups
                .last_mut()
                .filter(|it| !it.background && flow.can_join(&it.tasks, task))
            {
                Some(last) => last.tasks.push(index),
                None => self.groups.push(alone),
            }
        } else if !flow
            .can_join(if self.bucket.is_empty() { &alone.tasks } else { &self.bucket }, task)
        {
            self.groups.push(alone);
        } else {
            self.bucket.push(index);
            if self.bucket.iter().map(|&it| flow.elements(it)).sum::<usize>() >= BUCKET {
                self.send_bucket();
            }
        }
    }

    fn send_bucket(&mut self) {
        let tasks = std::mem::take(&mut self.bucket);
        self.groups.extend((!tasks.is_empty()).then_some(Group {
            tasks,
            background: true,
            is_for_update: true,
        }));
    }

    /// Places the readers of the routes that have had their time.
    fn follow_routes(&mut self) {
        while let Some(&(route, due)) = self.scattering.front() {
            let kept: usize = self.scattering.iter().map(|it| self.flow.elements(it.0)).sum();
            if self.operations < due && kept <= self.window {
                return;
            }
            self.scattering.pop_front();
            self.follow(route);
        }
    }

    /// Places those readers of a task that lack nothing else, and theirs, up to the next transfer.
    fn follow(&mut self, index: usize) {
        let flow = self.flow;
        for &reader in flow.tasks[index].results.iter().flat_map(|&form| &flow.readers[form]) {
            if !self.is_placed[reader] && self.has_operands(reader) {
                self.pull(reader);
                if !self.is_late[flow.tasks[reader].results[0]] && !flow.is_in_background(reader) {
                    self.follow(reader);
                }
            }
        }
    }

    /// Whether each operand of a task has arrived, or takes next to nothing to make.
    fn has_operands(&self, index: usize) -> bool {
        self.flow.tasks[index].operands.iter().all(|&form| match self.flow.makers[form] {
            maker if self.is_placed[maker] => {
                !self.is_late[form] && self.scattering.iter().all(|it| it.0 != maker)
            }
            maker => self.flow.is_free[maker],
        })
    }

    fn pull(&mut self, index: usize) {
        if !self.is_placed[index] {
            let flow = self.flow;
            flow.tasks[index].operands.iter().for_each(|&form| self.pull(flow.makers[form]));
            self.place(index);
        }
    }

    fn finish(mut self) -> Vec<Group> {
        self.send_bucket();
        let Self { flow, mut groups, later, .. } = self;
        // Buckets arrive in the order in which they leave, and their readers follow that.
        let mut arrivals = vec![0; flow.forms.len()];
        for (number, group) in groups.iter().enumerate().filter(|(_, group)| group.background) {
            group.tasks.iter().for_each(|&task| arrivals[flow.tasks[task].results[0]] = number);
        }
        let mut later: Vec<_> = (later.into_iter())
            .map(|index| {
                let Task { operands, results, .. } = &flow.tasks[index];
                let arrival = operands.iter().map(|&form| arrivals[form]).max().unwrap_or(0);
                results.iter().for_each(|&form| arrivals[form] = arrival);
                (arrival, index)
            })
            .collect();
        later.sort_by_key(|&(arrival, _)| arrival);
        groups.extend(later.into_iter().map(|(_, task)| Group::of(flow, task)));
        groups
    }
}
