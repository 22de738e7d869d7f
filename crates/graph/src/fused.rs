//! Several ops as one unit of work: what a planner makes and a back end runs.
//!
//! The types are generic over how they refer to a tensor: a planner uses value ids, and a back end
//! addresses.

use crate::formula::Formula;
use crate::ops::{CenteredSums, Moments, Normalize, Op, Transfer, Update};

/// What a device's kernel for an op can take on besides the op itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Support {
    /// Whether its first result passes through stages. It then always gets at least one.
    pub epilogue: bool,
    /// Whether it can apply an [activation](Fused::activation) as it loads its first operand.
    pub activation: bool,
}

impl Support {
    /// The op and nothing else.
    pub const ALONE: Self = Self { epilogue: false, activation: false };
    /// The op and an epilogue.
    pub const EPILOGUE: Self = Self { epilogue: true, activation: false };
}

/// A head that computes a tensor, and the stages that each piece of it passes through while it is
/// still in cache.
#[derive(Clone, Debug)]
pub struct Fused<T> {
    /// What starts the work.
    pub head: Head,
    /// The head's operands.
    pub inputs: Vec<T>,
    /// If present, the head reads `relu(normalize(inputs[0]))` in place of `inputs[0]`.
    pub activation: Option<Norm<T>>,
    /// The head's results that are written directly. Where there are stages, the first result
    /// goes to them and is missing here.
    pub outputs: Vec<T>,
    /// The shape of the head's first result.
    pub shape: Vec<usize>,
    /// The epilogue, in order.
    pub stages: Vec<Stage<T>>,
}

/// The start of a [`Fused`] unit.
#[derive(Clone, Debug)]
pub enum Head {
    /// One op of the graph.
    Op(Op),
    /// The only operand as it is.
    Read,
    /// A formula over the unit's shape. It has no epilogue.
    Formula(Formula),
}

/// The per-channel operands of a [`Normalize`]: mean, scale and shift.
pub type Norm<T> = [T; 3];

/// One stage of an epilogue. It sees the running value `v` as rows of channels. An operand is
/// either a vector with one value per channel, or a tensor of the shape of `v`.
#[derive(Clone, Debug)]
pub enum Stage<T> {
    /// `v = (v − mean) · scale + shift`
    Normalize(Norm<T>),
    /// `v = v · vector`
    Scale(T),
    /// `v = v + vector`
    Shift(T),
    /// `v = v + tensor`, where the tensor is first multiplied by the vector if there is one.
    Add(T, Option<T>),
    /// `v = max(v, 0)`
    Relu,
    /// `v = 0` wherever the tensor, normalised first if so given, is not positive.
    Gate(T, Option<Norm<T>>),
    /// Any elementwise formula. The stages above are the common cases that stay in registers.
    Formula {
        /// Its last term, which is real, is the next `v`.
        formula: Formula,
        /// The shape of `v`, which the inputs broadcast to.
        shape: Vec<usize>,
        /// The tensors that it reads.
        inputs: Vec<T>,
        /// Those that it writes on the way.
        outputs: Vec<T>,
    },
    /// Writes `v`.
    Store(T),
    /// Writes each channel's `Σ v`.
    Sum(T),
    /// Writes each channel's mean and biased variance.
    Moments([T; 2]),
    /// As [`CenteredSums`] with `v` for `dy`.
    CenteredSums {
        /// The tensor that was normalised.
        x: T,
        /// Its mean.
        mean: T,
        /// The two results.
        sums: [T; 2],
    },
    /// As [`Update`] with `v` for the gradient.
    Update {
        /// The rule.
        rule: Update,
        /// The gradient's scale, the learning rate, the momentum and the step.
        scalars: [T; 4],
        /// The parameter and the moments.
        states: Vec<T>,
        /// Their next values.
        next: Vec<T>,
    },
}

/// How a unit uses one of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Any element may be read at any time.
    Read,
    /// Each element is read before the result at the same position is written, and never after.
    /// Such a result may overwrite it.
    ReadInStep,
    /// It is written.
    Write,
}

impl Access {
    fn reading(in_step: bool) -> Self {
        if in_step { Self::ReadInStep } else { Self::Read }
    }
}

/// Whether `op` is a composite whose kernel is a [`Stage`], which every device has.
pub fn is_stage(op: &Op) -> bool {
    op.is::<Normalize>() || op.is::<Moments>() || op.is::<CenteredSums>() || op.is::<Update>()
}

