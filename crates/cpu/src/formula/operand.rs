//! Moves blocks between tensors of any type and strides, and lines.

use std::ops::Range;

use shardwise_graph::DType;

use super::UNIT;
use crate::Tensor;
use crate::simd::{Element, Simd};
use crate::tensor::Matrix;

/// A tensor, with its stride along each axis of the shape that a formula runs over.
#[derive(Clone)]
pub(super) struct View {
    pub matrix: Matrix,
    pub strides: Vec<usize>,
}

impl View {
    pub fn of(tensor: &Tensor) -> Self {
        Self { matrix: tensor.matrix(), strides: tensor.strides() }
    }

    /// `tensor` as it broadcasts to a shape with `rank` axes.
    pub fn broadcast(tensor: &Tensor, rank: usize) -> Self {
        let own = tensor.strides().into_iter().zip(&tensor.ty.shape);
        let mut strides = vec![0; rank - tensor.ty.shape.len()];
        strides.extend(own.map(|(stride, &size)| if size == 1 { 0 } else { stride }));
        Self { matrix: tensor.matrix(), strides }
    }

    /// `tensor` as it broadcasts to all axes but the last of `rank`, and then along that.
    pub fn by_row(tensor: &Tensor, rank: usize) -> Self {
        let mut view = Self::broadcast(tensor, rank - 1);
        view.strides.push(0);
        view
    }

    /// Every `step`th position of `axis`, from `start` on.
    pub fn slice(mut self, axis: usize, start: usize, step: usize) -> Self {
        self.matrix = self.matrix.from(0, start * self.strides[axis]);
        self.strides[axis] *= step;
        self
    }
}

/// Some rows and columns of a formula's shape.
pub(super) struct Block<'a> {
    pub rows: BlockRows<'a>,
    pub columns: Range<usize>,
    /// The distance between its rows in a line.
    pub pitch: usize,
}

#[derive(Clone)]
pub(super) enum BlockRows<'a> {
    Run(Range<usize>),
    Listed(&'a [usize]),
}

impl Block<'_> {
    #[inline(always)]
    pub fn row_count(&self) -> usize {
        match &self.rows {
            BlockRows::Run(rows) => rows.len(),
            BlockRows::Listed(rows) => rows.len(),
        }
    }

    /// The same rows as one column, for the terms that have one value for each.
    #[inline(always)]
    pub fn one_column(&self) -> Self {
        Self { rows: self.rows.clone(), columns: 0..1, pitch: 1 }
    }
}

/// A [`View`] as rows and columns.
pub(super) struct Operand {
    pub matrix: Matrix,
    /// The size and the stride of each axis before the columns, innermost first. Those that the tensor
    /// steps through evenly are merged, so there is mostly just one.
    row_axes: Vec<[usize; 2]>,
    column_stride: usize,
}

impl Operand {
    pub fn new(View { matrix, strides }: &View, shape: &[usize]) -> Self {
        let mut axes = shape.iter().zip(strides).rev();
        let column_stride = axes.next().map_or(0, |(_, &stride)| stride);
        let mut row_axes = Vec::<[usize; 2]>::new();
        for (&size, &stride) in axes.filter(|(size, _)| **size > 1) {
            match row_axes.last_mut() {
                Some([inner, step]) if *inner * *step == stride => *inner *= size,
                _ => row_axes.push([size, stride]),
            }
        }
        if row_axes.is_empty() {
            row_axes.push([1, 0]);
        }
        Self { matrix: *matrix, row_axes, column_stride }
    }

    /// Whether it is the same in all columns of a row.
    pub fn is_per_row(&self) -> bool {
        self.column_stride == 0
    }

    /// The element at which `row` starts.
    #[inline(always)]
    fn row_start(&self, mut row: usize) -> usize {
        let (&[_, outermost], inner) = self.row_axes.split_last().expect("there is an axis");
        let mut start = 0;
        for &[size, stride] in inner {
            (start, row) = (start + row % size * stride, row / size);
        }
        start + row * outermost
    }

    /// Calls `visit` with each row's offset in a line, and the element at which the block starts there.
    #[inline(always)]
    fn for_each_row(&self, block: &Block, mut visit: impl FnMut(usize, usize)) {
        let (column, [size, stride]) = (block.columns.start * self.column_stride, self.row_axes[0]);
        // Along the innermost axis the next row is one stride on, which saves the divisions.
        let (mut start, mut rows_ahead) = (0, 0);
        for index in 0..block.row_count() {
            (start, rows_ahead) = match &block.rows {
                BlockRows::Listed(rows) => (self.row_start(rows[index]), 0),
                BlockRows::Run(_) if rows_ahead > 0 => (start + stride, rows_ahead - 1),
                BlockRows::Run(rows) => {
                    let row = rows.start + index;
                    let along = if row < size { row } else { row % size };
                    (self.row_start(row), size - 1 - along)
                }
            };
            visit(index * block.pitch, start + column);
        }
    }

