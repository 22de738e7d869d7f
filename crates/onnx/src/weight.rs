//! A weight, whose values are read only when it is written.

use std::io::{self, Write};

use crate::ElementType;
use crate::proto::TensorProto;

/// Rows that are transposed together, so that each cache line of a matrix is read once.
const BAND: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub name: String,
    /// Its shape in the graph.
    pub shape: Vec<usize>,
    /// Axis `i` in the file is axis `axes[i]` of that.
    pub axes: Vec<usize>,
}

impl Weight {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * size_of::<f32>()
    }

    /// Its message, without the values.
    pub fn to_proto(&self) -> TensorProto {
        TensorProto {
            dims: self.axes.iter().map(|&axis| self.shape[axis] as i64).collect(),
            data_type: ElementType::F32 as i32,
            name: self.name.clone(),
            ..Default::default()
        }
    }

    /// Writes `values`, which are in the graph's order, in the file's.
    pub fn write(&self, to: &mut dyn Write, values: &[f32]) -> io::Result<()> {
        if size_of_val(values) != self.bytes() {
            let (name, count, shape) = (&self.name, values.len(), &self.shape);
            return Err(io::Error::other(format!("`{name}` has {count} values, and is {shape:?}")));
        }
        let stride = |axis: usize| self.shape[axis + 1..].iter().product::<usize>();
        let (outer, length, step) = match self.axes.split_last() {
            Some((&last, outer)) => (outer, self.shape[last], stride(last)),
            None => (&[][..], 1, 1),
        };
        let starts = outer.iter().fold(vec![0], |starts, &axis| {
            let (size, stride) = (self.shape[axis], stride(axis));
            starts.iter().flat_map(|start| (0..size).map(move |at| start + at * stride)).collect()
        });
        let mut rows = Vec::new();
        for band in starts.chunks(BAND) {
            rows.resize(band.len() * length, [0; size_of::<f32>()]);
            for column in 0..length {
                for (row, start) in band.iter().enumerate() {
                    rows[row * length + column] = values[start + column * step].to_le_bytes();
                }
            }
            to.write_all(rows.as_flattened())?;
        }
        Ok(())
    }
}
