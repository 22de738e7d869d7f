//! Runs an epilogue's formula on one tile, by its [`Schedule`].

use std::mem::MaybeUninit;

use shardwise_graph::formula::Formula;

use super::operand::{Block, BlockRows};
use super::schedule::{Instruction, Place, Schedule};
use super::{Line, Operand, UNIT, View, functions};
use crate::Tensor;
use crate::epilogue::TILE_ROWS;
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Scratch, ThreadRegion};

/// The columns of the widest tile of any instruction set.
const WIDEST: usize = 4 * MAX_LANES;

/// An epilogue's formula with its tensors.
pub(crate) struct TileFormula {
    code: Schedule,
    /// A row of each constant, which stands for all rows.
    constants: Vec<[f32; WIDEST]>,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
    /// The memory for the slots, each of which is a dense tile. The caller fills the first.
    pub slots: ThreadRegion,
}

/// A tile's first element, and the distance between its rows.
type Tile = (*const f32, usize);

impl TileFormula {
    /// The tensors broadcast to `shape`.
    pub fn new(
        formula: &Formula,
        shape: &[usize],
        [inputs, outputs]: [&[Tensor]; 2],
        scratch: &mut Scratch,
    ) -> Self {
        assert!(inputs.len() <= Formula::MAX_TERMS);
        let code = Schedule::new(formula, inputs.len());
        let operand = |tensor| Operand::new(&View::broadcast(tensor, shape.len()), shape);
        Self {
            constants: code.constants.iter().map(|&bits| [f32::from_bits(bits); WIDEST]).collect(),
            inputs: inputs.iter().map(operand).collect(),
            outputs: outputs.iter().map(operand).collect(),
            slots: scratch.per_thread(code.slots * TILE_ROWS * WIDEST),
            code,
        }
    }

    /// Computes and stores `width` columns of `rows` from `column` on, and returns the slot of the next
    /// running value. A slot's rows are `VECTORS` vectors long.
    ///
    /// # Safety
    /// The tensors are alive, the tile lies in their shape and fits in a slot, and no other thread has any
    /// of it. `slots` is this thread's [`slots`](Self::slots).
    #[inline(always)]
    pub unsafe fn run<S: Simd, const VECTORS: usize>(
        &self,
        s: S,
        rows: &[usize],
        [column, width]: [usize; 2],
        slots: *mut f32,
    ) -> *const f32 {
        s.enable(
            #[inline(always)]
            move || {
                let pitch = VECTORS * S::LANES;
                let slot = |slot: usize| slots.wrapping_add(slot * TILE_ROWS * pitch);
                let is_whole = rows.len() == TILE_ROWS && width == pitch;
                let block =
                    || Block { rows: BlockRows::Listed(rows), columns: column..column + width, pitch };
                let mut inputs = [MaybeUninit::<Tile>::uninit(); Formula::MAX_TERMS];
                // SAFETY: a tensor is used where it lies only if it has the whole tile. Outputs may have the
                // memory of inputs, and are written after the last of those is read.
                unsafe {
                    for (index, input) in self.inputs.iter().enumerate() {
                        let (first, pitch) =
                            input.as_tile(rows, column).filter(|_| is_whole).unwrap_or_else(|| {
                                load(s, input, &block(), slot(1 + index));
                                (slot(1 + index), pitch)
                            });
                        inputs[index].write((first, pitch));
                    }
                    self.compute::<S, VECTORS>(s, &inputs, slots);
                    for (output, &result) in self.outputs.iter().zip(&self.code.results) {
                        let Some((to, step)) = output.as_tile(rows, column).filter(|_| is_whole) else {
                            store(s, output, &block(), slot(result));
                            continue;
                        };
                        unroll!(r < TILE_ROWS => unroll!(j < VECTORS => {
                            let value = s.load(slot(result).add(r * pitch + j * S::LANES), S::LANES);
                            s.store(to.add(r * step + j * S::LANES), value, S::LANES);
                        }));
                    }
                }
                slot(self.code.next).cast_const()
            },
        )
    }

