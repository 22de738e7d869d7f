//! Runs a compiled formula on one block.

use std::mem::MaybeUninit;

use shardwise_graph::formula::{Formula, Output};
use shardwise_graph::ops::ReduceKind;

use super::compile::{Action, Compiled, MAX_INSTRUCTIONS};
use super::operand::Block;
use super::{Line, Operand, UNIT, functions};
use crate::simd::Simd;
use crate::vector_math::{largest, total};
use crate::work::{Scratch, ThreadRegion, chunks};

/// A formula with its tensors.
pub(super) struct Interpreter {
    code: Compiled,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
    /// The memory for the lines.
    pub lines: ThreadRegion,
    line_length: usize,
}

/// Where a task adds up the columns: one accumulator after another, each `pitch` long.
#[derive(Clone, Copy)]
pub(super) struct Accumulators {
    pub first: *mut f32,
    pub pitch: usize,
}

impl Interpreter {
    /// For blocks that take up to `largest` numbers of a line.
    pub fn new(
        formula: &Formula,
        [inputs, outputs]: [Vec<Operand>; 2],
        largest: usize,
        scratch: &mut Scratch,
    ) -> Self {
        let code = Compiled::new(formula, &inputs, &outputs);
        let line_length = largest.next_multiple_of(UNIT) + UNIT;
        let lines = scratch.per_thread(code.slots * line_length);
        Self { code, inputs, outputs, lines, line_length }
    }

    /// Computes and stores `block`.
    ///
    /// # Safety
    /// The tensors are alive, the block lies in their shape and fits in a line, and no other thread has
    /// any of it. `memory` is this thread's [`lines`](Self::lines). If the formula sums columns, `sums`
    /// has an accumulator for each such result, with room for whole vectors.
    pub unsafe fn run<S: Simd>(&self, s: S, block: &Block, memory: *mut f32, sums: Accumulators) {
        s.enable(
            #[inline(always)]
            || {
                let mut lines = [MaybeUninit::<Line>::uninit(); MAX_INSTRUCTIONS];
                // SAFETY: this function's conditions are theirs, and the first fills `lines`.
                unsafe {
                    self.compute(s, block, memory, &mut lines);
                    self.store(s, block, &lines, sums);
                }
            },
        )
    }

    #[inline(always)]
    unsafe fn compute<S: Simd>(
        &self,
        s: S,
        block: &Block,
        memory: *mut f32,
        lines: &mut [MaybeUninit<Line>; MAX_INSTRUCTIONS],
    ) {
        let (rows, width, one_column) =
            (block.row_count(), block.columns.len(), block.one_column());
        for (index, instruction) in self.code.instructions.iter().enumerate() {
            let own = memory.wrapping_add(instruction.slot * self.line_length);
            let extent = if instruction.is_per_row { &one_column } else { block };
            // SAFETY: an instruction reads only the lines of earlier ones, which hold the block's values
            // until their last use. Each of the thread's lines has room for the block and one more unit.
            let line = unsafe {
                match &instruction.action {
                    Action::Constant(unit) => Line::uniform(unit.as_ptr()),
                    Action::Load(input) => {
                        let input = &self.inputs[*input];
                        let borrowed = input.as_line(extent).filter(|_| instruction.may_borrow);
                        if borrowed.is_none() {
                            input.load(s, extent, own);
                        }
                        Line::dense(borrowed.unwrap_or(own))
                    }
                    Action::Expand { line, dense } => {
                        let is_one_unit = rows == 1 && !dense;
                        let (from, length) =
                            (lines[*line].assume_init(), if is_one_unit { UNIT } else { width });
                        for row in 0..rows {
                            let value = s.splat(*from.first.add(row.min(from.step * row)));
                            for column in (0..length).step_by(S::LANES) {
                                s.store(own.add(row * block.pitch + column), value, S::LANES);
                            }
                        }
                        if is_one_unit { Line::uniform(own) } else { Line::dense(own) }
                    }
                    Action::Apply { function, on_integers, lines: [a, b, c] } => {
                        let output = instruction.writes_to.map(|output| &self.outputs[output]);
                        let to = output.and_then(|output| output.as_line(block)).unwrap_or(own);
                        let from = [
                            lines[*a].assume_init(),
                            lines[*b].assume_init(),
                            lines[*c].assume_init(),
                        ];
                        let units = (rows * extent.pitch).div_ceil(UNIT);
                        functions::apply(s, *function, *on_integers, &from, to, units);
                        Line::dense(to)
                    }
                    Action::ReduceRow(kind, line) => {
                        let first = lines[*line].assume_init().first;
                        for row in 0..rows {
                            *own.add(row) = reduce(s, *kind, first.add(row * block.pitch), width);
                        }
                        Line::dense(own)
                    }
                }
            };
            lines[index].write(line);
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(
        &self,
        s: S,
        block: &Block,
        lines: &[MaybeUninit<Line>; MAX_INSTRUCTIONS],
        mut sums: Accumulators,
    ) {
        let one_column = block.one_column();
        for (result, output) in self.code.results.iter().zip(&self.outputs) {
            // SAFETY: every instruction has run, and a result's line is dense and is never reused.
            unsafe {
                let line = lines[result.term()].assume_init().first;
                if let Output::SumColumns(_) = result {
                    add_rows(s, block, line, sums.first.add(block.columns.start));
                    sums.first = sums.first.wrapping_add(sums.pitch);
                    continue;
                }
                let extent = if let Output::StoreRow(_) = result { &one_column } else { block };
                if output.as_line(extent) != Some(line.cast_mut()) {
                    output.store(s, extent, line);
                }
            }
        }
    }
}

/// Adds each row of a block to `sums`.
///
/// # Safety
/// `line` holds the block, and `sums` has room for its width in whole vectors.
#[inline(always)]
unsafe fn add_rows<S: Simd>(s: S, block: &Block, line: *const f32, sums: *mut f32) {
    for columns in chunks(0..block.columns.len(), S::LANES) {
        // SAFETY: these columns are in the block.
        unsafe {
            let mut sum = s.load(sums.add(columns.start), S::LANES);
            for row in 0..block.row_count() {
                sum =
                    s.add(sum, s.load(line.add(row * block.pitch + columns.start), columns.len()));
            }
            s.store(sums.add(columns.start), sum, S::LANES);
        }
    }
}

/// # Safety
/// `row` has `length` numbers.
#[inline(always)]
unsafe fn reduce<S: Simd>(s: S, kind: ReduceKind, row: *const f32, length: usize) -> f32 {
    /// Sums over more than this are carried on in f64, so that length costs no accuracy.
    const STRETCH: usize = 2048;
    /// Independent sums, to cover the latency of an addition.
    const CHAINS: usize = 4;
    if kind == ReduceKind::Max {
        // SAFETY: the row is that long, and no one writes it meanwhile.
        return largest(s, unsafe { std::slice::from_raw_parts(row, length) });
    }
    let mut sum = 0.0;
    for stretch in chunks(0..length, STRETCH) {
        let (mut sums, mut at) = ([s.zero(); CHAINS], stretch.start);
        // SAFETY: every load ends within the stretch.
        unsafe {
            while at + CHAINS * S::LANES <= stretch.end {
                unroll!(i < CHAINS => sums[i] = s.add(sums[i], s.load(row.add(at + i * S::LANES), S::LANES)));
                at += CHAINS * S::LANES;
            }
            for rest in chunks(at..stretch.end, S::LANES) {
                sums[0] = s.add(sums[0], s.load(row.add(rest.start), rest.len()));
            }
        }
        sum += f64::from(total(s, s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))));
    }
    sum as f32
}
