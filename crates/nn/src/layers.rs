//! The layers that hold parameters or depend on the [`Mode`]. The others (ReLU, pooling, concat,
//! flatten) are methods of [`Expr`].

use shardwise_graph::Expr;

use crate::parameter::Tuning;
use crate::{Init, Layout, Mode, Net, Parameter, StepInputs};

/// The settings of [`Net::linear`], which also takes a plain number of outputs. The defaults are
/// those of PyTorch's `Linear`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Linear {
    outputs: usize,
    weight: Init,
    bias: Option<Init>,
    inputs_first: bool,
}

impl Linear {
    /// A layer with this many outputs and a bias.
    pub fn new(outputs: usize) -> Self {
        let (weight, bias) = (Init::LayerDefault, Some(Init::LayerDefault));
        Self { outputs, weight, bias, inputs_first: false }
    }

    /// Keeps the weight as `[in, out]`, as transformers' `Conv1D` does, and starts it as `weight`.
    pub fn inputs_first(self, weight: Init) -> Self {
        Self { weight, inputs_first: true, ..self }
    }

    /// Sets how the weight starts.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// Sets how the bias starts.
    pub fn bias(self, bias: Init) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Leaves out the bias.
    pub fn no_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl From<usize> for Linear {
    fn from(outputs: usize) -> Self {
        Self::new(outputs)
    }
}

/// The settings of [`Net::batch_norm_with`]. The defaults are those of PyTorch's `BatchNorm2d`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct BatchNorm {
    epsilon: f32,
    momentum: f32,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self { epsilon: 1e-5, momentum: 0.1 }
    }
}

impl BatchNorm {
    /// Sets what is added to the variance.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the share of each batch in the running statistics.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }
}

impl Net<'_> {
    /// A fully connected layer over the last axis. Its weight is `[out, in]` by default.
    pub fn linear(&self, name: impl AsRef<str>, x: &Expr, linear: impl Into<Linear>) -> Expr {
        let Linear { outputs, weight, bias, inputs_first } = linear.into();
        self.layer(name, |net| {
            let shape =
                if inputs_first { [x.channels(), outputs] } else { [outputs, x.channels()] };
            let lora = net.adaptation.lora_of(&net.full_name("weight"));
            let tuning =
                lora.map_or(Tuning::Unchanged, |lora| Tuning::Adapted { lora, inputs_first });
            let weight =
                net.declare(Parameter { tuning, ..Parameter::new("weight", shape, weight) });
            let y = x.matmul(&if inputs_first { weight } else { weight.transpose() });
            let y = net.add_bias(y, bias, x.channels());
            lora.into_iter().fold(y, |y, lora| y + lora.apply(net, x, outputs))
        })
    }

    /// Normalises each channel (the last axis) of images or rows. As in PyTorch, it is a mistake to
    /// train it on one value in each channel.
    pub fn batch_norm(&self, name: impl AsRef<str>, x: &Expr) -> Expr {
        self.batch_norm_with(name, x, BatchNorm::default())
    }

    /// [`batch_norm`](Self::batch_norm) with other settings.
    pub fn batch_norm_with(&self, name: impl AsRef<str>, x: &Expr, norm: BatchNorm) -> Expr {
        self.layer(name, |net| {
            if !(norm.epsilon > 0.0 && (0.0..=1.0).contains(&norm.momentum)) {
                let cause = format!("needs a positive epsilon and a momentum in [0, 1]: {norm:?}");
                return net.graph().fail("batch_norm", cause);
            }
            let (channels, values) = ([x.channels()], x.elements() / x.channels());
            if net.mode() == Mode::Training && values == 1 {
                let cause = format!(
                    "{:?} has one value in each channel, so nothing can be learnt from it; train on \
                     a larger batch, or on larger images",
                    x.shape()
                );
                return net.graph().fail("batch_norm", cause);
            }
            let weight = net.parameter("weight", channels, Init::ONES);
            let bias = net.parameter("bias", channels, Init::ZEROS);
            let running_mean = net.buffer("running_mean", channels, Init::ZEROS);
            let running_variance = net.buffer("running_var", channels, Init::ONES);
            let batches = Parameter::buffer("num_batches_tracked", [], Init::ZEROS);
            net.declare(Parameter { layout: Layout::Counter, ..batches });

            let (mean, variance) = match net.mode() {
                Mode::Training => x.moments(),
                Mode::Inference => (running_mean, running_variance),
            };
            let y = x.normalize(&mean, &(weight * (&variance + norm.epsilon).rsqrt()), &bias);
            if net.mode() == Mode::Training {
                net.track_statistics(&mean, &variance, values, norm.momentum);
            }
            y
        })
    }

    /// In training, zeroes each element with `probability` and scales up the others. The draws
    /// follow from the seed and the step in [`StepInputs`].
    pub fn dropout(&self, x: &Expr, probability: f32) -> Expr {
        if probability == 0.0 || self.mode() == Mode::Inference {
            return x.clone();
        }
        x.dropout(probability, &StepInputs::random_counter(self.graph()))
    }

    pub(crate) fn add_bias(&self, y: Expr, bias: Option<Init>, fan_in: usize) -> Expr {
        match bias {
            Some(init) => &y + self.parameter("bias", [y.channels()], init.for_bias(fan_in)),
            None => y,
        }
    }

    fn track_statistics(&self, mean: &Expr, variance: &Expr, values: usize, momentum: f32) {
        self.update_buffer("running_mean", |old| old * (1.0 - momentum) + mean * momentum);
        // The running variance is the unbiased one.
        let share = momentum * (values as f32 / values.saturating_sub(1) as f32);
        self.update_buffer("running_var", |old| old * (1.0 - momentum) + variance * share);
        self.update_buffer("num_batches_tracked", |old| old + 1.0);
    }
}
