//! Turns an epilogue's formula into instructions for an accumulator machine.
//!
//! The accumulator is a tile in registers. An instruction combines it with tiles in memory, so a chain of
//! arithmetic stores nothing. A value is saved only if it is needed after the accumulator has moved on.

use shardwise_graph::formula::{Formula, Term};
use shardwise_graph::ops::Function;

/// A tile in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// One of the thread's own tiles. The first starts with the running value.
    Slot(usize),
    /// The tile of the formula's input with this index.
    Input(usize),
    /// The constant with this index.
    Constant(usize),
}

/// Each gives the next accumulator, from the present one `a`.
#[derive(Clone, Copy, Debug)]
pub(super) enum Instruction {
    Load(Place),
    /// Writes `a` to a slot, and keeps it.
    Save(usize),
    Add(Place),
    Sub(Place),
    /// `place − a`
    SubFrom(Place),
    Mul(Place),
    Div(Place),
    Greater(Place),
    Less(Place),
    /// `a` where the place is positive, else 0.
    Gate(Place),
    /// The first place where `a` is positive, else the second.
    Select(Place, Place),
    Relu,
    /// Any other function, of slots and constants. It needs the registers, so it goes through a slot.
    Call {
        function: Function,
        on_integers: bool,
        operands: [Place; 3],
        slot: usize,
    },
}

pub(super) struct Schedule {
    pub instructions: Vec<Instruction>,
    /// The bits of each.
    pub constants: Vec<u32>,
    /// The slot that each of the formula's results ends in.
    pub results: Vec<usize>,
    /// The slot of the next running value.
    pub next: usize,
    pub slots: usize,
}

struct Scheduler<'a> {
    terms: &'a [Term],
    code: Schedule,
    /// Where each term is in memory. One that is computed and still needed has a place, or is `held`.
    places: Vec<Option<Place>>,
    /// The term in the accumulator.
    held: Option<usize>,
    /// How many times each term is yet to be read.
    reads: Vec<usize>,
}

impl Schedule {
    /// Slots 1 to `inputs` are left free, for inputs that have to be copied.
    pub fn new(formula: &Formula, inputs: usize) -> Self {
        let terms = &formula.terms[..];
        let wanted = formula.results.iter().map(|result| result.term()).chain([terms.len() - 1]);
        let wanted: Vec<_> = wanted.map(|term| original(terms, term)).collect();
        let mut reads = vec![0; terms.len()];
        wanted.iter().for_each(|&term| reads[term] += 1);
        for term in (0..terms.len()).rev() {
            if reads[term] > 0 {
                terms[term].operands().iter().for_each(|&it| reads[original(terms, it)] += 1);
            }
        }
        let (instructions, constants, results) = Default::default();
        let mut code = Self { instructions, constants, results, next: 0, slots: 1 + inputs };
        let place = |term: &Term| match *term {
            Term::Running => Some(Place::Slot(0)),
            Term::Input(input) | Term::Broadcast(input) => Some(Place::Input(input)),
            Term::Constant(bits) => Some(code.constant(bits)),
            Term::Apply { .. } => None,
            Term::RowInput(_) | Term::ReduceRow(..) => unreachable!("a tile has no whole rows"),
        };
        let places = terms.iter().map(place).collect();
        let mut scheduler = Scheduler { terms, code, places, held: None, reads };
        let mut results: Vec<_> = wanted.iter().map(|&term| scheduler.in_slot(term)).collect();
        let next = results.pop().expect("the last term is wanted");
        Self { results, next, ..scheduler.code }
    }

    fn constant(&mut self, bits: u32) -> Place {
        self.constants.push(bits);
        Place::Constant(self.constants.len() - 1)
    }

    fn new_slot(&mut self) -> usize {
        self.slots += 1;
        self.slots - 1
    }
}

/// The term that `term` only renames, or else itself.
fn original(terms: &[Term], term: usize) -> usize {
    match terms[term] {
        Term::Apply { function: Function::Detach, operands, .. } => original(terms, operands[0]),
        _ => term,
    }
}

