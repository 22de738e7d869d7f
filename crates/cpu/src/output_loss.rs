//! An output layer with its cross-entropy, for a block of rows at a time.
//!
//! A block's logits lie in scratch memory as `[class][row]`. The softmax then needs no sum across
//! lanes, and the long sum over classes falls to the loop nest that streams both of its operands.

use std::ops::Range;
use std::slice::from_raw_parts_mut;
use std::sync::{Mutex, PoisonError};

use shardwise_graph::fused::{Fused, Head, Stage, Support};
use shardwise_graph::ops::{MatMul, OutputLoss};
use shardwise_graph::{DType, TensorType};

use crate::contract::Multiplier;
use crate::kernels::{HasKernel, Target};
use crate::simd::{Bf16, Element, MAX_LANES, Simd};
use crate::vector_math::{RunningSoftmax, exp};
use crate::work::{Context, Scratch, SharedRegion, Split, Task, Work, chunks, task_count};
use crate::{Address, Tensor, contract};

/// Each block reads the whole weight again, which this many rows outweigh.
const MOST_ROWS: usize = 512;
const MOST_LOGITS: usize = 1 << 25;
/// The classes whose logits are searched for a maximum before their exponentials are summed.
const CLASSES_AT_ONCE: usize = 8;

/// How the matrix products of any block are made.
struct Layer<S> {
    s: S,
    work: Fused<Tensor>,
    multiplier: Multiplier,
    threads: usize,
    /// Words from one class's logits to the next's.
    pitch: usize,
}

/// The products of each block. They hold the logits' address, so they are made again if it moves.
#[derive(Default)]
struct Products {
    logits: Address,
    blocks: Vec<Vec<Box<dyn Work>>>,
}

struct Loss<S> {
    layer: Layer<S>,
    rows: Split,
    classes: Split,
    products: Mutex<Products>,
    logits: SharedRegion,
    /// For each part of the classes, a line of maxima and a line of sums.
    parts: SharedRegion,
    scratch: Scratch,
}

impl HasKernel for OutputLoss {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        prepare(target.s, work, target.multiplier, target.threads)
    }
}

fn prepare<S: Simd>(
    s: S,
    work: &Fused<Tensor>,
    multiplier: Multiplier,
    threads: usize,
) -> Box<dyn Work> {
    let classes = work.inputs[1].ty.rows();
    let most_rows = (MOST_LOGITS / classes).clamp(64, MOST_ROWS);
    let rows = Split::at_most(work.inputs[0].ty.rows(), 64, most_rows);
    // An odd number of cache lines between classes uses every set.
    let pitch = (rows.longest().div_ceil(MAX_LANES) | 1) * MAX_LANES;
    let layer = Layer { s, work: work.clone(), multiplier, threads, pitch };
    let mut kinds: Vec<_> = rows.iter().collect();
    kinds.sort_by_key(|block| (block.len(), block.start > 0));
    kinds.dedup_by_key(|block| (block.len(), block.start > 0));
    let products = kinds.into_iter().flat_map(|block| layer.products(block, Address::default()));
    let mut scratch = products.fold(Scratch::default(), |most, it| most.max(it.scratch()));
    let classes = Split::new(classes, CLASSES_AT_ONCE, task_count(classes * pitch, threads));
    let (logits, parts) =
        (scratch.shared(classes.total * pitch), scratch.shared(classes.parts * 2 * pitch));
    Box::new(Loss { layer, rows, classes, products: Mutex::default(), logits, parts, scratch })
}

impl<S: Simd> Layer<S> {
    /// The logits' gradient overwrites them, in the type that the products multiply.
    fn gradient_of(&self, logits: Tensor) -> Tensor {
        let dtype = if self.multiplier.takes_pairs() { DType::BF16 } else { DType::F32 };
        let pitch = self.pitch * size_of::<f32>() / dtype.size();
        Tensor { ty: TensorType { dtype, ..logits.ty }, data: logits.data, pitch }
    }

