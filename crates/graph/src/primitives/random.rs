use crate::axes::{Axes, Dim, Part};
use crate::ops::{Backward, Gradients, Inferred, Linearity, Op, Role, Rounding, Rules};
use crate::{DType, Expr, Graph, TensorType};

/// Numbers in `[0, 1)`, each a pure function of the operand (an integer counter), the stream and
/// the element's row-major index. Any part of the tensor can so be drawn anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uniform {
    /// The result's shape.
    pub shape: Vec<usize>,
    /// Tells apart the draws that share a counter.
    pub stream: u64,
    /// The index of the first element, where this is a part of a larger tensor.
    pub first: u64,
}

impl Uniform {
    /// Folds one run's counter into the key that [`draw`](Self::draw) takes.
    pub fn key(&self, counter: &[i32]) -> u64 {
        let fold = |key, &word: &i32| mix(key ^ u64::from(word as u32));
        let key = counter.iter().fold(mix(self.stream), fold);
        key.wrapping_add(self.first.wrapping_mul(GOLDEN_RATIO))
    }

    /// The element at `index`. Every back end must give exactly this.
    #[inline]
    pub fn draw(key: u64, index: u64) -> f32 {
        (mix(key.wrapping_add(index.wrapping_mul(GOLDEN_RATIO))) >> 40) as f32 / (1 << 24) as f32
    }
}

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step of SplitMix64: Steele, Lea and Flood, "Fast Splittable Pseudorandom Number Generators" (2014).
#[inline]
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(GOLDEN_RATIO);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

impl Rules for Uniform {
    fn name(&self) -> &'static str {
        "uniform"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        match inputs[0].dtype {
            DType::I32 => Ok(vec![TensorType::f32(&self.shape[..])]),
            _ => Err(format!("needs an integer counter, not {}", inputs[0])),
        }
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        Ok(vec![None])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(0)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Elementwise(Linearity::None)
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let whole = |rank: usize| ".".repeat(rank);
        let result = format!("n{}", whole(self.shape.len().checked_sub(1)?));
        Some(Axes::new([whole(inputs[0].shape.len())], [result]).with('n', Dim::Run('n')))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        let skipped = part.of('n')?.start * self.shape[1..].iter().product::<usize>();
        Some(
            Self {
                shape: part.shape.into(),
                stream: self.stream,
                first: self.first + skipped as u64,
            }
            .into(),
        )
    }
}

impl Graph {
    /// Random numbers in `[0, 1)`. `counter` is an integer input, such as the seed and the step:
    /// the same counter gives the same numbers. Each call draws from a stream of its own.
    pub fn uniform(&self, shape: impl Into<Vec<usize>>, counter: &Expr) -> Expr {
        self.apply(Uniform { shape: shape.into(), stream: self.new_stream(), first: 0 }, &[counter])
    }

    /// A stream of random numbers that nothing draws from yet.
    pub(crate) fn new_stream(&self) -> u64 {
        let streams = &mut self.0.borrow_mut().random_streams;
        *streams += 1;
        *streams
    }

    /// Random numbers with a mean of 0 and a variance of 1. `counter` is as for
    /// [`uniform`](Self::uniform).
    pub fn normal(&self, shape: impl Into<Vec<usize>>, counter: &Expr) -> Expr {
        // Box and Muller, "A Note on the Generation of Random Normal Deviates" (1958).
        let shape = shape.into();
        let radius = ((1.0 - self.uniform(&shape[..], counter)).log() * -2.0).sqrt();
        radius * (self.uniform(shape, counter) * std::f32::consts::TAU).cos()
    }
}

impl Expr {
    /// Zeroes each element with `probability`, and scales the others up to keep the mean.
    /// `counter` is as for [`Graph::uniform`].
    pub fn dropout(&self, probability: f32, counter: &Expr) -> Expr {
        if !(0.0..1.0).contains(&probability) {
            return self.graph.fail("dropout", format!("{probability} is not in [0, 1)"));
        }
        if probability == 0.0 {
            return self.clone();
        }
        self.dropout_by(&self.graph.uniform(self.shape(), counter), probability)
    }

    /// Dropout that keeps the elements whose uniform `numbers` exceed `probability`.
    pub(crate) fn dropout_by(&self, numbers: &Expr, probability: f32) -> Expr {
        let kept = numbers - probability;
        (self / (1.0 - probability)).where_positive(&kept)
    }
}
