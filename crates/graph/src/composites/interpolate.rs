//! Resizing images. Each new pixel is a weighted average of up to 2 × 2 old ones, so it is a
//! [`Pool`](super::Pool) whose regions have weights of their own.

use std::ops::Range;

use super::{Pair, PoolKind, Regions};
use crate::Expr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Nearest,
    NearestExact,
    Linear,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Size([usize; 2]),
    Scale([f64; 2]),
}

/// The settings of [`Expr::interpolate2d`]. As in PyTorch's `interpolate`, each new pixel is by default
/// a copy of the old one in which its top left corner lies.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Interpolation {
    target: Target,
    mode: Mode,
    align_corners: bool,
}

impl Interpolation {
    /// To this height and width.
    pub fn to_size(size: impl Into<Pair>) -> Self {
        Self { target: Target::Size(size.into().into()), mode: Mode::Nearest, align_corners: false }
    }

    /// To `factor` times each side, rounded down. The factor itself, and not the ratio of the sizes,
    /// then places the pixels.
    pub fn by_scale(factor: f64) -> Self {
        Self::by_scales([factor; 2])
    }

    /// As [`by_scale`](Self::by_scale), with a factor for the height and one for the width.
    pub fn by_scales(factors: [f64; 2]) -> Self {
        Self { target: Target::Scale(factors), ..Self::to_size(0) }
    }

    /// Copies the old pixel in which a new one's centre lies.
    pub fn nearest_exact(self) -> Self {
        Self { mode: Mode::NearestExact, ..self }
    }

    /// Blends the two nearest pixels along each side: linear in a sequence, and bilinear in an image.
    pub fn linear(self) -> Self {
        Self { mode: Mode::Linear, ..self }
    }

    /// For [`linear`](Self::linear): lines up the centres of the outermost pixels, and not their edges.
    pub fn align_corners(self) -> Self {
        Self { align_corners: true, ..self }
    }

    /// The new length of a side of `size` pixels. It is 0 for a factor that is negative or NaN.
    pub(super) fn length(&self, axis: usize, size: usize) -> usize {
        match self.target {
            Target::Size(sizes) => sizes[axis],
            Target::Scale(factors) => (size as f64 * factors[axis]) as usize,
        }
    }

    /// The old pixels that make the new one at `position`, and the share of the second, if there are two.
    pub(super) fn sources(&self, axis: usize, position: usize, size: usize) -> (Range<usize>, f32) {
        let (length, at) = (self.length(axis, size), position as f64);
        // Where the size stays, or doubles for plain copies, PyTorch ignores the factor.
        let takes_factor = match self.mode {
            Mode::Nearest => length != size && length != 2 * size,
            Mode::NearestExact => true,
            Mode::Linear => length != size,
        };
        let step = match self.target {
            _ if self.align_corners => (size - 1) as f64 / (length - 1).max(1) as f64,
            Target::Scale(factors) if takes_factor => 1.0 / factors[axis],
            _ => size as f64 / length as f64,
        };
        let source = match self.mode {
            // PyTorch works these out in f32, whose rounding decides where a pixel lies on an edge.
            Mode::Nearest => f64::from((at as f32 * step as f32).floor()),
            Mode::NearestExact => f64::from(((at + 0.5) as f32 * step as f32).floor()),
            Mode::Linear if self.align_corners => at * step,
            Mode::Linear => (at + 0.5) * step - 0.5,
        };
        let source = source.clamp(0.0, (size - 1) as f64);
        (source as usize..source.ceil() as usize + 1, source.fract() as f32)
    }
}

impl Expr {
    /// Resizes these images `[n, h, w, c]`.
    pub fn interpolate2d(&self, interpolation: Interpolation) -> Expr {
        if interpolation.align_corners && interpolation.mode != Mode::Linear {
            return self.graph.fail("interpolate", "only linear interpolation can align corners");
        }
        self.pool(PoolKind::Average, Regions::Interpolated(interpolation))
    }

    /// Resizes these sequences `[n, t, c]`.
    pub fn interpolate1d(&self, interpolation: Interpolation) -> Expr {
        let target = match interpolation.target {
            Target::Size([length, _]) => Target::Size([length, 1]),
            Target::Scale([factor, _]) => Target::Scale([factor, 1.0]),
        };
        let interpolation = Interpolation { target, ..interpolation };
        self.as_images("interpolate1d", |images| images.interpolate2d(interpolation))
    }
}
