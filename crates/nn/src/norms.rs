//! The norms that work within one sample, and so are the same in training and inference.

use shardwise_graph::Expr;

use crate::{Init, Net};

/// The settings of a layer, RMS or group norm, each of which also takes a plain epsilon. The defaults are
/// those of PyTorch's `LayerNorm`, `RMSNorm` and `GroupNorm`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Norm {
    epsilon: Option<f32>,
    weight: bool,
    bias: bool,
}

impl Default for Norm {
    fn default() -> Self {
        Self { epsilon: None, weight: true, bias: true }
    }
}

impl Norm {
    /// Sets what is added to the variance. The default is 1e-5, and [`f32::EPSILON`] for RMS norm.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// Leaves out the bias, which RMS norm never has.
    pub fn no_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// Leaves out both the weight and the bias.
    pub fn no_affine(self) -> Self {
        Self { weight: false, bias: false, ..self }
    }

    /// The weight and the bias for the channels of `x`.
    fn parameters(self, net: &Net, x: &Expr) -> [Option<Expr>; 2] {
        [(self.weight, "weight", Init::ONES), (self.bias, "bias", Init::ZEROS)]
            .map(|(has, name, init)| has.then(|| net.parameter(name, [x.channels()], init)))
    }
}

impl From<f32> for Norm {
    fn from(epsilon: f32) -> Self {
        Self::default().epsilon(epsilon)
    }
}

const EPSILON: f32 = 1e-5;

impl Net<'_> {
    /// Normalises each row over the last axis, with PyTorch's epsilon of 1e-5.
    pub fn layer_norm(&self, name: impl AsRef<str>, x: &Expr) -> Expr {
        self.layer_norm_with(name, x, Norm::default())
    }

    /// [`layer_norm`](Self::layer_norm) with another epsilon or other settings.
    pub fn layer_norm_with(&self, name: impl AsRef<str>, x: &Expr, norm: impl Into<Norm>) -> Expr {
        let norm = norm.into();
        self.layer(name, |net| {
            let [weight, bias] = norm.parameters(net, x);
            x.layer_norm_with(weight.as_ref(), bias.as_ref(), norm.epsilon.unwrap_or(EPSILON))
        })
    }

    /// Divides each row by the root of its mean square over the last axis, and applies a weight.
    pub fn rms_norm(&self, name: impl AsRef<str>, x: &Expr) -> Expr {
        self.rms_norm_with(name, x, Norm::default())
    }

    /// [`rms_norm`](Self::rms_norm) with another epsilon or other settings.
    pub fn rms_norm_with(&self, name: impl AsRef<str>, x: &Expr, norm: impl Into<Norm>) -> Expr {
        let norm = norm.into().no_bias();
        self.layer(name, |net| {
            let [weight, _] = norm.parameters(net, x);
            x.rms_norm(weight.as_ref(), norm.epsilon.unwrap_or(f32::EPSILON))
        })
    }

    /// Normalises each sample of images or sequences over each of `groups` runs of channels.
    pub fn group_norm(&self, name: impl AsRef<str>, x: &Expr, groups: usize) -> Expr {
        self.group_norm_with(name, x, groups, Norm::default())
    }

    /// [`group_norm`](Self::group_norm) with another epsilon or other settings.
    pub fn group_norm_with(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        groups: usize,
        norm: impl Into<Norm>,
    ) -> Expr {
        let norm = norm.into();
        self.layer(name, |net| {
            let [weight, bias] = norm.parameters(net, x);
            x.group_norm(groups, weight.as_ref(), bias.as_ref(), norm.epsilon.unwrap_or(EPSILON))
        })
    }
}
