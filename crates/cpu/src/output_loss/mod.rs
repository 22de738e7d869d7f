//! An output layer with its cross-entropy, for a block of rows at a time.
//!
//! A block is gathered from the rows whose weight is not zero, so ignored labels cost no product. Its logits lie
//! in scratch memory as `[class][row]`, where their gradient then replaces them. The long sum over classes so
//! falls to the loop nest that streams both of its operands.

mod products;
mod softmax;

use std::sync::{Mutex, PoisonError};

use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::OutputLoss;
use shardwise_graph::{DType, TensorType};

use self::products::{Layer, Places, Products, gradient_type};
use self::softmax::{Coefficients, Softmax};
use crate::kernels::{HasKernel, Target};
use crate::simd::{Bf16, Element, MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, SharedRegion, Split, ThreadRegion, Work, task_count};
use crate::{Address, Tensor};

/// Each block reads the whole weight again, which this many rows outweigh.
const MOST_ROWS: usize = 512;
const MOST_LOGITS: usize = 1 << 25;
/// The products are planned for blocks in steps of this many rows. A block is filled up with zeros.
const ROW_STEP: usize = 64;

struct Loss<S> {
    layer: Layer<S>,
    softmax: Softmax<S>,
    labels: Tensor,
    row_weights: Option<Tensor>,
    loss: Address,
    dx: Option<Matrix>,
    dbias: Option<Address>,
    /// The sizes that a block can have, from the smallest up.
    sizes: Vec<usize>,
    /// The products for each of those. They hold addresses in scratch memory, so are made again if that moves.
    products: Mutex<(Places, Vec<Products>)>,
    /// A block of `x`, and of its gradient.
    blocks: [SharedRegion; 2],
    /// Their distances between rows and between channels.
    steps: [usize; 2],
    /// One row of either.
    line: ThreadRegion,
    scratch: Scratch,
}

impl HasKernel for OutputLoss {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        let [x, weight] = [0, 1].map(|input| work.inputs[input].clone());
        let [dx, dweight, dbias] = self.gradients_among(&work.outputs);
        let (all_rows, classes) = (x.ty.rows(), self.classes(&weight.ty));
        let row_weights = work.inputs.get(self.labels() + 1).cloned();
        let most_rows =
            Split::at_most(all_rows, ROW_STEP, (MOST_LOGITS / classes).min(MOST_ROWS)).longest();
        let mut sizes: Vec<_> = match row_weights {
            Some(_) => (ROW_STEP..most_rows).step_by(ROW_STEP).collect(),
            None => Some(all_rows % most_rows).filter(|&rest| rest > 0).into_iter().collect(),
        };
        sizes.push(most_rows);
        // An odd number of cache lines between classes uses every set.
        let pitch = (most_rows.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let layer =
            Layer { target, op: *self, x, weight, dweight: dweight.cloned(), most_rows, pitch };
        let of_products =
            sizes.iter().map(|&rows| layer.products(rows, Places::default()).scratch());
        let mut scratch = of_products.fold(Scratch::default(), Scratch::max);
        let (smooths, bias) = (self.smoothing > 0.0, self.biased.then(|| work.inputs[2].data));
        Box::new(Loss {
            softmax: Softmax::new(
                target.s,
                [classes, pitch],
                smooths,
                bias,
                target.threads,
                &mut scratch,
            ),
            labels: work.inputs[self.labels()].clone(),
            row_weights,
            loss: work.outputs[0].data,
            dx: dx.map(Tensor::matrix),
            dbias: dbias.map(|it| it.data),
            sizes,
            products: Mutex::default(),
            blocks: [1, usize::from(dx.is_some())]
                .map(|count| scratch.shared(count * layer.block_words())),
            steps: layer.block(most_rows, DType::F32, Address::default()).1,
            line: scratch.per_thread(layer.x.ty.columns()),
            layer,
            scratch,
        })
    }
}

/// One row of `x` that counts.
#[derive(Clone, Copy, Default)]
struct Row {
    index: usize,
    label: usize,
    weight: f32,
}

/// The unsafe methods have the contract of [`Work::run`].
impl<S: Simd> Loss<S> {
    /// # Safety
    /// `x` has a row with this index.
    unsafe fn row(&self, index: usize) -> Row {
        // SAFETY: the labels are i32 and any weights f32, and both have an element for each row of `x`.
        let (label, weight) = unsafe {
            let weight = |it: &Tensor| {
                *it.matrix().at::<f32>(index / it.ty.columns(), index % it.ty.columns())
            };
            (self.labels.integers()[index], self.row_weights.as_ref().map_or(1.0, weight))
        };
        // A label that the program computes is only reported after the run, so it may be no class.
        Row { index, label: (label as usize).min(self.softmax.classes.total - 1), weight }
    }

    /// Calls `visit` with each of the first `count` places of a block and a row's worth of scratch memory.
    unsafe fn each_place(
        &self,
        context: &mut Context<'_>,
        count: usize,
        visit: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let channels = self.layer.x.ty.columns();
        let places =
            Split::new(count, MAX_LANES, task_count(count * channels, self.layer.target.threads));
        context.parallel(places.parts, |task| {
            // SAFETY: the region holds a row, and is this thread's.
            let line = unsafe { std::slice::from_raw_parts_mut(task.own(self.line), channels) };
            self.layer.target.s.enable(
                #[inline(always)]
                || places.part(task.index).for_each(|place| visit(place, line)),
            );
        });
    }

