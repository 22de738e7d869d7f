//! Fits a plan's tensors into less memory, by dropping results of the forward pass and computing them again.
//!
//! The steps are played against the limit. Whenever one lacks room, the buffer goes that is cheapest to
//! restore for its size and for the time until its next use. That is the rule of Kirisame et al., "Dynamic
//! Tensor Rematerialization" (2021), here with the future known. What is repeated is a fused step as it
//! stands, so it gives the same bits.

mod dataflow;

use std::collections::{BTreeSet, HashMap};

use shardwise_graph::fused::{Access, Stage};
use shardwise_graph::{Program, ValueId};

pub(crate) use self::dataflow::Dataflow;
use crate::Step;

/// The most work that is repeated, as a multiple of the plan's own.
const MOST_REPEATED: f64 = 2.0;

/// The steps of `flow` with repeats among them, such that their tensors never take more than `limit` bytes
/// together, if there is a way. `program` gains the values that the repeats write.
pub(crate) fn rematerialize(
    flow: &Dataflow,
    program: &mut Program,
    limit: usize,
) -> Option<Vec<Step<ValueId>>> {
    let mut player = Player {
        flow,
        limit,
        now: 0,
        current: vec![None; program.values.len()],
        resident: BTreeSet::new(),
        pins: vec![0; program.values.len()],
        bytes: 0,
        spare_work: MOST_REPEATED * flow.work_before[flow.steps.len()],
        steps: Vec::new(),
        program,
    };
    flow.inputs.iter().for_each(|&input| player.hold(input, input));
    (0..flow.steps.len()).try_for_each(|index| player.advance(index))?;
    Some(player.steps)
}

struct Player<'a> {
    flow: &'a Dataflow<'a>,
    program: &'a mut Program,
    limit: usize,
    /// The index of the plan's own step that comes next.
    now: usize,
    /// For each value that is in memory, the value that holds it: itself, or the result of a repeat.
    current: Vec<Option<ValueId>>,
    /// The buffers in memory, and their bytes.
    resident: BTreeSet<ValueId>,
    bytes: usize,
    /// For each buffer, how many uses by the steps at hand keep it from being dropped.
    pins: Vec<usize>,
    spare_work: f64,
    steps: Vec<Step<ValueId>>,
}

