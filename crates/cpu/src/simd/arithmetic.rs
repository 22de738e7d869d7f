//! What vectors can do lane by lane, and how a long computation on them is kept from stalling.

/// Operations in which no lane meets another.
pub(crate) trait Arithmetic: Copy {
    /// An f32 in each lane, or a pair of bf16 values.
    type Vector: Copy;
    type Mask: Copy;

    fn splat(self, x: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sqrt(self, a: Self::Vector) -> Self::Vector;
    /// `a · b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `max(a, 0)`, keeping NaN.
    fn relu(self, a: Self::Vector) -> Self::Vector;
    /// `max(a, limit)`, keeping NaN in `a`.
    #[inline(always)]
    fn at_least(self, a: Self::Vector, limit: Self::Vector) -> Self::Vector {
        self.select(self.greater(limit, a), limit, a)
    }
    /// `min(a, limit)`, keeping NaN in `a`.
    #[inline(always)]
    fn at_most(self, a: Self::Vector, limit: Self::Vector) -> Self::Vector {
        self.select(self.greater(a, limit), limit, a)
    }
    /// The power of two whose biased exponent is the lowest bits of `a`.
    fn low_bits_as_exponent(self, a: Self::Vector) -> Self::Vector;

    fn greater(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// Where `a > b` or `a` is NaN.
    fn beats(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector;

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }
}

/// The vectors that go through a computation together.
const WAYS: usize = 4;

/// Several vectors as one. Each step of a function such as eˣ waits for the one before, and a CPU does not look
/// far enough ahead to start on the next vector meanwhile. Here the vectors take their steps in turn.
#[derive(Clone, Copy)]
pub(crate) struct Interleaved<A>(pub A);

impl<A: Arithmetic> Interleaved<A> {
    /// For each index below `count`, calls `give` with `function` of what `take` has for it.
    #[inline(always)]
    pub fn map(
        self,
        count: usize,
        take: impl Fn(usize) -> A::Vector,
        function: impl Fn(Self, [A::Vector; WAYS]) -> [A::Vector; WAYS],
        mut give: impl FnMut(usize, A::Vector),
    ) {
        // Under a test for the end, the compiler would move each vector's steps together again.
        let whole = count - count % WAYS;
        for first in (0..whole).step_by(WAYS) {
            let mut x = self.zero();
            unroll!(way < WAYS => x[way] = take(first + way));
            let y = function(self, x);
            unroll!(way < WAYS => give(first + way, y[way]));
        }
        for index in whole..count {
            give(index, function(self, [take(index); WAYS])[0]);
        }
    }
}

macro_rules! in_turn {
    ($($name:ident($($operand:ident: $kind:ident),+) -> $result:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Self::$kind),+) -> Self::$result {
            let mut result = [self.0.$name($($operand[0]),+); WAYS];
            unroll!(way < WAYS - 1 => result[way + 1] = self.0.$name($($operand[way + 1]),+));
            result
        }
    )*};
}

impl<A: Arithmetic> Arithmetic for Interleaved<A> {
    type Vector = [A::Vector; WAYS];
    type Mask = [A::Mask; WAYS];

    #[inline(always)]
    fn splat(self, x: f32) -> Self::Vector {
        [self.0.splat(x); WAYS]
    }

    in_turn! {
        add(a: Vector, b: Vector) -> Vector;
        sub(a: Vector, b: Vector) -> Vector;
        mul(a: Vector, b: Vector) -> Vector;
        div(a: Vector, b: Vector) -> Vector;
        sqrt(a: Vector) -> Vector;
        mul_add(a: Vector, b: Vector, c: Vector) -> Vector;
        relu(a: Vector) -> Vector;
        at_least(a: Vector, limit: Vector) -> Vector;
        at_most(a: Vector, limit: Vector) -> Vector;
        low_bits_as_exponent(a: Vector) -> Vector;
        greater(a: Vector, b: Vector) -> Mask;
        equal(a: Vector, b: Vector) -> Mask;
        beats(a: Vector, b: Vector) -> Mask;
        select(mask: Mask, yes: Vector, no: Vector) -> Vector;
    }
}