    /// The summed loss of `rows`, which are no more than `products` are for. Writes their gradients, and adds to
    /// those of the weight unless this `is_first`.
    unsafe fn block(
        &self,
        context: &mut Context<'_>,
        places: Places,
        products: &Products,
        rows: &[Row],
        is_first: bool,
    ) -> f64 {
        let (Layer { target, op, x, pitch, .. }, [row_step, step]) = (&self.layer, self.steps);
        let (classes, smoothing) = (self.softmax.classes.total as f64, f64::from(op.smoothing));
        let mut by_row = Coefficients {
            largest: [f32::MAX; MOST_ROWS],
            scale: [0.0; MOST_ROWS],
            floor: [0.0; MOST_ROWS],
        };
        let (mut at_labels, mut loss) = ([0.0; MOST_ROWS], 0.0);
        // SAFETY: the blocks and the logits are sized for the largest products, each label is a class, and the
        // tasks of one step have different places or different classes.
        unsafe {
            let block = Matrix { data: places.x, ..x.matrix() };
            self.each_place(
                context,
                products.rows,
                #[inline(always)]
                |place, line| {
                    match rows.get(place) {
                        Some(row) => x.matrix().read_row(row.index, line),
                        None => line.fill(0.0),
                    }
                    block.write(place * row_step, step, line);
                },
            );
            products.logits.run(context);
            context.parallel(self.softmax.classes.parts, |task| {
                target.s.enable(
                    #[inline(always)]
                    || self.softmax.summarize(task, rows.len()),
                );
            });
            let summaries = self.softmax.combine(context, rows.len());
            for (place, (row, &(largest, sum, mean))) in rows.iter().zip(summaries).enumerate() {
                let (weight, log_sum) = (f64::from(row.weight), sum.ln() + f64::from(largest));
                let surprise =
                    log_sum - f64::from(*places.logits.floats().add(row.label * pitch + place));
                let spread = if smoothing > 0.0 { smoothing * (log_sum - mean) } else { 0.0 };
                loss += weight * ((1.0 - smoothing) * surprise + spread);
                by_row.largest[place] = largest;
                by_row.scale[place] = (weight / sum) as f32;
                by_row.floor[place] = (weight * smoothing / classes) as f32;
                // A probability near 1, less 1, would lose its digits in f32.
                at_labels[place] =
                    (weight * ((-surprise).exp_m1() + smoothing - smoothing / classes)) as f32;
            }
            if !op.gradients.contains(&true) {
                return loss;
            }
            match gradient_type(target.multiplier) {
                DType::BF16 => {
                    self.differentiate::<Bf16>(context, products.rows, rows, &by_row, &at_labels)
                }
                _ => self.differentiate::<f32>(context, products.rows, rows, &by_row, &at_labels),
            }
            if let Some((product, dx)) = products.dx.as_ref().zip(self.dx) {
                product.run(context);
                let block = Matrix { data: places.dx, dtype: DType::F32, ..dx };
                self.each_place(
                    context,
                    rows.len(),
                    #[inline(always)]
                    |place, line| {
                        block.read(place * row_step, step, line);
                        dx.write_row(rows[place].index, line);
                    },
                );
            }
            if let Some(both) = &products.dweight {
                both[usize::from(!is_first)].run(context);
            }
        }
        loss
    }

    /// Replaces the logits of a block of `size` places by their gradient, stored as `E`.
    unsafe fn differentiate<E: Element>(
        &self,
        context: &mut Context<'_>,
        size: usize,
        rows: &[Row],
        by_row: &Coefficients,
        at_labels: &[f32],
    ) {
        let (Layer { target, op, pitch, .. }, logits) =
            (&self.layer, context.shared(self.softmax.logits));
        // SAFETY: the tasks have different classes, and have ended before the labels' classes are touched.
        unsafe {
            context.parallel(self.softmax.classes.parts, |task| {
                target.s.enable(
                    #[inline(always)]
                    || self.softmax.differentiate::<E>(task, size, by_row, self.dbias),
                );
            });
            for (place, row) in rows.iter().enumerate() {
                *logits.add(row.label * pitch).cast::<E>().add(place) = E::narrow(at_labels[place]);
                if let Some(dbias) = self.dbias {
                    *dbias.floats().add(row.label) -= row.weight * (1.0 - op.smoothing);
                }
            }
        }
    }
}

impl<S: Simd> Work for Loss<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let regions = [self.softmax.logits, self.blocks[0], self.blocks[1]];
        let [logits, x, dx] = regions.map(|region| Address(context.shared(region).cast()));
        let places = Places { logits, x, dx };
        let mut planned = self.products.lock().unwrap_or_else(PoisonError::into_inner);
        if planned.0 != places {
            *planned = (
                places,
                self.sizes.iter().map(|&rows| self.layer.products(rows, places)).collect(),
            );
        }
        let (x, mut block, mut loss) = (&self.layer.x.ty, [Row::default(); MOST_ROWS], 0.0);
        // SAFETY: the tensors are alive. Each gradient is f32, and has the shape of its operand.
        unsafe {
            if let Some(dbias) = self.dbias {
                std::slice::from_raw_parts_mut(dbias.floats(), self.softmax.classes.total)
                    .fill(0.0);
            }
            let all = (0..x.rows()).map(|index| self.row(index));
            if let Some(dx) = self.dx {
                all.clone()
                    .filter(|row| row.weight == 0.0)
                    .for_each(|row| dx.row(row.index, x.columns()).fill(0.0));
            }
            let (mut counted, mut is_first) =
                (all.filter(|row| row.weight != 0.0).peekable(), true);
            // Even where no row counts, one block has to write the weight's gradient.
            while is_first || counted.peek().is_some() {
                let mut count = 0;
                for row in counted.by_ref().take(self.layer.most_rows) {
                    block[count] = row;
                    count += 1;
                }
                let products = &planned.1[self.sizes.partition_point(|&size| size < count)];
                loss += self.block(context, places, products, &block[..count], is_first);
                is_first = false;
            }
            *self.loss.floats() = loss as f32;
        }
    }
}