    /// # Safety
    /// Each of the formula's `inputs` is a whole tile, and `slots` has room for the schedule's.
    #[inline(always)]
    unsafe fn compute<S: Simd, const VECTORS: usize>(
        &self,
        s: S,
        inputs: &[MaybeUninit<Tile>],
        slots: *mut f32,
    ) {
        let (pitch, zero, one) = (VECTORS * S::LANES, s.zero(), s.splat(1.0));
        let slot = |slot: usize| slots.wrapping_add(slot * TILE_ROWS * pitch);
        let tile = |place: Place| match place {
            Place::Slot(index) => (slot(index).cast_const(), pitch),
            // SAFETY: the schedule names only the formula's inputs.
            Place::Input(index) => unsafe { inputs[index].assume_init() },
            Place::Constant(index) => (self.constants[index].as_ptr(), 0),
        };
        let mut accumulator = [[zero; VECTORS]; TILE_ROWS];
        /// Sets each vector `$a` of the accumulator, from those of the places.
        macro_rules! set {
            ($a:pat_param $(, $x:ident = $place:expr)* => $value:expr) => {{
                $(let $x = tile($place);)*
                unroll!(r < TILE_ROWS => unroll!(j < VECTORS => {
                    let $a = accumulator[r][j];
                    $(let $x = s.load($x.0.add(r * $x.1 + j * S::LANES), S::LANES);)*
                    accumulator[r][j] = $value;
                }))
            }};
        }
        for instruction in &self.code.instructions {
            // SAFETY: every place is a whole tile, and a call's result has a slot to itself.
            unsafe {
                match *instruction {
                    Instruction::Load(place) => set!(_, x = place => x),
                    Instruction::Save(to) => unroll!(r < TILE_ROWS => unroll!(j < VECTORS => {
                        s.store(slot(to).add(r * pitch + j * S::LANES), accumulator[r][j], S::LANES);
                    })),
                    Instruction::Add(place) => set!(a, x = place => s.add(a, x)),
                    Instruction::Sub(place) => set!(a, x = place => s.sub(a, x)),
                    Instruction::SubFrom(place) => set!(a, x = place => s.sub(x, a)),
                    Instruction::Mul(place) => set!(a, x = place => s.mul(a, x)),
                    Instruction::Div(place) => set!(a, x = place => s.div(a, x)),
                    Instruction::Greater(place) => {
                        set!(a, x = place => s.select(s.greater(a, x), one, zero))
                    }
                    Instruction::Less(place) => {
                        set!(a, x = place => s.select(s.greater(x, a), one, zero))
                    }
                    Instruction::Gate(place) => {
                        set!(a, x = place => s.select(s.greater(x, zero), a, zero))
                    }
                    Instruction::Select(yes, no) => {
                        set!(a, x = yes, y = no => s.select(s.greater(a, zero), x, y))
                    }
                    Instruction::Relu => set!(a => s.relu(a)),
                    Instruction::Call { function, on_integers, ref operands, slot: to } => {
                        let line = |index: usize| match tile(operands[index]) {
                            (first, 0) => Line::uniform(first),
                            (first, _) => Line::dense(first),
                        };
                        let (lines, units) =
                            ([line(0), line(1), line(2)], TILE_ROWS * pitch / UNIT);
                        functions::apply(s, function, on_integers, &lines, slot(to), units);
                        set!(_, x = Place::Slot(to) => x);
                    }
                }
            }
        }
    }
}

/// [`Operand::load`], compiled once for all tiles.
unsafe fn load<S: Simd>(s: S, input: &Operand, block: &Block, slot: *mut f32) {
    s.enable(
        #[inline(always)]
        // SAFETY: the conditions are the same.
        || unsafe { input.load(s, block, slot) },
    );
}

/// [`Operand::store`], compiled once for all tiles.
unsafe fn store<S: Simd>(s: S, output: &Operand, block: &Block, slot: *const f32) {
    s.enable(
        #[inline(always)]
        // SAFETY: the conditions are the same.
        || unsafe { output.store(s, block, slot) },
    );
}
