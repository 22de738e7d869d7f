//! Elementwise formulas over operands with any strides. Copies, permutations, slices and concats
//! are the formula of one operand.
//!
//! The terms are interpreted a chunk at a time, so each is a tight loop over the first-level cache.

use shardwise_graph::fused::{Fused, Term};
use shardwise_graph::ops::{Binary, Op, Unary};

use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::vector_math::{gelu, gelu_slope};
use crate::work::{Context, Scratch, Split, ThreadRegion, Work, task_count};
use crate::{Tensor, math};

const CHUNK: usize = 256;

/// A tensor, and its stride along each axis of the formula.
#[derive(Clone)]
struct Operand {
    matrix: Matrix,
    strides: Vec<usize>,
}

impl Operand {
    fn of(tensor: &Tensor) -> Self {
        Self { matrix: tensor.matrix(), strides: tensor.strides() }
    }

    /// The part from `position` of `axis` on.
    fn from(mut self, axis: usize, position: usize) -> Self {
        self.matrix = self.matrix.from(0, position * self.strides[axis]);
        self
    }
}

struct Formula {
    terms: Vec<Term>,
    /// The inputs, and last the output.
    operands: Vec<Operand>,
    shape: Vec<usize>,
    elements: Split,
}

struct Formulas<S> {
    s: S,
    formulas: Vec<Formula>,
    lines: ThreadRegion,
    scratch: Scratch,
}

pub(crate) fn evaluate<S: Simd>(
    s: S,
    terms: &[Term],
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let stretched = |tensor: &Tensor| {
        let own = tensor.strides().into_iter().zip(&tensor.ty.shape);
        let mut strides = vec![0; work.shape.len() - tensor.ty.shape.len()];
        strides.extend(own.map(|(stride, &size)| if size == 1 { 0 } else { stride }));
        Operand { matrix: tensor.matrix(), strides }
    };
    let operands = work.inputs.iter().chain(&work.outputs).map(stretched).collect();
    boxed(s, vec![Formula::new(terms, operands, &work.shape, threads)])
}

pub(crate) fn rearrange<S: Simd>(
    s: S,
    op: &Op,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let copy = |from: Operand, to: Operand, shape: &[usize]| {
        Formula::new(&[Term::Input(0)], vec![from, to], shape, threads)
    };
    let (input, output) = (&work.inputs[0], &work.outputs[0]);
    let (from, to) = (Operand::of(input), Operand::of(output));
    let copies = match op {
        Op::Permute(order) => {
            let strides = order.0.iter().map(|&axis| from.strides[axis]).collect();
            vec![copy(Operand { strides, ..from }, to, &work.shape)]
        }
        Op::Slice(slice) => vec![copy(from.from(slice.axis, slice.range.start), to, &work.shape)],
        Op::Concat(concat) => {
            let mut position = 0;
            let part = |part: &Tensor| {
                let place = to.clone().from(concat.axis, position);
                position += part.ty.shape[concat.axis];
                // A part may have been computed in its place.
                (place.matrix.data != part.data)
                    .then(|| copy(Operand::of(part), place, &part.ty.shape))
            };
            work.inputs.iter().filter_map(part).collect()
        }
        // A reshape's result is dense, so it can be written in the shape of its operand.
        _ => {
            let mut dense = Tensor { pitch: input.ty.columns(), ..output.clone() };
            dense.ty.shape.clone_from(&input.ty.shape);
            vec![copy(from, Operand::of(&dense), &input.ty.shape)]
        }
    };
    boxed(s, copies)
}

fn boxed<S: Simd>(s: S, formulas: Vec<Formula>) -> Box<dyn Work> {
    let mut scratch = Scratch::default();
    let lines = scratch.per_thread(Term::MAX * CHUNK);
    Box::new(Formulas { s, formulas, lines, scratch })
}

impl Formula {
    fn new(terms: &[Term], mut operands: Vec<Operand>, sizes: &[usize], threads: usize) -> Self {
        assert!(terms.len() <= Term::MAX);
        // Axes merge wherever every operand runs on from one into the next.
        let mut shape: Vec<usize> = Vec::new();
        let mut kept: Vec<usize> = Vec::new();
        for (axis, &size) in sizes.iter().enumerate().filter(|&(_, &size)| size > 1) {
            let runs_on = |outer: &usize| {
                operands.iter().all(|it| it.strides[*outer] == it.strides[axis] * size)
            };
            let outer = kept.pop_if(|outer| runs_on(outer)).and_then(|_| shape.pop());
            shape.push(outer.unwrap_or(1) * size);
            kept.push(axis);
        }
        for operand in &mut operands {
            operand.strides = kept.iter().map(|&axis| operand.strides[axis]).collect();
            operand.strides.resize(kept.len().max(1), 1);
        }
        shape.resize(kept.len().max(1), 1);
        let count: usize = shape.iter().product();
        let elements = Split::new(count, CHUNK, task_count(count * (4 + terms.len()) / 4, threads));
        Self { terms: terms.into(), operands, shape, elements }
    }