    /// The element at which the block starts, if it lies in the tensor just as in a line.
    #[inline(always)]
    fn unbroken(&self, block: &Block) -> Option<usize> {
        let BlockRows::Run(rows) = &block.rows else { return None };
        let width = block.columns.len();
        let rows_follow = matches!(self.row_axes[..], [[_, stride]] if stride == width);
        let fits = (self.column_stride == 1 || width == 1)
            && block.pitch == width
            && (rows.len() == 1 || rows_follow);
        fits.then(|| self.row_start(rows.start) + block.columns.start * self.column_stride)
    }

    /// The block's own memory, if that can serve as a line.
    #[inline(always)]
    pub fn as_line(&self, block: &Block) -> Option<*mut f32> {
        let is_whole = (block.row_count() * block.pitch).is_multiple_of(UNIT);
        let fits = is_whole && matches!(self.matrix.dtype, DType::F32 | DType::I32);
        Some(self.matrix.at(0, self.unbroken(block).filter(|_| fits)?))
    }

    /// Where `column` of the first of `rows` lies, and the distance to the next row, if the elements are
    /// words that lie side by side, in evenly spaced rows. `rows` is ascending, and not empty.
    #[inline(always)]
    pub fn as_tile(&self, rows: &[usize], column: usize) -> Option<(*mut f32, usize)> {
        if self.column_stride != 1 || !matches!(self.matrix.dtype, DType::F32 | DType::I32) {
            return None;
        }
        let (first, span) = (rows[0], rows[rows.len() - 1] + 1 - rows[0]);
        let [size, stride] = self.row_axes[0];
        let is_even = (stride == 0 || span == rows.len())
            && (self.row_axes.len() == 1 || first % size + span <= size);
        is_even.then(|| (self.matrix.at(0, self.row_start(first) + column), stride))
    }

    /// Calls `visit` with the offset in a line, the first element and the length of each run of the block.
    #[inline(always)]
    fn for_each_run(&self, block: &Block, mut visit: impl FnMut(usize, usize, usize)) {
        let (width, all) = (block.columns.len(), block.row_count() * block.pitch);
        match self.unbroken(block) {
            Some(start) => visit(0, start, all),
            None => self.for_each_row(
                block,
                #[inline(always)]
                |offset, start| visit(offset, start, width),
            ),
        }
    }

    /// Copies `block` to `line`, and may write up to a vector past each row, in the order of rows.
    ///
    /// # Safety
    /// The block lies in the shape that the operand was made for, whose tensor is alive, and the line has
    /// room for the block and one more unit.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, s: S, block: &Block, line: *mut f32) {
        let stride = if block.columns.len() == 1 { 1 } else { self.column_stride };
        with_word!(self.matrix.dtype, E => self.for_each_run(block, #[inline(always)] |offset, start, length| {
            let (from, to) = (self.matrix.at::<E>(0, start), line.wrapping_add(offset));
            // SAFETY: a run lies in the block, so both ends are covered by this function's conditions.
            unsafe {
                if stride != 1 || length < S::LANES / 2 {
                    return (0..length).for_each(|i| *to.add(i) = (*from.add(i * stride)).widen());
                }
                let whole = length - length % S::LANES;
                for i in (0..whole).step_by(S::LANES) {
                    s.store(to.add(i), E::load(s, from.add(i), S::LANES), S::LANES);
                }
                if whole < length {
                    s.store(to.add(whole), E::load(s, from.add(whole), length - whole), S::LANES);
                }
            }
        }))
    }

    /// Copies `line` to `block`.
    ///
    /// # Safety
    /// As for [`load`](Self::load), and no other thread uses those elements of the tensor.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, s: S, block: &Block, line: *const f32) {
        let stride = if block.columns.len() == 1 { 1 } else { self.column_stride };
        with_word!(self.matrix.dtype, E => self.for_each_run(block, #[inline(always)] |offset, start, length| {
            let (from, to) = (line.wrapping_add(offset), self.matrix.at::<E>(0, start));
            // SAFETY: a run lies in the block, whose elements no other thread uses. The line may be
            // a tensor's own memory, so nothing past it is read.
            unsafe {
                if stride != 1 || length < S::LANES / 2 {
                    return (0..length).for_each(|i| *to.add(i * stride) = E::narrow(*from.add(i)));
                }
                let whole = length - length % S::LANES;
                for i in (0..whole).step_by(S::LANES) {
                    E::store(s, to.add(i), s.load(from.add(i), S::LANES), S::LANES);
                }
                if whole < length {
                    E::store(s, to.add(whole), s.load(from.add(whole), length - whole), length - whole);
                }
            }
        }))
    }
}
