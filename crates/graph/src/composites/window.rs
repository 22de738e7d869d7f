//! The geometry that convolutions and pools share.

/// A size in height and width: `3` or `[1, 7]`. A sequence has only the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair([usize; 2]);

impl From<usize> for Pair {
    fn from(both: usize) -> Self {
        Self([both; 2])
    }
}

impl From<[usize; 2]> for Pair {
    fn from(pair: [usize; 2]) -> Self {
        Self(pair)
    }
}

impl From<Pair> for [usize; 2] {
    fn from(pair: Pair) -> Self {
        pair.0
    }
}

/// How a kernel slides over an image. Each pair is `[height, width]`.
///
/// Along an axis, tap `j` of window `i` lies on pixel `i · stride + j · dilation − padding before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The number of the kernel's taps.
    pub kernel: [usize; 2],
    /// The distance between its positions.
    pub stride: [usize; 2],
    /// The distance between its taps.
    pub dilation: [usize; 2],
    /// The margins before the first pixel, and those after the last.
    pub padding: [[usize; 2]; 2],
}

impl Window {
    /// A window whose taps touch, with the same margin on opposite sides.
    pub fn new(kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]) -> Self {
        Self { kernel, stride, dilation: [1; 2], padding: [padding; 2] }
    }

    /// The pixels along `axis` from the first tap to the last.
    pub fn extent(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilation[axis] + 1
    }

    /// The same window over a sequence, as an image that is one pixel wide.
    pub(super) fn along_height(self) -> Self {
        let Self { kernel, stride, dilation, padding } = self;
        Self {
            kernel: [kernel[0], 1],
            stride: [stride[0], 1],
            dilation: [dilation[0], 1],
            padding: padding.map(|margins| [margins[0], 0]),
        }
    }

    /// Refuses sizes that mean nothing, or with which the arithmetic on positions could overflow.
    pub(super) fn validate(&self) -> Result<(), String> {
        let Self { kernel, stride, dilation, padding: [before, after] } = *self;
        if kernel.contains(&0) || stride.contains(&0) {
            return Err(format!("kernel {kernel:?} and stride {stride:?} must be positive"));
        }
        if dilation.contains(&0) {
            return Err(format!("dilation {dilation:?} must be positive"));
        }
        within_side_limit(&[kernel, stride, dilation, before, after].concat())
    }

    /// The size of an image of `input` with its margins.
    pub(super) fn padded(&self, input: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| self.padding[0][axis] + input[axis] + self.padding[1][axis])
    }

    /// The number of positions on an image of size `input`.
    pub(super) fn positions(&self, input: [usize; 2]) -> Result<[usize; 2], String> {
        self.validate()?;
        within_side_limit(&input)?;
        let (padded, extent) = (self.padded(input), [0, 1].map(|axis| self.extent(axis)));
        let along =
            |axis: usize| Some(padded[axis].checked_sub(extent[axis])? / self.stride[axis] + 1);
        along(0).zip(along(1)).map(<[usize; 2]>::from).ok_or_else(|| {
            format!(
                "an image of {input:?}, padded to {padded:?}, is smaller than the kernel {extent:?}"
            )
        })
    }
}

/// Kernels keep tables along an image's sides, so these have a limit of their own.
pub(super) fn within_side_limit(sizes: &[usize]) -> Result<(), String> {
    const MAX_SIDE: usize = 1 << 20;
    match sizes.iter().find(|&&size| size > MAX_SIDE) {
        Some(size) => {
            Err(format!("{size} is past the limit of {MAX_SIDE} for a side, a stride or padding"))
        }
        None => Ok(()),
    }
}

impl crate::Expr {
    /// Applies an op on images to these sequences `[n, t, c]`, as images that are one pixel wide.
    pub(super) fn as_images(&self, op: &str, apply: impl FnOnce(&Self) -> Self) -> Self {
        if self.shape().len() != 3 {
            let cause = format!("needs sequences [n, t, c], not the shape {:?}", self.shape());
            return self.graph.fail(op, cause);
        }
        let images = apply(&self.unsqueeze(2));
        let [n, t, _, c] = images.shape()[..] else { return images };
        images.reshape([n, t, c])
    }
}
