//! Arrays of numbers, read in place whatever their type and order.

use std::cmp::Reverse;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use half::f16;

use crate::error::{Cause, fail};
use crate::random::Digest;
use crate::storage::{self, Bytes};
use crate::{Error, Result};

/// Declares the types of element, each with its name and its widening to f64.
macro_rules! elements {
    ($($name:ident($type:ty) $widen:expr;)*) => {
        /// The type of an [`Array`]'s numbers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Element {
            $(#[doc = concat!("`", stringify!($type), "`")] $name,)*
        }

        impl Element {
            /// The size of one.
            pub fn bytes(self) -> usize {
                match self {
                    $(Self::$name => size_of::<$type>(),)*
                }
            }
        }

        impl Array {
            /// Calls `visit` with `count` elements, `stride` apart, from element `first`.
            pub(crate) fn visit(
                &self,
                first: usize,
                stride: usize,
                count: usize,
                mut visit: impl FnMut(usize, f64),
            ) {
                // One loop for each type keeps the choice out of the loop.
                match self.element {$(
                    Element::$name => {
                        let elements = self.data.as_chunks().0[first..].iter().step_by(stride);
                        for (k, &bytes) in elements.take(count).enumerate() {
                            let value = match self.big_endian {
                                true => <$type>::from_be_bytes(bytes),
                                false => <$type>::from_le_bytes(bytes),
                            };
                            visit(k, $widen(value));
                        }
                    }
                )*}
            }
        }
    };
}

elements! {
    U8(u8) f64::from;
    U16(u16) f64::from;
    U32(u32) f64::from;
    U64(u64) |it| it as f64;
    I8(i8) f64::from;
    I16(i16) f64::from;
    I32(i32) f64::from;
    I64(i64) |it| it as f64;
    F16(f16) f64::from;
    F32(f32) f64::from;
    F64(f64) f64::from;
}

/// A type that an [`Array`] can hold.
pub trait Number: bytemuck::Pod + Send + Sync {
    /// Its name.
    const ELEMENT: Element;
}

macro_rules! numbers {
    ($($type:ty = $name:ident),*) => {$(
        impl Number for $type {
            const ELEMENT: Element = Element::$name;
        }
    )*};
}
numbers!(u8 = U8, u16 = U16, u32 = U32, u64 = U64, i8 = I8, i16 = I16, i32 = I32, i64 = I64);
numbers!(f32 = F32, f64 = F64);

impl Element {
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }
}

/// What a file's header says of an array.
pub(crate) struct Header {
    pub shape: Vec<usize>,
    pub element: Element,
    pub big_endian: bool,
    /// Whether the first axis varies fastest.
    pub fortran_order: bool,
}

impl Header {
    pub fn data_len(&self) -> Result<usize, Cause> {
        match self.shape.iter().try_fold(self.element.bytes(), |len, &n| len.checked_mul(n)) {
            Some(len) => Ok(len),
            None => fail!("the header's shape {:?} is impossibly large", self.shape),
        }
    }
}

/// A read-only view of numbers, which keeps their owner alive and never copies them.
#[derive(Clone)]
pub struct Array {
    pub(crate) shape: Vec<usize>,
    /// The distance between neighbours along each axis, in elements. None is zero.
    pub(crate) strides: Vec<usize>,
    pub(crate) element: Element,
    big_endian: bool,
    /// From the first element to the last.
    pub(crate) data: Bytes,
}

