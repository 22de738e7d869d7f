//! What a GPU is asked to do: launches, over tensors that have a place but no address yet.

use std::fmt::Display;

use shardwise_comm::Op;
use shardwise_graph::DType;
use shardwise_graph::ops::{Pass, Window};
use shardwise_plan::Slot;

use crate::Schedule;

/// A block of memory. Each starts at a multiple of 16 bytes at least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    Arena,
    State(usize),
    Constant(usize),
    /// What only the lowering knows of. The schedule places these behind the plan's arena.
    Temporary(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub memory: Memory,
    pub offset: usize,
    pub bytes: usize,
}

impl Region {
    pub fn end(&self) -> usize {
        self.offset + self.bytes
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.memory == other.memory && self.offset < other.end() && other.offset < self.end()
    }
}

/// Rows of elements, `pitch` apart. A row is the last axis.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub memory: Memory,
    pub offset: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub pitch: usize,
}

impl From<&Slot> for Tensor {
    fn from(slot: &Slot) -> Self {
        let memory = match slot.memory {
            shardwise_plan::Memory::Arena => Memory::Arena,
            shardwise_plan::Memory::State(index) => Memory::State(index),
            shardwise_plan::Memory::Constant(index) => Memory::Constant(index),
        };
        let (dtype, shape) = (slot.ty.dtype, slot.ty.shape.clone());
        Self { memory, offset: slot.offset, dtype, shape, pitch: slot.pitch }
    }
}

impl Tensor {
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn elements(&self) -> usize {
        self.rows() * self.columns()
    }

    pub fn is_dense(&self) -> bool {
        self.pitch == self.columns() || self.rows() == 1
    }

    /// From its first element to its last.
    pub fn region(&self) -> Region {
        let span = (self.rows() - 1) * self.pitch + self.columns();
        Region { memory: self.memory, offset: self.offset, bytes: span * self.dtype.size() }
    }

    /// The elements between neighbours along each axis.
    pub fn strides(&self) -> Vec<usize> {
        let rank = self.shape.len();
        let stride = |axis: usize| match axis + 1 == rank {
            true => 1,
            false => self.shape[axis + 1..rank - 1].iter().product::<usize>() * self.pitch,
        };
        (0..rank).map(stride).collect()
    }

    /// Whether every row starts at a multiple of `lanes` elements, or of 16 bytes if that is less.
    pub fn is_aligned(&self, lanes: usize) -> bool {
        let size = self.dtype.size();
        let bytes = (lanes * size).min(16);
        self.offset.is_multiple_of(bytes)
            && (self.rows() == 1 || (self.pitch * size).is_multiple_of(bytes))
    }

    /// The same rows as a matrix.
    pub fn matrix(&self) -> Self {
        Self { shape: vec![self.rows(), self.columns()], ..self.clone() }
    }

    /// The positions `start..start + length` of `axis`, which is the first or the last.
    pub fn part(&self, axis: usize, start: usize, length: usize) -> Self {
        let offset = self.offset + start * self.strides()[axis] * self.dtype.size();
        let mut part = Self { offset, ..self.clone() };
        part.shape[axis] = length;
        part
    }

    /// The kernels' name of its element type.
    pub fn element(&self) -> &'static str {
        element(self.dtype)
    }
}

/// The kernels' name of the type that `dtype` is stored as.
pub(crate) fn element(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::BF16 => "bf16",
        DType::F16 => "f16",
        DType::I32 => "i32",
        DType::U8 | DType::Bool => "u8",
    }
}

/// One argument of a kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Word {
    Integer(i64),
    Real(f64),
    Reads(Region),
    /// It may be read too.
    Writes(Region),
}

/// A C++ struct and the values of its fields, which are added in their order.
#[derive(Clone, Debug)]
#[must_use]
pub(crate) struct Instance {
    pub ty: String,
    pub words: Vec<Word>,
}

impl Instance {
    pub fn new(ty: impl Display) -> Self {
        Self { ty: ty.to_string(), words: Vec::new() }
    }

    pub fn word(mut self, word: Word) -> Self {
        self.words.push(word);
        self
    }

    pub fn integers(mut self, values: impl IntoIterator<Item = usize>) -> Self {
        self.words.extend(values.into_iter().map(|value| Word::Integer(value as i64)));
        self
    }

    /// A `Real`.
    pub fn real(self, value: impl Into<f64>) -> Self {
        self.word(Word::Real(value.into()))
    }

    /// A pointer to what is read.
    pub fn reads(self, tensor: &Tensor) -> Self {
        self.word(Word::Reads(tensor.region()))
    }

    /// A pointer to what is written.
    pub fn writes(self, tensor: &Tensor) -> Self {
        self.word(Word::Writes(tensor.region()))
    }

    /// A `Matrix` that is read.
    pub fn reads_rows(self, tensor: &Tensor) -> Self {
        self.reads(tensor).integers([tensor.pitch])
    }

    /// A `Matrix` that is written.
    pub fn writes_rows(self, tensor: &Tensor) -> Self {
        self.writes(tensor).integers([tensor.pitch])
    }

    /// The fields of `parts`, whose types the caller has named.
    pub fn holding<'a>(mut self, parts: impl IntoIterator<Item = &'a Self>) -> Self {
        self.words.extend(parts.into_iter().flat_map(|part| &part.words));
        self
    }

    /// The types of `parts`, as template arguments.
    pub fn types(parts: &[Self]) -> String {
        parts.iter().map(|part| &part.ty[..]).collect::<Vec<_>>().join(", ")
    }
}

/// One of the project's own kernels.
#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    /// The file in `kernels/` that defines it.
    pub header: &'static str,
    pub instance: Instance,
    pub grid: [usize; 3],
    /// The instance's `THREADS`.
    pub threads: usize,
    pub shared_bytes: usize,
}

