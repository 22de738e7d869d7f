//! Convolutional layers, with the parameters, initial values and file layouts of PyTorch's.

use shardwise_graph::{ConvOptions, Expr, Pair};

use crate::{Init, Layout, Net, Parameter};

/// The settings of [`Net::conv2d`] and its kin. The defaults are those of PyTorch's `Conv2d`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Conv {
    kernel: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
    /// The other settings of the op.
    options: ConvOptions,
    pads_by_half: bool,
    weight: Init,
    bias: Option<Init>,
}

impl Conv {
    /// A convolution with this kernel, stride 1, no padding and a bias.
    pub fn new(kernel: impl Into<Pair>) -> Self {
        Self {
            kernel: kernel.into().into(),
            dilation: [1; 2],
            groups: 1,
            options: ConvOptions::default(),
            pads_by_half: false,
            weight: Init::LayerDefault,
            bias: Some(Init::LayerDefault),
        }
    }

    /// Sets the distance between the kernel's positions.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// Sets the margin of zeros on each side. A transposed convolution cuts it off its result.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { options: self.options.padding(padding), pads_by_half: false, ..self }
    }

    /// Sets the margins above and to the left, and those below and to the right. A causal convolution
    /// of a sequence has `uneven_padding(kernel - 1, 0)`.
    pub fn uneven_padding(self, before: impl Into<Pair>, after: impl Into<Pair>) -> Self {
        Self { options: self.options.uneven_padding(before, after), pads_by_half: false, ..self }
    }

    /// Pads by half the dilated kernel, with which an odd kernel at stride 1 keeps the image's size.
    pub fn same_padding(self) -> Self {
        Self { pads_by_half: true, ..self }
    }

    /// Sets the distance between the kernel's taps.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { dilation: dilation.into().into(), ..self }
    }

    /// Divides the input's and the output's channels into this many groups, of which each sees only
    /// its own. With a group for each channel, the convolution is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Adds this many pixels at the end of a transposed convolution's result. It must be less than the
    /// stride or the dilation.
    pub fn output_padding(self, pixels: impl Into<Pair>) -> Self {
        Self { options: self.options.output_padding(pixels), ..self }
    }

    /// Sets how the weight starts.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// Sets how the bias starts.
    pub fn bias(self, bias: Init) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Leaves out the bias, as is usual before batch norm.
    pub fn no_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    fn options(&self) -> ConvOptions {
        let options = self.options.dilation(self.dilation).groups(self.groups);
        let half = |axis: usize| {
            self.kernel[axis].saturating_sub(1).saturating_mul(self.dilation[axis]).div_ceil(2)
        };
        if self.pads_by_half { options.padding([half(0), half(1)]) } else { options }
    }

    /// The layer whose weight is `[kernel.., channels[0] / groups, channels[1]]`, with this many `sides`.
    fn build(
        &self,
        net: &Net,
        x: &Expr,
        sides: usize,
        channels: [usize; 2],
        convolve: fn(&Expr, &Expr, ConvOptions) -> Expr,
    ) -> Expr {
        let groups = self.groups;
        if groups == 0 || channels.iter().any(|count| count % groups != 0) {
            let cause = format!("{groups} groups do not divide the channels {channels:?}");
            return net.graph().fail("conv", cause);
        }
        let shape = [&self.kernel[..sides], &[channels[0] / groups, channels[1]]].concat();
        let weight = Parameter::new("weight", shape, self.weight);
        let weight = net.declare(Parameter { layout: Layout::Convolution, ..weight });
        let y = convolve(x, &weight, self.options());
        net.add_bias(y, self.bias, weight.elements() / weight.channels())
    }
}

impl Net<'_> {
    /// Convolves images `[n, h, w, c]` into images with `channels` channels.
    pub fn conv2d(&self, name: impl AsRef<str>, x: &Expr, channels: usize, conv: Conv) -> Expr {
        self.layer(name, |net| conv.build(net, x, 2, [x.channels(), channels], Expr::conv2d_with))
    }

    /// Convolves sequences `[n, t, c]` into sequences with `channels` channels.
    pub fn conv1d(&self, name: impl AsRef<str>, x: &Expr, channels: usize, conv: Conv) -> Expr {
        self.layer(name, |net| conv.build(net, x, 1, [x.channels(), channels], Expr::conv1d))
    }

    /// PyTorch's `ConvTranspose2d`, which enlarges images by its stride. See [`Expr::conv_transpose2d`].
    pub fn conv_transpose2d(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        channels: usize,
        conv: Conv,
    ) -> Expr {
        self.layer(name, |net| {
            conv.build(net, x, 2, [channels, x.channels()], Expr::conv_transpose2d)
        })
    }

    /// PyTorch's `ConvTranspose1d`, for sequences `[n, t, c]`.
    pub fn conv_transpose1d(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        channels: usize,
        conv: Conv,
    ) -> Expr {
        self.layer(name, |net| {
            conv.build(net, x, 1, [channels, x.channels()], Expr::conv_transpose1d)
        })
    }
}
