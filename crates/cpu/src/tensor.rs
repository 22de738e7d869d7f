use shardwise_graph::fused::Norm;
use shardwise_graph::{DType, TensorType};

use crate::simd::Simd;

/// A raw address that threads may share. Whoever follows it answers for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub *mut u8);

// SAFETY: an address is only a number until an `unsafe` block follows it.
unsafe impl Send for Address {}
// SAFETY: a shared address can only be copied, which touches no memory.
unsafe impl Sync for Address {}

impl Address {
    #[inline(always)]
    pub(crate) fn floats(self) -> *mut f32 {
        self.0.cast()
    }
}

impl Default for Address {
    fn default() -> Self {
        Self(std::ptr::null_mut())
    }
}

/// A tensor in memory that someone else owns.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its shape and how it is stored.
    pub ty: TensorType,
    /// Its first element.
    pub data: Address,
    /// Elements from one row (a run of the last axis) to the next.
    pub pitch: usize,
}

impl Tensor {
    pub(crate) fn matrix(&self) -> Matrix {
        Matrix { data: self.data, pitch: self.pitch, dtype: self.ty.dtype }
    }

    /// The elements of an integer tensor, which is always dense.
    ///
    /// # Safety
    /// The tensor is i32, and its memory is alive.
    pub(crate) unsafe fn integers(&self) -> &[i32] {
        // SAFETY: the planner keeps integer tensors dense, so all its elements follow `data`.
        unsafe { std::slice::from_raw_parts(self.data.0.cast(), self.ty.elements()) }
    }

    /// `[n, h, w, c]`, which the graph has checked.
    pub(crate) fn image_axes(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.ty.shape[axis])
    }

    /// Elements from one position to the next along each axis.
    pub(crate) fn strides(&self) -> Vec<usize> {
        let rank = self.ty.shape.len();
        let stride = |axis: usize| match self.ty.shape.get(axis + 1..rank - 1) {
            Some(between) => between.iter().product::<usize>() * self.pitch,
            None => 1,
        };
        (0..rank).map(stride).collect()
    }
}

/// A tensor as rows of channels, with its sizes left to the kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub data: Address,
    pub pitch: usize,
    pub dtype: DType,
}

impl Matrix {
    /// The address of an element. `E` must be the stored type.
    #[inline(always)]
    pub fn at<E>(&self, row: usize, column: usize) -> *mut E {
        self.data.0.cast::<E>().wrapping_add(row * self.pitch + column)
    }

    /// The matrix that starts at an element of this one.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        let bytes = (row * self.pitch + column) * self.dtype.size();
        Self { data: Address(self.data.0.wrapping_add(bytes)), ..*self }
    }

    /// The first `columns` of a row of f32.
    ///
    /// # Safety
    /// They are inside the tensor, and nothing else refers to them.
    #[inline(always)]
    pub unsafe fn row<'a>(&self, row: usize, columns: usize) -> &'a mut [f32] {
        // SAFETY: the row is f32, has these columns, and is borrowed by no one else.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0), columns) }
    }

    /// As [`read`](Self::read), from the start of a row.
    #[inline(always)]
    pub unsafe fn read_row(&self, row: usize, out: &mut [f32]) {
        // SAFETY: a row's elements are neighbours, and it has `out.len()` of them.
        unsafe { self.read(row * self.pitch, 1, out) }
    }

    /// As [`write`](Self::write), from the start of a row.
    #[inline(always)]
    pub unsafe fn write_row(&self, row: usize, values: &[f32]) {
        // SAFETY: a row's elements are neighbours, and it has `values.len()` of them.
        unsafe { self.write(row * self.pitch, 1, values) }
    }

    /// Reads `out.len()` elements that lie `stride` apart, from element `start` on.
    ///
    /// # Safety
    /// They are inside the tensor.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, stride: usize, out: &mut [f32]) {
        with_any_element!(self.dtype, E => {
            let first = self.at::<E>(0, start);
            // SAFETY: each offset below is that of one of the elements asked for, which are in the tensor.
            let get = |offset: usize| unsafe { *first.add(offset) }.widen();
            match stride {
                0 => out.fill(get(0)),
                1 => out.iter_mut().enumerate().for_each(|(i, x)| *x = get(i)),
                _ => out.iter_mut().enumerate().for_each(|(i, x)| *x = get(i * stride)),
            }
        })
    }

    /// Writes `values` as [`read`](Self::read) would find them.
    ///
    /// # Safety
    /// As for `read`.
    #[inline(always)]
    pub unsafe fn write(&self, start: usize, stride: usize, values: &[f32]) {
        with_any_element!(self.dtype, E => {
            let first = self.at::<E>(0, start);
            // SAFETY: each offset below is that of one of the elements asked for, which are in the tensor.
            let set = |offset: usize, x: f32| unsafe { *first.add(offset) = E::narrow(x) };
            match stride {
                1 => values.iter().enumerate().for_each(|(i, &x)| set(i, x)),
                _ => values.iter().enumerate().for_each(|(i, &x)| set(i * stride, x)),
            }
        })
    }
}

pub(crate) use crate::simd::Element;

/// The addresses of a normalisation's mean, scale and shift.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Normalizer([Address; 3]);

/// One vector's worth of a [`Normalizer`].
#[derive(Clone, Copy)]
pub(crate) struct Coefficients<S: Simd>([S::Vector; 3]);

impl Normalizer {
    pub fn new(norm: &Norm<Tensor>) -> Self {
        Self(norm.each_ref().map(|vector| vector.data))
    }

    /// The coefficients of `lanes` channels from `channel` on. The other lanes give zero.
    ///
    /// # Safety
    /// Those channels exist.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, s: S, channel: usize, lanes: usize) -> Coefficients<S> {
        let [mean, scale, shift] = self.0;
        // SAFETY: each of the three vectors has these channels.
        unsafe {
            Coefficients([
                s.load(mean.floats().add(channel), lanes),
                s.load(scale.floats().add(channel), lanes),
                s.load(shift.floats().add(channel), lanes),
            ])
        }
    }
}

impl<S: Simd> Coefficients<S> {
    #[inline(always)]
    pub fn apply(&self, s: S, x: S::Vector) -> S::Vector {
        s.mul_add(s.sub(x, self.0[0]), self.0[1], self.0[2])
    }
}