    fn logits(&self, rows: usize, data: Address) -> Tensor {
        Tensor {
            ty: TensorType::f32([self.work.inputs[1].ty.rows(), rows]),
            data,
            pitch: self.pitch,
        }
    }

    /// The product that makes a block's logits, and then those for any gradients.
    fn products(&self, rows: Range<usize>, logits: Address) -> Vec<Box<dyn Work>> {
        let block = |tensor: &Tensor| Tensor {
            ty: TensorType { shape: vec![rows.len(), tensor.ty.columns()], ..tensor.ty },
            data: tensor.matrix().from(rows.start, 0).data,
            pitch: tensor.pitch,
        };
        let product = |form: MatMul, a: &Tensor, b: &Tensor, result: &Tensor, adds: bool| {
            let earlier = adds.then(|| Stage::Add(result.clone(), None));
            let work = Fused {
                head: Head::Op(form.into()),
                inputs: vec![a.clone(), b.clone()],
                activation: None,
                outputs: Vec::new(),
                shape: result.ty.shape.clone(),
                stages: earlier.into_iter().chain([Stage::Store(result.clone())]).collect(),
            };
            contract::matmul(self.s, form, &work, self.multiplier, self.threads)
        };
        let (x, weight) = (block(&self.work.inputs[0]), &self.work.inputs[1]);
        let logits = self.logits(rows.len(), logits);
        let mut products = vec![product(MatMul::RightTransposed, weight, &x, &logits, false)];
        if let [_, dx, dweight] = &self.work.outputs[..] {
            let dlogits = self.gradient_of(logits);
            products.push(product(MatMul::LeftTransposed, &dlogits, weight, &block(dx), false));
            products.push(product(MatMul::Plain, &dlogits, &x, dweight, rows.start > 0));
        }
        products
    }
}

impl<S: Simd> Loss<S> {
    /// Finds each of `rows` rows' maximum and sum of exponentials over the task's classes.
    #[inline(always)]
    unsafe fn gather(&self, task: &Task<'_>, rows: usize) {
        let Layer { s, pitch, .. } = self.layer;
        // SAFETY: the caller's promise, and every line has room for whole vectors.
        unsafe {
            let maxima = task.shared(self.parts).add(task.index * 2 * pitch);
            let sums = maxima.add(pitch);
            from_raw_parts_mut(maxima, pitch).fill(RunningSoftmax::<S>::NONE);
            from_raw_parts_mut(sums, pitch).fill(0.0);
            for classes in chunks(self.classes.part(task.index), CLASSES_AT_ONCE) {
                let logits = task.shared(self.logits).add(classes.start * pitch);
                for row in (0..rows).step_by(S::LANES) {
                    let (largest, sum) =
                        (s.load(maxima.add(row), S::LANES), s.load(sums.add(row), S::LANES));
                    let mut softmax = RunningSoftmax { largest, sum };
                    softmax.absorb::<false>(
                        s,
                        logits.add(row),
                        [classes.len(), pitch],
                        s.splat(1.0),
                    );
                    s.store(maxima.add(row), softmax.largest, S::LANES);
                    s.store(sums.add(row), softmax.sum, S::LANES);
                }
            }
        }
    }

    /// A row's largest logit, and its sum of exponentials below that, from all parts.
    unsafe fn combine(&self, context: &Context<'_>, row: usize) -> (f32, f64) {
        let (first, pitch) = (context.shared(self.parts), self.layer.pitch);
        // SAFETY: the caller's promise, and every part has been gathered.
        let parts = (0..self.classes.parts).map(|part| unsafe {
            (*first.add(2 * part * pitch + row), *first.add((2 * part + 1) * pitch + row))
        });
        let largest = parts.clone().fold(f32::MIN, |largest, part| largest.max(part.0));
        (largest, parts.map(|(own, sum)| f64::from(sum * (own - largest).exp())).sum())
    }

