//! Elementwise arithmetic and row reductions as one straight-line program.
//!
//! A formula runs over a shape that it sees as rows of its last axis. Each term is 32 bits wide: the
//! bits of an i32 if it is one, and otherwise an f32, which is 1 or 0 for a boolean.

use crate::DType;
use crate::ops::{Function, ReduceKind, Rules};

/// Terms, and where some of them go.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Formula {
    /// Each refers to earlier ones by index.
    pub terms: Vec<Term>,
    /// What is written to each of the unit's outputs.
    pub results: Vec<Output>,
}

/// One line of a formula.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    /// In an epilogue, the running value.
    Running,
    /// The input with this index, which has the formula's shape.
    Input(usize),
    /// The input with this index, which broadcasts to the formula's shape.
    Broadcast(usize),
    /// The input with this index, which broadcasts to the shape without its last axis, and so has one
    /// value for each row.
    RowInput(usize),
    /// A number, as its bits.
    Constant(u32),
    /// A function of earlier terms.
    Apply {
        /// The function.
        function: Function,
        /// Whether its last operand is i32.
        on_integers: bool,
        /// The terms. Those past the function's arity repeat the first.
        operands: [usize; 3],
    },
    /// The sum or the maximum of a term over each row. An epilogue has none.
    ReduceRow(ReduceKind, usize),
}

/// How a term is written to a tensor, in that tensor's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// The tensor has the formula's shape.
    Store(usize),
    /// The term has one value for each row, and so has the tensor: its shape is the formula's, with
    /// the last axis left out or of size 1. An epilogue has none.
    StoreRow(usize),
    /// The tensor is each column's sum over all rows, in f32. An epilogue has none.
    SumColumns(usize),
}

impl Term {
    /// A function of terms that are not i32.
    pub fn apply(function: Function, operands: &[usize]) -> Self {
        Self::typed(function, DType::F32, operands)
    }

    /// A function whose last operand has the type `dtype`.
    pub fn typed(function: Function, dtype: DType, operands: &[usize]) -> Self {
        let operands = std::array::from_fn(|index| *operands.get(index).unwrap_or(&operands[0]));
        Self::Apply { function, on_integers: dtype == DType::I32, operands }
    }

    /// The terms that it reads.
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Apply { function, operands, .. } => &operands[..function.arity()],
            Self::ReduceRow(_, operand) => std::slice::from_ref(operand),
            _ => &[],
        }
    }
}

impl Output {
    /// The term that it writes.
    pub fn term(self) -> usize {
        let (Self::Store(term) | Self::StoreRow(term) | Self::SumColumns(term)) = self;
        term
    }
}

impl Formula {
    /// The most terms that a formula has.
    pub const MAX_TERMS: usize = 64;
    /// The longest rows that a formula reduces or sums by column. A kernel holds a few whole ones.
    pub const MAX_COLUMNS: usize = 1 << 16;

    /// Stores the last of `terms`.
    pub fn storing(terms: Vec<Term>) -> Self {
        Self { results: vec![Output::Store(terms.len() - 1)], terms }
    }

    /// Stores its one input.
    pub fn copy() -> Self {
        Self::storing(vec![Term::Input(0)])
    }

    /// Whether it needs whole rows, or tells one row from another.
    pub fn works_by_rows(&self) -> bool {
        self.terms.iter().any(|term| matches!(term, Term::RowInput(_) | Term::ReduceRow(..)))
            || self.results.iter().any(|output| !matches!(output, Output::Store(_)))
    }

    /// Whether each element of this input is read only for the results at its own position. Such a
    /// result may then take its place, so a kernel reads all that it needs of a position first.
    pub fn reads_in_step(&self, input: usize) -> bool {
        !self.terms.contains(&Term::Broadcast(input))
            && !self.terms.contains(&Term::RowInput(input))
    }

    /// What it does, for profiles: its one function, or else its kind.
    pub fn name(&self) -> &'static str {
        let mut work = self.terms.iter().filter(|term| !term.operands().is_empty());
        match (work.next(), work.next()) {
            _ if self.works_by_rows() => "row formula",
            (None, _) => "copy",
            (Some(Term::Apply { function, .. }), None) => function.name(),
            _ => "formula",
        }
    }
}
