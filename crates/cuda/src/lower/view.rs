//! Tensors with any strides: broadcast, permuted, or cut to a box.

use std::ops::Range;

use shardwise_graph::ops::Slice;

use crate::launch::{Instance, Tensor};

/// Elements of a tensor, seen in a shape of their own.
#[derive(Clone)]
pub(super) struct View {
    /// Its memory and type, with the offset of the view's first element.
    tensor: Tensor,
    /// Each axis's size, and the elements between neighbours along it.
    axes: Vec<(usize, usize)>,
}

impl View {
    pub fn whole(tensor: &Tensor) -> Self {
        let axes = tensor.shape.iter().copied().zip(tensor.strides()).collect();
        Self { tensor: tensor.clone(), axes }
    }

    /// `tensor` stretched to `shape`, by NumPy's rules.
    pub fn broadcast(tensor: &Tensor, shape: &[usize]) -> Self {
        let mut axes: Vec<_> = shape.iter().map(|&size| (size, 0)).collect();
        for (axis, own) in axes.iter_mut().rev().zip(Self::whole(tensor).axes.iter().rev()) {
            axis.1 = if own.0 == 1 { 0 } else { own.1 };
        }
        Self { tensor: tensor.clone(), axes }
    }

    /// `tensor` stretched to `shape` without its last axis, and then along that.
    pub fn by_row(tensor: &Tensor, shape: &[usize]) -> Self {
        let (&columns, rows) = shape.split_last().expect("a shape with rows has an axis");
        let mut view = Self::broadcast(tensor, rows);
        view.axes.push((columns, 0));
        view
    }

    /// The box that has these positions along each axis.
    pub fn within(tensor: &Tensor, ranges: &[Range<usize>]) -> Self {
        let ranges = ranges.iter().cloned().enumerate();
        ranges.fold(Self::whole(tensor), |view, (axis, range)| {
            view.slice(&Slice { axis, range, step: 1 })
        })
    }

    pub fn slice(mut self, Slice { axis, range, step }: &Slice) -> Self {
        let stride = self.axes[*axis].1;
        self.tensor.offset += range.start * stride * self.tensor.dtype.size();
        self.axes[*axis] = (range.len().div_ceil(*step), stride * step);
        self
    }

    pub fn permute(self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis]).collect(), ..self }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|&(size, _)| size).collect()
    }

    /// From its first element to its last, as one row.
    pub fn extent(&self) -> Tensor {
        let length = 1 + self.axes.iter().map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        Tensor { shape: vec![length], pitch: length, ..self.tensor.clone() }
    }

    /// Whether several columns are one element.
    pub fn repeats_along_rows(&self) -> bool {
        matches!(self.axes.last(), Some((2.., 0)))
    }

    /// Whether all rows are the same elements.
    pub fn repeats_down_columns(&self) -> bool {
        self.row_axes().iter().all(|&(_, stride)| stride == 0)
    }

    /// Whether a thread can move `lanes` neighbouring columns at once.
    pub fn takes(&self, lanes: usize) -> bool {
        let size = self.tensor.dtype.size();
        let is_aligned = |bytes: usize| bytes.is_multiple_of((lanes * size).min(16));
        let rows_are_aligned = is_aligned(self.tensor.offset)
            && self.row_axes().iter().all(|(_, stride)| is_aligned(stride * size));
        self.repeats_along_rows() || (self.column_stride() == 1 && rows_are_aligned)
    }

    /// The kernels' `Strided`, named by its arguments. `access` adds the pointer.
    pub fn strided(&self, access: fn(Instance, &Tensor) -> Instance) -> Instance {
        let (sizes, strides): (Vec<_>, Vec<_>) = self.row_axes().into_iter().unzip();
        let instance = Instance::new(format!("{}, {}", self.tensor.element(), sizes.len()));
        access(instance, &self.extent())
            .integers([self.column_stride()])
            .integers(sizes)
            .integers(strides)
    }

    fn column_stride(&self) -> usize {
        self.axes.last().map_or(0, |&(_, stride)| stride)
    }

    /// The axes before the last, in as few as will do. Each costs a kernel a division.
    fn row_axes(&self) -> Vec<(usize, usize)> {
        let mut rows = self.clone();
        rows.axes.pop();
        merge_axes(&mut [&mut rows]);
        rows.axes
    }
}

/// In views of one shape, drops axes of size 1, and merges neighbours that every view steps through
/// evenly. At least one axis is left.
pub(super) fn merge_axes(views: &mut [&mut View]) {
    for axis in (0..views[0].axes.len()).rev() {
        let continues = |view: &&mut View| {
            view.axes.get(axis + 1).is_some_and(|(size, stride)| view.axes[axis].1 == size * stride)
        };
        if views[0].axes[axis].0 == 1 || views.iter().all(continues) {
            for view in views.iter_mut() {
                let (size, _) = view.axes.remove(axis);
                view.axes.get_mut(axis).into_iter().for_each(|inner| inner.0 *= size);
            }
        }
    }
    views.iter_mut().filter(|view| view.axes.is_empty()).for_each(|view| view.axes.push((1, 0)));
}