impl Scheduler<'_> {
    /// Computes `term` right after its operands, so that the last of them is in the accumulator.
    fn compute(&mut self, term: usize) {
        if self.places[term].is_some() || self.held == Some(term) {
            return;
        }
        let Term::Apply { function, on_integers, operands } = self.terms[term] else {
            unreachable!("all others have a place")
        };
        let operands = operands.map(|it| original(self.terms, it));
        let read = &operands[..function.arity()];
        read.iter().rev().for_each(|&operand| self.compute(operand));
        match self.in_registers(function, on_integers, operands) {
            Some((operand, instruction)) => {
                self.hold(operand);
                read.iter().for_each(|&operand| self.reads[operand] -= 1);
                self.save_if_needed();
                self.code.instructions.push(instruction);
            }
            None => {
                let operands = operands.map(|operand| match self.places[operand] {
                    Some(constant @ Place::Constant(_)) => constant,
                    _ => Place::Slot(self.in_slot(operand)),
                });
                read.iter().for_each(|&operand| self.reads[operand] -= 1);
                self.save_if_needed();
                let slot = self.code.new_slot();
                let call = Instruction::Call { function, on_integers, operands, slot };
                self.code.instructions.push(call);
                self.places[term] = Some(Place::Slot(slot));
            }
        }
        self.held = Some(term);
    }

    /// The operand that is to be in the accumulator and the instruction, if the function has one.
    fn in_registers(
        &mut self,
        function: Function,
        on_integers: bool,
        [a, b, c]: [usize; 3],
    ) -> Option<(usize, Instruction)> {
        use Instruction::*;
        let holds_second = self.held == Some(b) && a != b;
        Some(match (function, holds_second) {
            (Function::Select, _) => (a, Select(self.place(b), self.place(c))),
            _ if on_integers => return None,
            (Function::Add, false) => (a, Add(self.place(b))),
            (Function::Add, true) => (b, Add(self.place(a))),
            (Function::Sub, false) => (a, Sub(self.place(b))),
            (Function::Sub, true) => (b, SubFrom(self.place(a))),
            (Function::Mul, false) => (a, Mul(self.place(b))),
            (Function::Mul, true) => (b, Mul(self.place(a))),
            (Function::Div, _) => (a, Div(self.place(b))),
            (Function::Greater, false) => (a, Greater(self.place(b))),
            (Function::Greater, true) => (b, Less(self.place(a))),
            (Function::Gate, false) => (a, Gate(self.place(b))),
            (Function::Gate, true) => (b, Select(self.place(a), self.code.constant(0))),
            (Function::Neg, _) => (a, SubFrom(self.code.constant((-0.0f32).to_bits()))),
            (Function::Relu, _) => (a, Relu),
            _ => return None,
        })
    }

    /// Where the computed `term` is in memory. It is saved if it is only in the accumulator.
    fn place(&mut self, term: usize) -> Place {
        self.places[term].unwrap_or_else(|| Place::Slot(self.save(term)))
    }

    fn in_slot(&mut self, term: usize) -> usize {
        self.compute(term);
        if let Some(Place::Slot(slot)) = self.places[term] {
            return slot;
        }
        self.hold(term);
        self.save(term)
    }

    fn hold(&mut self, term: usize) {
        if self.held != Some(term) {
            self.save_if_needed();
            let place = self.places[term].expect("what is not held has a place");
            self.code.instructions.push(Instruction::Load(place));
            self.held = Some(term);
        }
    }

    /// Comes before the accumulator is overwritten.
    fn save_if_needed(&mut self) {
        if let Some(term) = self.held.filter(|&it| self.reads[it] > 0 && self.places[it].is_none())
        {
            self.save(term);
        }
    }

    fn save(&mut self, held: usize) -> usize {
        let slot = self.code.new_slot();
        self.code.instructions.push(Instruction::Save(slot));
        self.places[held] = Some(Place::Slot(slot));
        slot
    }
}
