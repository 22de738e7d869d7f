//! Convolutions and matrix products, as loops around one micro-kernel.
//!
//! A matrix product is a convolution with a window of one, so two loop nests serve all six cases:
//! [`gemm`] sums over channels, and [`weight_gradient`] over pixels. A product of only a few rows is a
//! [`gemv`], which needs no tile, and [`batched`] small products need no blocking. [`amx`] has the two nests for
//! matrix registers, [`winograd`] has them with fewer products, and [`depthwise`] is the convolution that has no
//! matrix product in it.
//!
//! The nests pack panels for a register tile, as in Goto and van de Geijn, "Anatomy of High-Performance
//! Matrix Multiplication" (2008), and Van Zee and van de Geijn, "BLIS: A Framework for Rapidly Instantiating
//! BLAS Functionality" (2015). In BLIS's terms the tile is `mr × nr`, a slab is `kc` deep, a task's columns
//! are `nc` and its lines `mc`. Here it is the weights that stay in the second-level cache, while the
//! pixels pass by.

mod amx;
mod attention;
mod band;
mod batched;
mod blocks;
mod channel_sum;
mod depthwise;
mod gemm;
mod gemv;
mod lookahead;
mod panels;
mod peak;
mod pixel_sum;
mod plain;
mod row_tiles;
mod slab;
mod tile;
mod weight_gradient;
mod weights;
mod winograd;

use shardwise_graph::fused::{Fused, Stage, Support};
use shardwise_graph::ops::{Conv, MatMul, Pass, Window};
use shardwise_graph::{Precision, TensorType};

use self::band::{Images, Slide};
use self::channel_sum::Gemm;
pub(crate) use self::peak::measure_peak_gflops;
use self::pixel_sum::WeightGradient;
use self::weights::Weights;
use self::winograd::Tiles;
use crate::kernels::{HasKernel, Target};
use crate::simd::{MatrixUnit, SIDE, Simd};
use crate::tensor::Normalizer;
use crate::work::Work;
use crate::{Isa, Tensor};

/// What multiplies in a plan.
#[derive(Clone, Copy)]
pub(crate) enum Multiplier {
    /// Without instructions for pairs, bf16 is only a way to store images. So f16 always is.
    Floats,
    Pairs,
    Matrices(MatrixUnit),
}

impl Multiplier {
    pub fn choose<S: Simd>(_: S, isa: Isa, precision: Precision) -> Self {
        match S::HAS_PAIRS && precision == Precision::Bf16 {
            true => isa.matrix_unit().map_or(Self::Pairs, Self::Matrices),
            false => Self::Floats,
        }
    }

    pub fn takes_pairs(self) -> bool {
        !matches!(self, Self::Floats)
    }

    /// Winograd's tiles, if they are faster. Their transforms cost more than matrix registers save.
    fn winograd_tiles<S: Simd>(
        self,
        images: Images,
        [down, across]: [Slide; 2],
        columns: usize,
    ) -> Option<Tiles> {
        match self {
            Self::Matrices(_) => None,
            _ => Tiles::if_faster::<S>(images, down, across, columns, self.takes_pairs()),
        }
    }

    fn gemm<S: Simd>(
        self,
        s: S,
        gemms: &[Gemm],
        columns: usize,
        stages: &[Stage<Tensor>],
        threads: usize,
    ) -> Box<dyn Work> {
        let (siblings, gemms) = (gemms.len(), gemms.iter().copied());
        match self {
            Self::Matrices(unit) if const { S::HAS_PAIRS && S::LANES == SIDE } => {
                let block = |it| amx::gemm::Blocked::new(it, columns, unit, threads, siblings);
                channel_sum::prepare(s, gemms.map(block), columns, stages)
            }
            _ => {
                let pairs = self.takes_pairs();
                let block = |it| gemm::Blocked::new::<S>(it, columns, pairs, threads, siblings);
                channel_sum::prepare(s, gemms.map(block), columns, stages)
            }
        }
    }