/// `result = a · b + bias + addend`, for cuBLASLt. The sums are f32.
///
/// Each tensor is `[matrices, rows, columns]`, and `a` and `b` have one type. The bias and the
/// addend have the result's, and the addend may be the result itself.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub operands: [Tensor; 2],
    /// Whether each operand is stored as its transpose.
    pub transposed: [bool; 2],
    pub bias: Option<Tensor>,
    pub addend: Option<Tensor>,
    pub result: Tensor,
    pub workspace: Region,
}

/// One pass of a convolution, for cuDNN. The sums are f32.
///
/// The tensors are dense, aligned to 16 bytes and of one type. `x` and `y` are `[n, h, w, c]`, and
/// the filter is `[c of y, kernel h, kernel w, c of x / groups]`, from which cuDNN takes
/// the number of groups. The padding is the same on both sides.
#[derive(Clone, Debug)]
pub(crate) struct Convolution {
    pub pass: Pass,
    pub window: Window,
    pub x: Tensor,
    pub filter: Tensor,
    pub y: Tensor,
    pub workspace: Region,
}

impl Convolution {
    /// The two operands, and then the result.
    pub fn roles(&self) -> [&Tensor; 3] {
        match self.pass {
            Pass::Forward => [&self.x, &self.filter, &self.y],
            Pass::InputGradient { .. } => [&self.y, &self.filter, &self.x],
            Pass::WeightGradient => [&self.x, &self.y, &self.filter],
        }
    }
}

/// What workers do together.
#[derive(Clone, Debug)]
pub(crate) struct Collective {
    pub exchange: Exchange,
    /// Each is a multiple of 4 bytes, and not empty.
    pub regions: Vec<Region>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Exchange {
    /// Combines each region's f32 values over the ranks.
    Reduce(Op),
    /// The same as a sum, of values that are mostly zeros.
    SparseSum,
    /// Fills each equal part of the one region from its rank.
    Gather,
    /// Sends the first regions to these ranks, and fills the rest from those. Only the ranks that
    /// are named take part, and this one may be in both lists.
    Messages { to: Vec<usize>, from: Vec<usize> },
}

impl Collective {
    pub fn bytes(&self) -> usize {
        self.regions.iter().map(|region| region.bytes).sum()
    }
}

/// A product or a convolution writes only to the arena, so that it can be timed before the first run.
#[derive(Clone, Debug)]
pub(crate) enum Launch {
    Kernel(Kernel),
    Product(Box<Product>),
    Convolution(Box<Convolution>),
    Collective(Collective),
}

impl Launch {
    /// The library, or the kernel's template. A pass over rows goes by its head.
    pub fn name(&self) -> &str {
        match self {
            Self::Kernel(kernel) => {
                let mut names = kernel.instance.ty.split(['<', ',', ' ', '>']);
                names.find(|it| it.starts_with(char::is_uppercase) && *it != "Rows").unwrap_or("")
            }
            Self::Product(_) => "cuBLASLt",
            Self::Convolution(_) => "cuDNN",
            Self::Collective(_) => "collective",
        }
    }

    /// The memory that it touches, and whether it writes there.
    pub fn accesses(&self) -> Vec<(Region, bool)> {
        let call = |operands: Vec<&Tensor>, result: &Tensor, workspace: Region| {
            let reads = operands.into_iter().map(|operand| (operand.region(), false));
            reads.chain([(result.region(), true), (workspace, true)]).collect()
        };
        match self {
            Self::Kernel(kernel) => (kernel.instance.words.iter())
                .filter_map(|word| match *word {
                    Word::Reads(region) => Some((region, false)),
                    Word::Writes(region) => Some((region, true)),
                    Word::Integer(_) | Word::Real(_) => None,
                })
                .collect(),
            Self::Product(product) => {
                let Product { operands, bias, addend, result, workspace, .. } = &**product;
                call(operands.iter().chain(bias).chain(addend).collect(), result, *workspace)
            }
            Self::Convolution(convolution) => {
                let [first, second, result] = convolution.roles();
                call(vec![first, second], result, convolution.workspace)
            }
            Self::Collective(it) => it.regions.iter().map(|&region| (region, true)).collect(),
        }
    }
}

/// A region, once it has an address.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub address: u64,
    pub bytes: usize,
}

/// Where a schedule's memory lies.
#[derive(Clone)]
pub(crate) struct Addresses {
    arena: u64,
    states: Vec<u64>,
    constants: Vec<u64>,
    temporaries: Vec<u64>,
}

impl Addresses {
    pub fn new(schedule: &Schedule, arena: u64, states: Vec<u64>, constants: Vec<u64>) -> Self {
        let temporaries = schedule.temporaries.iter().map(|it| arena + it.offset as u64).collect();
        Self { arena, states, constants, temporaries }
    }

    pub fn of(&self, region: &Region) -> u64 {
        let start = match region.memory {
            Memory::Arena => self.arena,
            Memory::State(index) => self.states[index],
            Memory::Constant(index) => self.constants[index],
            Memory::Temporary(index) => self.temporaries[index],
        };
        start + region.offset as u64
    }

    pub fn spans(&self, collective: &Collective) -> Vec<Span> {
        let span = |region: &Region| Span { address: self.of(region), bytes: region.bytes };
        collective.regions.iter().map(span).collect()
    }

    /// The bits that a kernel is given.
    pub fn arguments(&self, kernel: &Kernel) -> Vec<u64> {
        let bits = |word: &Word| match word {
            Word::Integer(value) => *value as u64,
            Word::Real(value) => value.to_bits(),
            Word::Reads(region) | Word::Writes(region) => self.of(region),
        };
        kernel.instance.words.iter().map(bits).collect()
    }
}