    /// Turns the task's logits into probabilities, stored as `E`.
    #[inline(always)]
    unsafe fn normalize<E: Element>(&self, task: &Task<'_>, maxima: &[f32], scales: &[f32]) {
        let Layer { s, pitch, .. } = self.layer;
        for class in self.classes.part(task.index) {
            // SAFETY: the caller's promise. A narrow result overwrites only what has been read.
            unsafe {
                let logits = task.shared(self.logits).add(class * pitch);
                for rows in chunks(0..maxima.len(), S::LANES) {
                    let (row, lanes) = (rows.start, rows.len());
                    let logit = s.load(logits.add(row), lanes);
                    let weight = exp(s, s.sub(logit, s.load(maxima.as_ptr().add(row), lanes)));
                    let probability = s.mul(weight, s.load(scales.as_ptr().add(row), lanes));
                    E::store(s, logits.cast::<E>().add(row), probability, lanes);
                }
            }
        }
    }

    /// The summed loss of the rows that have these `labels`.
    unsafe fn block(
        &self,
        context: &mut Context<'_>,
        products: &[Box<dyn Work>],
        labels: &[i32],
    ) -> f64 {
        let (&Layer { s, pitch, .. }, rows) = (&self.layer, labels.len());
        let ([mut maxima, mut scales, mut at_labels], mut loss) = ([[0.0; MOST_ROWS]; 3], 0.0);
        let logits = context.shared(self.logits);
        // SAFETY: the caller's promise, and the engine has checked each label.
        unsafe {
            products[0].run(context);
            context.parallel(self.classes.parts, |task| {
                s.enable(
                    #[inline(always)]
                    || self.gather(task, rows),
                )
            });
            for (row, &label) in labels.iter().enumerate() {
                let (largest, sum) = self.combine(context, row);
                let surprise = sum.ln() + f64::from(largest)
                    - f64::from(*logits.add(label as usize * pitch + row));
                (maxima[row], scales[row]) = (largest, sum.recip() as f32);
                at_labels[row] = (-surprise).exp_m1() as f32;
                loss += surprise;
            }
            if products.len() > 1 {
                let (maxima, scales) = (&maxima[..rows], &scales[..rows]);
                match self.layer.multiplier.takes_pairs() {
                    true => {
                        self.differentiate::<Bf16>(context, [maxima, scales, &at_labels], labels)
                    }
                    false => {
                        self.differentiate::<f32>(context, [maxima, scales, &at_labels], labels)
                    }
                }
                products[1..].iter().for_each(|product| product.run(context));
            }
        }
        loss
    }

    /// Replaces the logits by their gradient.
    unsafe fn differentiate<E: Element>(
        &self,
        context: &mut Context<'_>,
        [maxima, scales, at_labels]: [&[f32]; 3],
        labels: &[i32],
    ) {
        // SAFETY: the caller's promise, and the tasks have different classes.
        unsafe {
            context.parallel(self.classes.parts, |task| {
                self.layer.s.enable(
                    #[inline(always)]
                    || self.normalize::<E>(task, maxima, scales),
                );
            });
            for (row, &label) in labels.iter().enumerate() {
                let class = context.shared(self.logits).add(label as usize * self.layer.pitch);
                *class.cast::<E>().add(row) = E::narrow(at_labels[row]);
            }
        }
    }
}

impl<S: Simd> Work for Loss<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let logits = Address(context.shared(self.logits).cast());
        let mut products = self.products.lock().unwrap_or_else(PoisonError::into_inner);
        if products.logits != logits {
            let blocks = self.rows.iter().map(|rows| self.layer.products(rows, logits)).collect();
            *products = Products { logits, blocks };
        }
        let Fused { inputs, outputs, .. } = &self.layer.work;
        // SAFETY: the caller's promise.
        unsafe {
            let blocks = self.rows.iter().zip(&products.blocks);
            let losses =
                blocks.map(|(rows, it)| self.block(context, it, &inputs[2].integers()[rows]));
            *outputs[0].data.floats() = losses.sum::<f64>() as f32;
        }
    }
}
