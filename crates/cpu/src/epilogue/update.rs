//! The optimisers' step, applied to a gradient that need never reach memory.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use shardwise_graph::ops::Update;

use super::{Rows, Values};
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::{Address, Tensor};

pub(super) struct Updater {
    rule: Update,
    scalars: [Address; 4],
    /// The old and the new place of the parameter and of each moment. They are usually the same.
    states: Vec<[Matrix; 2]>,
    /// This run's [`Factors`], as bits.
    factors: [AtomicU32; 6],
    skips: AtomicBool,
}

/// What the scalars come to in one run.
struct Factors<T> {
    gradient_scale: T,
    /// Minus the learning rate, with Adam's correction of the first moment.
    step_size: T,
    momentum: T,
    one_minus_momentum: T,
    /// Adam's correction of the second moment's root.
    correction: T,
    /// What AdamW multiplies the parameter by.
    shrink: T,
}

impl Updater {
    pub fn new(rule: Update, scalars: &[Tensor; 4], states: Vec<[Matrix; 2]>) -> Self {
        Self {
            rule,
            scalars: scalars.each_ref().map(|it| it.data),
            states,
            factors: Default::default(),
            skips: AtomicBool::default(),
        }
    }

    pub unsafe fn start(&self) {
        let [scale, rate, momentum, step] = self.scalars;
        // SAFETY: the graph has checked that these are three real scalars and an integer.
        let ([scale, rate, momentum], step) = unsafe {
            ([scale, rate, momentum].map(|it| f64::from(*it.floats())), *step.0.cast::<i32>())
        };
        self.skips.store(scale == 0.0 || !scale.is_finite(), Relaxed);
        let (step_size, correction, shrink) = match self.rule {
            Update::Sgd { .. } => (rate, 1.0, 1.0),
            Update::Adam { beta2, weight_decay, decoupled, .. } => (
                rate / (1.0 - momentum.powi(step)),
                1.0 / (1.0 - beta2.powi(step)).sqrt(),
                if decoupled { 1.0 - rate * weight_decay } else { 1.0 },
            ),
        };
        let factors = [scale, -step_size, momentum, 1.0 - momentum, correction, shrink];
        self.factors
            .iter()
            .zip(factors)
            .for_each(|(cell, x)| cell.store((x as f32).to_bits(), Relaxed));
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, s: S) -> Factors<S::Vector> {
        let get = |index: usize| f32::from_bits(self.factors[index].load(Relaxed));
        Factors {
            gradient_scale: s.splat(get(0)),
            step_size: s.splat(get(1)),
            momentum: s.splat(get(2)),
            one_minus_momentum: s.splat(get(3)),
            correction: s.splat(get(4)),
            shrink: s.splat(get(5)),
        }
    }

    pub unsafe fn apply<S: Simd>(
        &self,
        s: S,
        gradients: Values,
        rows: &Rows,
        columns: Range<usize>,
    ) {
        if self.skips.load(Relaxed) {
            // SAFETY: these rows and columns lie in each state and its next value, and are this task's.
            return unsafe { self.keep(rows, columns) };
        }
        s.enable(
            #[inline(always)]
            // SAFETY: these rows and columns lie in each state and its next value, and are this
            // task's. `gradients` has whole vectors for each of the rows.
            move || unsafe { self.dispatch(s, gradients, rows, columns) },
        );
    }

    /// Makes the next states equal to the old ones.
    #[cold]
    unsafe fn keep(&self, rows: &Rows, columns: Range<usize>) {
        for [old, new] in self.states.iter().filter(|[old, new]| old.data != new.data) {
            for &row in &rows.index[..rows.count] {
                let [old, new] = [old, new].map(|state| state.at::<f32>(row, columns.start));
                // SAFETY: the rows and columns are inside every state.
                unsafe { new.copy_from(old, columns.len()) };
            }
        }
    }

    #[inline(always)]
    unsafe fn dispatch<S: Simd>(
        &self,
        s: S,
        gradients: Values,
        rows: &Rows,
        columns: Range<usize>,
    ) {
        let f = self.factors(s);
        let coupled_decay = s.splat(match self.rule {
            Update::Adam { decoupled: true, .. } => 0.0,
            Update::Sgd { weight_decay, .. } | Update::Adam { weight_decay, .. } => {
                weight_decay as f32
            }
        });
        // Replaces the states, which are given as a pattern, by the values of `$next`.
        macro_rules! sweep {
            (|$gradient:ident, [$weight:ident $(, $moment:ident)*]| $next:expr) => {{
                const STATES: usize = [stringify!($weight) $(, stringify!($moment))*].len();
                let places: [[Matrix; 2]; STATES] = std::array::from_fn(|state| self.states[state]);
                for (r, &row) in rows.index[..rows.count].iter().enumerate() {
                    let first = gradients.first.wrapping_add(r * gradients.pitch).wrapping_sub(columns.start);
                    // SAFETY: the rows and columns are inside every state.
                    for_vector_groups!(S, columns.clone(), |column, VECTORS, lanes| unroll!(j < VECTORS => unsafe {
                        let column = column + j * S::LANES;
                        let mut old = [s.zero(); STATES];
                        unroll!(i < STATES => old[i] = s.load(places[i][0].at(row, column), lanes));
                        let [$weight $(, $moment)*] = old;
                        let scaled = s.mul(s.load(first.wrapping_add(column), S::LANES), f.gradient_scale);
                        let $gradient = s.mul_add($weight, coupled_decay, scaled);
                        let new = $next;
                        unroll!(i < STATES => s.store(places[i][1].at(row, column), new[i], lanes));
                    }));
                }
            }};
        }
        match self.rule {
            Update::Sgd { momentum: false, .. } => {
                sweep!(|gradient, [weight]| [s.mul_add(gradient, f.step_size, weight)]);
            }
            Update::Sgd { nesterov, .. } => sweep!(|gradient, [weight, velocity]| {
                let velocity = s.mul_add(velocity, f.momentum, gradient);
                let direction =
                    if nesterov { s.mul_add(velocity, f.momentum, gradient) } else { velocity };
                [s.mul_add(direction, f.step_size, weight), velocity]
            }),
            Update::Adam { beta2, epsilon, .. } => {
                let (keep, take, epsilon) =
                    (s.splat(beta2 as f32), s.splat((1.0 - beta2) as f32), s.splat(epsilon as f32));
                sweep!(|gradient, [weight, mean, square]| {
                    let mean = s.mul_add(s.sub(gradient, mean), f.one_minus_momentum, mean);
                    let square = s.mul_add(s.mul(gradient, gradient), take, s.mul(square, keep));
                    let direction = s.div(mean, s.mul_add(s.sqrt(square), f.correction, epsilon));
                    [s.mul_add(direction, f.step_size, s.mul(weight, f.shrink)), mean, square]
                });
            }
        }
    }
}