    fn weight_gradient<S: Simd>(
        self,
        s: S,
        problem: WeightGradient,
        stages: &[Stage<Tensor>],
        threads: usize,
    ) -> Box<dyn Work> {
        match self {
            Self::Matrices(unit) if const { S::HAS_PAIRS && S::LANES == SIDE } => {
                amx::weight_gradient::prepare(s, unit, problem, stages, threads)
            }
            _ => weight_gradient::prepare(s, problem, stages, self.takes_pairs(), threads),
        }
    }
}

impl HasKernel for Conv {
    /// Other groups are decomposed into dense convolutions of views.
    fn support(&self, inputs: &[&TensorType]) -> Option<Support> {
        (self.groups == 1 || self.is_depthwise(&inputs[0].shape, &inputs[1].shape)).then_some(
            Support {
                epilogue: true,
                activation: !matches!(self.pass, Pass::InputGradient { .. }),
            },
        )
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        match self.groups {
            1 => conv(target.s, self, work, target.multiplier, target.threads),
            _ => depthwise::prepare(target.s, self, work, target.threads),
        }
    }
}

fn conv<S: Simd>(
    s: S,
    conv: &Conv,
    work: &Fused<Tensor>,
    multiplier: Multiplier,
    threads: usize,
) -> Box<dyn Work> {
    let (first, second, Window { kernel, stride, dilation, padding: [padding, _] }) =
        (&work.inputs[0], &work.inputs[1], conv.window);
    let [count, height, width, channels] = first.image_axes();
    let activation = work.activation.as_ref().map(Normalizer::new);
    let images = Images { matrix: first.matrix(), count, channels, activation };
    let slides = |outputs: &[usize]| {
        [0, 1].map(|axis| Slide {
            size: [height, width][axis],
            kernel: kernel[axis],
            // A single window has no use for its stride, which would only enlarge the band.
            stride: if outputs[1 + axis] == 1 { 1 } else { stride[axis] },
            dilation: if kernel[axis] == 1 { 1 } else { dilation[axis] },
            origin: -(padding[axis] as isize),
            outputs: outputs[1 + axis],
        })
    };
    let columns = work.shape[3];
    let gemms = match conv.pass {
        Pass::Forward => {
            let [down, across] = slides(&work.shape);
            let row_steps = [kernel[1] * channels, channels].map(|rows| rows as isize);
            let weights =
                Weights { matrix: second.matrix(), transposed: false, row_steps, first_row: 0 };
            let row_steps = [down.outputs * across.outputs, across.outputs, 1];
            vec![Gemm { images, down, across, weights, row_steps, first_row: 0 }]
        }
        Pass::InputGradient { size } => {
            input_gradient(images, [height, width], second, conv.window, size)
        }
        Pass::WeightGradient => {
            let [down, across] = slides(&second.ty.shape);
            if let Some(tiles) = multiplier.winograd_tiles::<S>(images, [down, across], columns) {
                return winograd::weight_gradient::prepare(
                    s,
                    tiles,
                    second.matrix(),
                    columns,
                    &work.stages,
                    threads,
                );
            }
            let problem = WeightGradient {
                images,
                down,
                across,
                gradient: second.matrix(),
                columns,
                batches: 1,
            };
            return multiplier.weight_gradient(s, problem, &work.stages, threads);
        }
    };
    if let ([1, 1], [Gemm { images, down, across, weights, .. }]) = (stride, &gemms[..])
        && let Some(tiles) = multiplier.winograd_tiles::<S>(*images, [*down, *across], columns)
    {
        return winograd::gemm::prepare(s, tiles, *weights, columns, &work.stages, threads);
    }
    multiplier.gemm(s, &gemms, columns, &work.stages, threads)
}