impl<T> Stage<T> {
    /// A short name for profiles.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Normalize(_) => "normalize",
            Self::Scale(_) => "scale",
            Self::Shift(_) => "bias",
            Self::Add(..) => "add",
            Self::Relu => "relu",
            Self::Gate(..) => "gate",
            Self::Formula { formula, .. } => formula.name(),
            Self::Store(_) => "store",
            Self::Sum(_) => "sum",
            Self::Moments(_) => "moments",
            Self::CenteredSums { .. } => "centered sums",
            Self::Update { .. } => "update",
        }
    }

    /// The tensors that the stage reads.
    pub fn operands(&self) -> Vec<T>
    where
        T: Clone,
    {
        let mut operands = Vec::new();
        self.map(&mut |tensor, access| {
            operands.extend((access != Access::Write).then(|| tensor.clone()))
        });
        operands
    }

    fn map<U>(&self, f: &mut impl FnMut(&T, Access) -> U) -> Stage<U> {
        use Access::{Read, ReadInStep, Write};
        match self {
            Self::Normalize(norm) => Stage::Normalize(norm.each_ref().map(|t| f(t, Read))),
            Self::Scale(vector) => Stage::Scale(f(vector, Read)),
            Self::Shift(vector) => Stage::Shift(f(vector, Read)),
            Self::Add(tensor, scale) => {
                Stage::Add(f(tensor, ReadInStep), scale.as_ref().map(|t| f(t, Read)))
            }
            Self::Relu => Stage::Relu,
            Self::Gate(tensor, norm) => {
                let tensor = f(tensor, ReadInStep);
                Stage::Gate(tensor, norm.as_ref().map(|norm| norm.each_ref().map(|t| f(t, Read))))
            }
            Self::Formula { formula, shape, inputs, outputs } => {
                let read = |(index, t)| f(t, Access::reading(formula.reads_in_step(index)));
                Stage::Formula {
                    formula: formula.clone(),
                    shape: shape.clone(),
                    inputs: inputs.iter().enumerate().map(read).collect(),
                    outputs: outputs.iter().map(|t| f(t, Write)).collect(),
                }
            }
            Self::Store(tensor) => Stage::Store(f(tensor, Write)),
            Self::Sum(sum) => Stage::Sum(f(sum, Write)),
            Self::Moments(moments) => Stage::Moments(moments.each_ref().map(|t| f(t, Write))),
            Self::CenteredSums { x, mean, sums } => Stage::CenteredSums {
                x: f(x, ReadInStep),
                mean: f(mean, Read),
                sums: sums.each_ref().map(|t| f(t, Write)),
            },
            Self::Update { rule, scalars, states, next } => Stage::Update {
                rule: *rule,
                scalars: scalars.each_ref().map(|t| f(t, Read)),
                states: states.iter().map(|t| f(t, ReadInStep)).collect(),
                next: next.iter().map(|t| f(t, Write)).collect(),
            },
        }
    }
}

impl<T> Fused<T> {
    /// The same unit with each tensor replaced. `f` sees them in the order of their use.
    pub fn map<U>(&self, mut f: impl FnMut(&T, Access) -> U) -> Fused<U> {
        let read = |input: usize| {
            Access::reading(match &self.head {
                Head::Op(op) => op.rules().may_overwrite(input),
                Head::Read => true,
                Head::Formula(formula) => formula.reads_in_step(input),
            })
        };
        Fused {
            head: self.head.clone(),
            inputs: self.inputs.iter().enumerate().map(|(i, t)| f(t, read(i))).collect(),
            activation: self.activation.as_ref().map(|n| n.each_ref().map(|t| f(t, Access::Read))),
            outputs: self.outputs.iter().map(|t| f(t, Access::Write)).collect(),
            shape: self.shape.clone(),
            stages: self.stages.iter().map(|stage| stage.map(&mut f)).collect(),
        }
    }

    /// Every tensor with its use, in the order of use.
    pub fn accesses(&self) -> Vec<(T, Access)>
    where
        T: Clone,
    {
        let mut accesses = Vec::new();
        self.map(|tensor, access| accesses.push((tensor.clone(), access)));
        accesses
    }

    /// The transfer that the unit is, if it is one.
    pub fn transfer(&self) -> Option<&Transfer> {
        if let Head::Op(Op::Transfer(transfer)) = &self.head { Some(transfer) } else { None }
    }

    /// What the unit does, for profiles: `conv + bias + relu`.
    pub fn describe(&self) -> String {
        let head = match &self.head {
            Head::Op(op) => Some(op.name()),
            Head::Read => None,
            Head::Formula(formula) => Some(formula.name()),
        };
        let stages = self.stages.iter().filter(|stage| !matches!(stage, Stage::Store(_)));
        let activation = self.activation.as_ref().map(|_| "normalize + relu");
        let names: Vec<_> =
            activation.into_iter().chain(head).chain(stages.map(Stage::name)).collect();
        if names.is_empty() { "copy".into() } else { names.join(" + ") }
    }
}