    #[inline(always)]
    unsafe fn run_part<S: Simd>(&self, s: S, part: usize, lines: &mut [[f32; CHUNK]]) {
        let (inner, part) = (self.shape.len() - 1, self.elements.part(part));
        let mut position = [0; 8];
        let mut rest = part.start;
        for axis in (0..=inner).rev() {
            (position[axis], rest) = (rest % self.shape[axis], rest / self.shape[axis]);
        }
        let mut left = part.len();
        while left > 0 {
            let length = left.min(CHUNK).min(self.shape[inner] - position[inner]);
            let start = |operand: &Operand| {
                operand.strides.iter().zip(position).map(|(stride, i)| stride * i).sum()
            };
            for (index, &term) in self.terms.iter().enumerate() {
                let (earlier, later) = lines.split_at_mut(index);
                let line = &mut later[0][..length];
                match term {
                    Term::Input(input) => {
                        let input = &self.operands[input];
                        // SAFETY: the position is inside the shape that the strides belong to.
                        unsafe { input.matrix.read(start(input), input.strides[inner], line) }
                    }
                    Term::Constant(value) => line.fill(value),
                    Term::Unary(function, a) => unary(s, function, &earlier[a], line),
                    Term::Binary(function, a, b) => {
                        binary(s, function, &earlier[a], &earlier[b], line)
                    }
                }
            }
            let (output, result) =
                (&self.operands[self.operands.len() - 1], &lines[self.terms.len() - 1]);
            // SAFETY: as for the inputs.
            unsafe { output.matrix.write(start(output), output.strides[inner], &result[..length]) };
            left -= length;
            position[inner] += length;
            for axis in (1..=inner).rev() {
                if position[axis] == self.shape[axis] {
                    (position[axis], position[axis - 1]) = (0, position[axis - 1] + 1);
                }
            }
        }
    }
}

impl<S: Simd> Work for Formulas<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        for formula in &self.formulas {
            context.parallel(formula.elements.parts, |task| {
                // SAFETY: the region has this size, and belongs to this thread.
                let lines = unsafe {
                    std::slice::from_raw_parts_mut(task.own(self.lines).cast(), Term::MAX)
                };
                self.s.enable(
                    #[inline(always)]
                    // SAFETY: the caller's promise, and the parts are disjoint.
                    || unsafe { formula.run_part(self.s, task.index, lines) },
                );
            });
        }
    }
}

#[inline(always)]
fn by_vectors<S: Simd>(
    s: S,
    a: &[f32],
    out: &mut [f32],
    function: impl Fn(S::Vector) -> S::Vector,
) {
    for (a, out) in a[..out.len()].chunks(S::LANES).zip(out.chunks_mut(S::LANES)) {
        // SAFETY: both parts have this length.
        unsafe { s.store(out.as_mut_ptr(), function(s.load(a.as_ptr(), a.len())), a.len()) };
    }
}

#[inline(always)]
fn unary<S: Simd>(s: S, function: Unary, a: &[f32], out: &mut [f32]) {
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            for (out, &$x) in out.iter_mut().zip(a) {
                *out = $value;
            }
        };
    }
    match function {
        Unary::Detach => each!(|x| x),
        Unary::Neg => each!(|x| -x),
        Unary::Abs => each!(|x| x.abs()),
        Unary::Exp => each!(|x| math::exp(x)),
        Unary::Log => each!(|x| x.ln()),
        Unary::Sqrt => each!(|x| x.sqrt()),
        Unary::Rsqrt => each!(|x| 1.0 / x.sqrt()),
        Unary::Tanh => each!(|x| math::tanh(x)),
        Unary::Sigmoid => each!(|x| 1.0 / (1.0 + math::exp(-x))),
        Unary::Gelu => by_vectors(
            s,
            a,
            out,
            #[inline(always)]
            |x| gelu(s, x),
        ),
        Unary::Relu => each!(|x| if x < 0.0 { 0.0 } else { x }),
    }
}

#[inline(always)]
fn binary<S: Simd>(s: S, function: Binary, a: &[f32], b: &[f32], out: &mut [f32]) {
    macro_rules! each {
        (|$x:ident, $y:ident| $value:expr) => {
            for ((out, &$x), &$y) in out.iter_mut().zip(a).zip(b) {
                *out = $value;
            }
        };
    }
    match function {
        Binary::Add => each!(|x, y| x + y),
        Binary::Sub => each!(|x, y| x - y),
        Binary::Mul => each!(|x, y| x * y),
        Binary::Div => each!(|x, y| x / y),
        Binary::Max => each!(|x, y| math::max(x, y)),
        Binary::Equal => each!(|x, y| if x == y { 1.0 } else { 0.0 }),
        Binary::Greater => each!(|x, y| if x > y { 1.0 } else { 0.0 }),
        Binary::GeluGradient => {
            by_vectors(
                s,
                b,
                out,
                #[inline(always)]
                |x| gelu_slope(s, x),
            );
            out.iter_mut().zip(a).for_each(|(slope, x)| *slope *= x);
        }
        Binary::Gate => each!(|x, y| if y > 0.0 { x } else { 0.0 }),
    }
}