impl Array {
    /// Views `values` in row-major order. They may be a `Vec`, an `Arc<[T]>`, a static slice or any
    /// other owner: the threads that load batches share it.
    pub fn new<T: Number>(
        values: impl AsRef<[T]> + Send + Sync + 'static,
        shape: &[usize],
    ) -> Result<Self> {
        struct AsBytes<V, T>(V, PhantomData<T>);
        impl<V: AsRef<[T]>, T: Number> AsRef<[u8]> for AsBytes<V, T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(self.0.as_ref())
            }
        }
        let count = values.as_ref().len();
        if shape.iter().try_fold(1usize, |len, &n| len.checked_mul(n)) != Some(count) {
            return Err(Error::Setting(format!("{count} values do not have the shape {shape:?}")));
        }
        Self::strided(AsBytes(values, PhantomData), T::ELEMENT, shape, &dense(shape, false))
    }

    /// Views `bytes` as elements in this machine's byte order, from its start. `strides` count
    /// elements, and are above zero for every axis that is longer than one.
    pub fn strided(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        element: Element,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let refuse =
            |cause| Err(Error::Setting(format!("an array of the shape {shape:?} {cause}")));
        if shape.is_empty() || shape.contains(&0) {
            return refuse("holds no samples".into());
        }
        let (data, axes) = (Bytes::new(bytes), || shape.iter().zip(strides));
        let span = axes().try_fold(1, |span: usize, (len, stride)| {
            span.checked_add((len - 1).checked_mul(*stride)?).filter(|_| *len == 1 || *stride > 0)
        });
        let packed = shape.iter().try_fold(element.bytes(), |len, &n| len.checked_mul(n));
        let span = packed.and(span).and_then(|it| it.checked_mul(element.bytes()));
        let Some(span) = span.filter(|&it| it <= data.len() && strides.len() == shape.len()) else {
            return refuse(format!("has no strides of {strides:?} in {} bytes", data.len()));
        };
        // An axis of one may come with any stride, and gets the one that a file would give it.
        let fits = |order: &Vec<usize>| axes().zip(order).all(|((&n, a), b)| n == 1 || a == b);
        let strides = [false, true].map(|it| dense(shape, it)).into_iter().find(fits);
        let strides = strides.unwrap_or_else(|| axes().map(|it| *it.1.max(&1)).collect());
        let big_endian = cfg!(target_endian = "big");
        Ok(Self { shape: shape.into(), strides, element, big_endian, data: data.slice(0, span) })
    }

    pub(crate) fn of_file(header: Header, data: Bytes) -> Result<Self, Cause> {
        let (needed, found) = (header.data_len()?, data.len());
        let Header { shape, element, big_endian, fortran_order } = header;
        if found < needed {
            fail!("truncated: the shape {shape:?} needs {needed} bytes, but there are {found}");
        } else if found > needed {
            fail!("damaged: there is more data than the {needed} bytes of the shape {shape:?}");
        } else if shape.is_empty() || needed == 0 {
            fail!("it holds no samples: the shape is {shape:?}");
        }
        Ok(Self { strides: dense(&shape, fortran_order), shape, element, big_endian, data })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The first element of a sample.
    pub(crate) fn get(&self, sample: usize) -> f64 {
        let mut found = 0.0;
        self.visit(sample * self.strides[0], 1, 1, |_, value| found = value);
        found
    }

    /// A column of a matrix.
    pub(crate) fn column(&self, at: usize) -> Self {
        let (rows, stride, size) = (self.shape[0], self.strides[0], self.element.bytes());
        let data = self.data.slice(at * self.strides[1] * size, ((rows - 1) * stride + 1) * size);
        Self { shape: vec![rows], strides: vec![stride], data, ..*self }
    }

    /// The first element in memory that `allowed` refuses, with the sample that it belongs to.
    pub(crate) fn find_other_than(
        &self,
        mut allowed: impl FnMut(f64) -> bool,
    ) -> Option<(usize, f64)> {
        let mut axes = Vec::from_iter(0..self.shape.len());
        axes.sort_by_key(|&axis| Reverse(self.strides[axis]));
        let (mut found, mut done) = (None, 0);
        for (first, stride, count) in self.runs(&axes, 0..self.shape.iter().product()) {
            self.visit(first, stride, count, |k, value| {
                if !allowed(value) {
                    found.get_or_insert((done + k, value));
                }
            });
            done += count;
        }
        let faster: usize =
            axes.iter().rev().take_while(|&&it| it != 0).map(|&it| self.shape[it]).product();
        found.map(|(k, value)| (k / faster % self.shape[0], value))
    }

    /// The strides that it has in a file: its own, unless it is a view that NumPy would pack.
    pub(crate) fn strides_in_a_file(&self) -> Vec<usize> {
        dense(&self.shape, self.strides == dense(&self.shape, true))
    }

    /// That of its bytes in a file, so that a view and its copy are the same data to a run.
    pub(crate) fn digest(&self) -> Digest {
        const PIECE: usize = 1 << 16;
        if self.strides == self.strides_in_a_file() {
            return self.data.digest();
        }
        let (size, axes) = (self.element.bytes(), Vec::from_iter(0..self.shape.len()));
        storage::digest(self.shape.iter().product::<usize>() * size, |range| {
            let (mut checksum, mut packed) = (crc32fast::Hasher::new(), Vec::new());
            for start in range.clone().step_by(PIECE) {
                let end = range.end.min(start + PIECE);
                for (first, stride, count) in self.runs(&axes, start / size..end.div_ceil(size)) {
                    let elements = self.data[first * size..].chunks_exact(size).step_by(stride);
                    elements.take(count).for_each(|it| packed.extend_from_slice(it));
                }
                checksum.update(&packed[start % size..][..end - start]);
                packed.clear();
            }
            checksum.finalize()
        })
    }

    /// A `range` of the elements, counted with the last of `axes` fastest, as evenly spaced runs:
    /// each one's first element, stride and length.
    fn runs(
        &self,
        axes: &[usize],
        mut range: Range<usize>,
    ) -> impl Iterator<Item = (usize, usize, usize)> + use<> {
        // The lengths and strides from the fastest axis on, merged where one continues another.
        let mut merged = Vec::<(usize, usize)>::new();
        for &axis in axes.iter().rev().filter(|&&axis| self.shape[axis] > 1) {
            match merged.last_mut() {
                Some((len, stride)) if *len * *stride == self.strides[axis] => {
                    *len *= self.shape[axis];
                }
                _ => merged.push((self.shape[axis], self.strides[axis])),
            }
        }
        let (len, stride) = merged.first().copied().unwrap_or((1, 1));
        std::iter::from_fn(move || {
            let count = Some(range.len().min(len - range.start % len)).filter(|&it| it > 0)?;
            let step = |(first, rest), &(len, stride)| (first + rest % len * stride, rest / len);
            let (first, _) = merged.iter().fold((0, range.start), step);
            range.start += count;
            Some((first, stride, count))
        })
    }
}

/// The strides of an array without gaps.
fn dense(shape: &[usize], fortran_order: bool) -> Vec<usize> {
    let faster = |axis| if fortran_order { &shape[..axis] } else { &shape[axis + 1..] };
    let product = |lens: &[usize]| lens.iter().fold(1usize, |all, &len| all.saturating_mul(len));
    (0..shape.len()).map(|axis| product(faster(axis))).collect()
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.element, self.shape)
    }
}