/// The pixels of `dx` that share a position modulo the stride are reached by the same taps of the
/// kernel. Each such phase is a convolution of `dy` at stride 1 with those taps reversed, so no
/// product with a zero is ever formed.
fn input_gradient(
    dy: Images,
    dy_size: [usize; 2],
    weight: &Tensor,
    window: Window,
    size: [usize; 2],
) -> Vec<Gemm> {
    let Window { kernel, stride, dilation, padding: [padding, _] } = window;
    // The distance in the kernel between the taps of one phase.
    let tap_steps =
        [0, 1].map(|axis| stride[axis] / greatest_common_divisor(stride[axis], dilation[axis]));
    // For each phase of an axis: its number, how its windows slide over `dy`, and its last tap.
    let phases = |axis: usize| {
        let (stride, dilation, tap_step) = (stride[axis], dilation[axis], tap_steps[axis]);
        (0..stride.min(size[axis])).map(move |phase| {
            // How far into the padded image the window starts that has this tap on the phase's first pixel.
            let start = |tap: usize| (phase + padding[axis]) as isize - (tap * dilation) as isize;
            let last_tap = (0..kernel[axis]).rfind(|&tap| start(tap) % stride as isize == 0);
            let taps = last_tap.map_or(0, |last| last / tap_step + 1);
            let slide = Slide {
                size: dy_size[axis],
                kernel: taps,
                stride: 1,
                dilation: if taps > 1 { tap_step * dilation / stride } else { 1 },
                origin: last_tap.map_or(0, |last| start(last) / stride as isize),
                outputs: (size[axis] - phase).div_ceil(stride),
            };
            (phase, slide, last_tap.unwrap_or(0))
        })
    };
    let tap_rows = weight.ty.shape[2];
    let gemm = |(y, down, i): (usize, Slide, usize), (x, across, j): (usize, Slide, usize)| Gemm {
        images: dy,
        down,
        across,
        weights: Weights {
            matrix: weight.matrix(),
            transposed: true,
            row_steps: [tap_steps[0] * kernel[1], tap_steps[1]]
                .map(|taps| -((taps * tap_rows) as isize)),
            first_row: (i * kernel[1] + j) * tap_rows,
        },
        row_steps: [size[0] * size[1], stride[0] * size[1], stride[1]],
        first_row: y * size[1] + x,
    };
    phases(0).flat_map(|down| phases(1).map(move |across| gemm(down, across))).collect()
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

pub(crate) fn matmul<S: Simd>(
    s: S,
    form: MatMul,
    work: &Fused<Tensor>,
    multiplier: Multiplier,
    threads: usize,
) -> Box<dyn Work> {
    let (a, b) = (&work.inputs[0], &work.inputs[1]);
    let batches: usize = b.ty.shape.iter().rev().skip(2).product();
    if let Some(small) = batched::prepare(s, form, work, batches, threads) {
        return small;
    }
    let (rows, columns) = (a.ty.rows() / batches, work.shape[work.shape.len() - 1]);
    let images =
        Images { matrix: a.matrix(), count: 1, channels: a.ty.columns(), activation: None };
    let (down, across) = (Slide::pointwise(rows), Slide::pointwise(1));
    if form == MatMul::LeftTransposed {
        let problem =
            WeightGradient { images, down, across, gradient: b.matrix(), columns, batches };
        return multiplier.weight_gradient(s, problem, &work.stages, threads);
    }
    if rows <= gemv::MOST_ROWS && batches == 1 {
        return gemv::prepare(s, form == MatMul::RightTransposed, work, threads);
    }
    let gemm = |batch: usize| Gemm {
        images: Images { matrix: images.matrix.from(batch * rows, 0), ..images },
        down,
        across,
        weights: Weights {
            matrix: b.matrix(),
            transposed: form == MatMul::RightTransposed,
            row_steps: [0; 2],
            first_row: batch * (b.ty.rows() / batches),
        },
        row_steps: [rows, 1, 1],
        first_row: batch * rows,
    };
    multiplier.gemm(s, &(0..batches).map(gemm).collect::<Vec<_>>(), columns, &work.stages, threads)
}
