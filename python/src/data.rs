//! Data sets that borrow Python's buffers.

use std::path::PathBuf;

use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use shardwise::data::tables::{Frame, Series, TaskKind};
use shardwise::data::{Array, AsSource, Element, InMemory, Source};

use crate::errors::of_data;

/// An array of numbers that is read in place.
pub struct Lent(pub Array);

/// The memory of a buffer, from its first element to the end of its last.
struct Span {
    buffer: PyUntypedBuffer,
    bytes: usize,
}

impl AsRef<[u8]> for Span {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: no stride is negative, so the span lies in the one allocation that the buffer
        // views, and its exporter keeps that in place until the buffer is released. Any byte is a
        // valid value. That an array must not be written during a call is a documented limit, as it
        // is for every extension that releases the GIL.
        unsafe { std::slice::from_raw_parts(self.buffer.buf_ptr().cast(), self.bytes) }
    }
}

impl<'py> FromPyObject<'_, 'py> for Lent {
    type Error = PyErr;

    fn extract(array: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(&array)?;
        let element = element_of(&buffer).ok_or_else(|| {
            PyTypeError::new_err(format!("{:?} is no type of plain numbers", buffer.format()))
        })?;
        let (shape, size) = (buffer.shape().to_vec(), element.bytes());
        if shape.contains(&0) {
            return Err(PyValueError::new_err(format!("an array of the shape {shape:?} is empty")));
        }
        let stride = |(&len, &bytes): (&usize, &isize)| match len {
            1 => Some(1),
            _ => usize::try_from(bytes).ok().filter(|it| it % size == 0).map(|it| it / size),
        };
        let strides: Option<Vec<_>> = shape.iter().zip(buffer.strides()).map(stride).collect();
        let Some(strides) = strides.filter(|_| buffer.suboffsets().is_none()) else {
            return Err(PyValueError::new_err("an array with such strides must be copied first"));
        };
        let last: usize = shape.iter().zip(&strides).map(|(len, stride)| (len - 1) * stride).sum();
        let span = Span { buffer, bytes: (last + 1) * size };
        Array::strided(span, element, &shape, &strides).map(Self).map_err(of_data)
    }
}

fn element_of(buffer: &PyUntypedBuffer) -> Option<Element> {
    use Element::*;
    let foreign: &[u8] = if cfg!(target_endian = "little") { b">!" } else { b"<" };
    let family: &[Element] = match ElementType::from_format(buffer.format()) {
        _ if foreign.contains(buffer.format().to_bytes().first()?) => &[],
        ElementType::Bool | ElementType::UnsignedInteger { .. } => &[U8, U16, U32, U64],
        ElementType::SignedInteger { .. } => &[I8, I16, I32, I64],
        ElementType::Float { .. } => &[F16, F32, F64],
        ElementType::Unknown => &[],
    };
    family.iter().copied().find(|it| it.bytes() == buffer.item_size())
}

/// A column, as `_tables.py` lends it.
#[derive(FromPyObject)]
enum Cells {
    Numbers(Lent),
    /// Places among the different texts.
    Coded(Lent, Vec<String>),
    Dates {
        #[pyo3(item)]
        seconds: Lent,
    },
}

impl From<Cells> for Series {
    fn from(cells: Cells) -> Self {
        match cells {
            Cells::Numbers(numbers) => Self::Numbers(numbers.0),
            Cells::Coded(codes, texts) => Self::Coded(codes.0, texts),
            Cells::Dates { seconds } => Self::Dates(seconds.0),
        }
    }
}

/// A data set in memory. It keeps its arrays alive.
#[pyclass(frozen, from_py_object, module = "shardwise._native")]
#[derive(Clone)]
pub struct Data(InMemory);

#[pymethods]
impl Data {
    #[staticmethod]
    fn images(train: (Lent, Lent), validation: Option<(Lent, Lent)>) -> Self {
        let arrays = |(Lent(images), Lent(labels))| (images, labels);
        Self(InMemory::Images { train: arrays(train), validation: validation.map(arrays) })
    }

    #[staticmethod]
    fn unlabelled_images(images: Lent) -> Self {
        Self(InMemory::UnlabelledImages(images.0))
    }

    #[staticmethod]
    fn tokens(tokens: Lent) -> Self {
        Self(InMemory::Tokens(tokens.0))
    }

    /// `target` is a name, the cells, and whether those are known to be classes.
    #[staticmethod]
    fn table(
        columns: Vec<Cells>,
        names: Option<Vec<String>>,
        target: Option<(String, Cells, bool)>,
    ) -> PyResult<Self> {
        let columns = columns.into_iter().map(Series::from);
        let mut frame = match names {
            Some(names) => Frame::new(names.into_iter().zip(columns)),
            None => Frame::unnamed(columns),
        };
        if let Some((name, cells, are_classes)) = target {
            let (cells, task) = (cells.into(), are_classes.then_some(TaskKind::Classify));
            frame = frame.and_then(|it| it.with_target(&name, cells, task));
        }
        frame.map(|it| Self(InMemory::Table(it))).map_err(of_data)
    }
}

/// Data as a call is given it.
#[derive(FromPyObject)]
#[expect(clippy::large_enum_variant, reason = "it lasts for one call")]
pub enum Given {
    Memory(Data),
    Path(PathBuf),
}

impl Given {
    /// As the two options of the library, of which one is a path.
    pub fn apart(given: Option<Self>) -> (Option<PathBuf>, Option<InMemory>) {
        match given {
            Some(Self::Memory(data)) => (None, Some(data.0)),
            Some(Self::Path(path)) => (Some(path), None),
            None => (None, None),
        }
    }
}

impl AsSource for Given {
    fn as_source(&self) -> Source<'_> {
        match self {
            Self::Memory(data) => Source::Memory(&data.0, InMemory::NAME),
            Self::Path(path) => Source::Path(path),
        }
    }
}
