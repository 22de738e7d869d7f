//! Turns a formula's terms into instructions, and gives each a line to write to.

use shardwise_graph::formula::{Formula, Output, Term};
use shardwise_graph::ops::{Function, ReduceKind};

use super::{Operand, UNIT};

/// Each term is one instruction, and may be expanded in two ways.
pub(super) const MAX_INSTRUCTIONS: usize = 3 * Formula::MAX_TERMS;

/// What makes a line. Other lines are named by the index of their instruction.
pub(super) enum Action {
    Constant(Box<[f32; UNIT]>),
    /// Reads the input with this index.
    Load(usize),
    /// Repeats each row's value along the row. Unless it must be `dense`, one unit does for one row.
    Expand {
        line: usize,
        dense: bool,
    },
    Apply {
        function: Function,
        on_integers: bool,
        lines: [usize; 3],
    },
    ReduceRow(ReduceKind, usize),
}

pub(super) struct Instruction {
    pub action: Action,
    /// Whether its line has one value for each row, and not for each element.
    pub is_per_row: bool,
    /// Which of the thread's lines it writes.
    pub slot: usize,
    /// For a load, whether the line may be the input's own memory.
    pub may_borrow: bool,
    /// The output whose memory may be the line, which saves storing it.
    pub writes_to: Option<usize>,
}

pub(super) struct Compiled {
    pub instructions: Vec<Instruction>,
    /// As the formula's, but with lines for terms.
    pub results: Vec<Output>,
    pub slots: usize,
}

impl Action {
    fn reads(&self) -> &[usize] {
        match self {
            Self::Expand { line, .. } | Self::ReduceRow(_, line) => std::slice::from_ref(line),
            Self::Apply { function, lines, .. } => &lines[..function.arity()],
            Self::Constant(_) | Self::Load(_) => &[],
        }
    }
}

impl Compiled {
    pub fn new(formula: &Formula, inputs: &[Operand], outputs: &[Operand]) -> Self {
        assert!(formula.terms.len() <= Formula::MAX_TERMS);
        let mut code = Self { instructions: Vec::new(), results: Vec::new(), slots: 0 };
        let mut lines = Vec::<usize>::new();
        for term in &formula.terms {
            let line = match *term {
                Term::Running => unreachable!("only an epilogue has a running value"),
                Term::Constant(bits) => {
                    code.push(Action::Constant(Box::new([f32::from_bits(bits); UNIT])), true)
                }
                Term::Input(input) | Term::Broadcast(input) | Term::RowInput(input) => {
                    code.push(Action::Load(input), inputs[input].is_per_row())
                }
                Term::Apply { function: Function::Detach, operands, .. } => lines[operands[0]],
                Term::Apply { function, on_integers, operands } => {
                    let operands = operands.map(|operand| lines[operand]);
                    let is_per_row = operands.iter().all(|&it| code.instructions[it].is_per_row);
                    let lines =
                        operands.map(|it| if is_per_row { it } else { code.full(it, false) });
                    code.push(Action::Apply { function, on_integers, lines }, is_per_row)
                }
                Term::ReduceRow(kind, operand) => {
                    let line = code.full(lines[operand], true);
                    code.push(Action::ReduceRow(kind, line), true)
                }
            };
            lines.push(line);
        }
        for output in &formula.results {
            let line = lines[output.term()];
            let result = match output {
                Output::Store(_) => Output::Store(code.full(line, true)),
                Output::SumColumns(_) => Output::SumColumns(code.full(line, true)),
                Output::StoreRow(_) => Output::StoreRow(line),
            };
            code.results.push(result);
        }
        let last_uses = code.last_uses();
        code.assign_slots(&last_uses);
        code.skip_copies(&last_uses, inputs, outputs);
        code
    }

    fn push(&mut self, action: Action, is_per_row: bool) -> usize {
        let instruction =
            Instruction { action, is_per_row, slot: 0, may_borrow: false, writes_to: None };
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }

    /// A line that has the values of `line` for each element.
    fn full(&mut self, line: usize, dense: bool) -> usize {
        let Instruction { action, is_per_row, .. } = &self.instructions[line];
        if !is_per_row || (!dense && matches!(action, Action::Constant(_))) {
            return line;
        }
        let is_it = |it: &Instruction| matches!(it.action, Action::Expand { line: a, dense: b } if (a, b) == (line, dense));
        let known = self.instructions.iter().position(is_it);
        known.unwrap_or_else(|| self.push(Action::Expand { line, dense }, false))
    }

    /// For each line, the last instruction that needs it. Results are needed after all of them.
    fn last_uses(&self) -> Vec<usize> {
        let mut last_uses: Vec<_> = (0..self.instructions.len()).collect();
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.action.reads().iter().for_each(|&line| last_uses[line] = index);
        }
        let results = self.results.iter().map(|result| result.term());
        results.for_each(|line| last_uses[line] = usize::MAX);
        last_uses
    }

    /// Reuses lines, so that few are in the cache. None is reused by an instruction that reads it.
    fn assign_slots(&mut self, last_uses: &[usize]) {
        // For each slot, the last instruction that needs what it holds.
        let mut busy_until = Vec::<usize>::new();
        for (index, instruction) in self.instructions.iter_mut().enumerate() {
            if !matches!(instruction.action, Action::Constant(_)) {
                let free = busy_until.iter().position(|&until| until < index);
                instruction.slot = free.unwrap_or(busy_until.len());
                busy_until.resize(busy_until.len().max(instruction.slot + 1), 0);
                busy_until[instruction.slot] = last_uses[index];
            }
        }
        self.slots = busy_until.len().max(1);
    }

    /// Lets lines be the tensors themselves. An output may have an input's memory, and must then not be
    /// written while that input is still needed.
    fn skip_copies(&mut self, last_uses: &[usize], inputs: &[Operand], outputs: &[Operand]) {
        let mut loads = Vec::new();
        for (index, instruction) in self.instructions.iter_mut().enumerate() {
            if let Action::Load(input) = instruction.action {
                instruction.may_borrow = last_uses[index] != usize::MAX || self.results.len() == 1;
                loads.push((inputs[input].matrix.data, last_uses[index]));
            }
        }
        for (output, result) in self.results.iter().enumerate() {
            let Output::Store(line) = *result else { continue };
            let is_free =
                |&(data, last_use)| data != outputs[output].matrix.data || last_use <= line;
            let instruction = &mut self.instructions[line];
            if matches!(instruction.action, Action::Apply { .. }) && loads.iter().all(is_free) {
                instruction.writes_to.get_or_insert(output);
            }
        }
    }
}