impl Player<'_> {
    /// Runs the step `index`, after the repeats that restore its operands.
    fn advance(&mut self, index: usize) -> Option<()> {
        let flow = self.flow;
        self.now = index;
        let is_there = |value: ValueId| self.current[value.0].is_some();
        // An operand that cannot be restored stays in memory after all, as the layout will show.
        let (mut needed, _) = flow.ancestors(index, &is_there);
        needed.sort_unstable();
        needed.push(index);
        let operands = |step: usize| flow.reads[step].iter().map(|&it| flow.twin_at(it, index));
        needed.iter().flat_map(|&it| operands(it)).for_each(|it| self.pins[flow.buffer(it).0] += 1);
        for step in needed {
            self.run(step)?;
            operands(step).for_each(|it| self.pins[flow.buffer(it).0] -= 1);
            let next = index + usize::from(step == index);
            for buffer in operands(step).chain(flow.writes[step].clone()).map(|it| flow.buffer(it))
            {
                if self.pins[buffer.0] == 0 && flow.next_use(buffer, next).is_none() {
                    self.release(buffer);
                }
            }
        }
        Some(())
    }

    fn run(&mut self, index: usize) -> Option<()> {
        let (flow, is_repeat) = (self.flow, index < self.now);
        let buffers = || flow.writes[index].iter().map(|&it| flow.buffer(it));
        buffers().for_each(|it| self.pins[it.0] += 1);
        let new: BTreeSet<_> = buffers().filter(|it| !self.resident.contains(it)).collect();
        let wanted: usize = new.into_iter().map(|it| flow.bytes(it)).sum();
        while self.bytes + wanted > self.limit {
            let cheapest = self.resident.iter().fold(None, |best: Option<(f64, ValueId)>, &it| {
                let price = self.price(it, best.map_or(f64::INFINITY, |best| best.0));
                price.map(|price| (price, it)).or(best)
            });
            self.release(cheapest?.1);
        }
        buffers().for_each(|it| self.pins[it.0] -= 1);

        let mut step = Step { is_repeat, ..flow.steps[index].clone() };
        if is_repeat {
            self.spare_work -= flow.work(index);
            (self.spare_work >= 0.0).then_some(())?;
            // Batch norm's statistics are still there.
            let is_kept = |sums: &[ValueId; 2]| sums.iter().all(|&it| flow.is_small(it));
            let stores = step.work.stages.iter().any(|it| matches!(it, Stage::Store(_)));
            step.work
                .stages
                .retain(|it| !matches!(it, Stage::Moments(it) if stores && is_kept(it)));
        }
        let mut written = HashMap::new();
        step.work = step.work.map(|&value, access| match access {
            Access::Write if is_repeat => *written.entry(value).or_insert_with(|| {
                self.program.values.push(self.program.values[value.0].clone());
                ValueId(self.program.values.len() - 1)
            }),
            Access::Write => *written.entry(value).or_insert(value),
            Access::Read | Access::ReadInStep => {
                let value = flow.twin_at(value, self.now);
                self.current[value.0].unwrap_or(value)
            }
        });
        written.into_iter().for_each(|(value, holder)| self.hold(value, holder));
        self.steps.push(step);
        Some(())
    }

    fn hold(&mut self, value: ValueId, holder: ValueId) {
        self.current[value.0].get_or_insert(holder);
        if self.resident.insert(self.flow.buffer(value)) {
            self.bytes += self.flow.bytes(self.flow.buffer(value));
        }
    }

    fn release(&mut self, buffer: ValueId) {
        if self.resident.remove(&buffer) {
            self.bytes -= self.flow.bytes(buffer);
            self.flow.members[buffer.0].iter().for_each(|it| self.current[it.0] = None);
        }
    }

    /// What dropping `buffer` costs for each byte and each unit of the time that it saves them, if it can be
    /// restored for less than `bound`. The work includes that of dropped neighbours, so that no long chain of them forms.
    fn price(&self, buffer: ValueId, bound: f64) -> Option<f64> {
        let flow = self.flow;
        if self.pins[buffer.0] > 0 || !flow.can_drop(buffer) {
            return None;
        }
        let Some(when) = flow.next_use(buffer, self.now) else { return Some(0.0) };
        // One repeat restores all that its step writes.
        let siblings = flow.writer[buffer.0].into_iter().flat_map(|step| &flow.writes[step]);
        let kept = siblings.filter(|&&it| it != buffer && flow.next_use(it, self.now).is_some());
        let bytes: usize = kept.chain([&buffer]).map(|&it| flow.bytes(it)).sum();
        let idle = flow.work_before[when] - flow.work_before[self.now];
        let saved = bytes as f64 * idle.max(1.0);
        let own = flow.writer[buffer.0].filter(|_| self.current[buffer.0].is_some());
        if own.map_or(0.0, |step| flow.work(step)) / saved >= bound {
            return None;
        }
        let members = flow.members[buffer.0].iter().filter(|it| self.current[it.0].is_some());
        let will_be_there = |value: ValueId| {
            let other = flow.buffer(value);
            other != buffer
                && self.current[value.0].is_some()
                && flow.next_use(other, when).is_some()
        };
        let (mut steps, is_possible) = flow.makers(members.clone().copied(), when, &will_be_there);
        is_possible.then_some(())?;
        steps.extend(
            flow.dependents(members.copied(), self.now, &|it| self.current[it.0].is_some()),
        );
        let work: f64 = steps.into_iter().map(|it| flow.work(it)).sum();
        Some(work / saved).filter(|&price| price < bound)
    }
}
