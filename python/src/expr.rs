//! The library's expressions. Each method is the one of that name there, with its options as arguments.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardwise::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, Interpolation, PoolOptions, Reduction,
};
use shardwise_graph::ops::Share;

use crate::graph::{Graph, dtype_named, name_of};

type Pair = [usize; 2];

#[pyclass(frozen, module = "shardwise._native")]
pub struct Expr {
    pub graph: Graph,
    pub expr: shardwise::Expr,
}

impl Expr {
    fn then(&self, build: impl FnOnce(&shardwise::Expr) -> shardwise::Expr) -> PyResult<Self> {
        self.graph.record(|_| build(&self.expr))
    }
}

fn optional(given: Option<&Expr>) -> Option<&shardwise::Expr> {
    given.map(|it| &it.expr)
}

fn unknown(kind: &str, name: &str) -> PyErr {
    PyValueError::new_err(format!("there is no {kind} `{name}`"))
}

macro_rules! functions {
    ($name:expr, $x:expr, $others:expr; $($unary:ident)*; $($binary:ident)*) => {
        match ($name, $others) {
            $((stringify!($unary), []) => Some($x.$unary()),)*
            $((stringify!($binary), [other]) => Some($x.$binary(&other.expr)),)*
            ("select", [yes, no]) => Some($x.select(&yes.expr, &no.expr)),
            _ => None,
        }
    };
}

#[pymethods]
impl Expr {
    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.expr.shape()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        name_of(self.expr.dtype())
    }

    /// Any method or operator whose only arguments are other expressions.
    #[pyo3(signature = (name, *others))]
    fn apply(&self, name: &str, others: Vec<PyRef<'_, Self>>) -> PyResult<Self> {
        use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Rem, Sub};
        let result = self.graph.attempt(|_| {
            functions!(name, &self.expr, &others[..];
                abs cos detach erf exp exp_m1 floor gelu gelu_erf hardsigmoid hardswish log log_1p mish neg not
                relu relu6 rsqrt sigmoid silu sin softplus sqrt sum sum_of_squares tanh;
                add bitand bitor div equal floor_div greater greater_equal less less_equal lookup matmul maximum
                minimum mul not_equal pow rem sub)
        })?;
        result.map(|it| self.graph.wrap(it)).ok_or_else(|| unknown("function", name))
    }

    fn cast(&self, dtype: &str) -> PyResult<Self> {
        let dtype = dtype_named(dtype)?;
        self.then(|x| x.cast(dtype))
    }

    fn powf(&self, exponent: f32) -> PyResult<Self> {
        self.then(|x| x.powf(exponent))
    }

    fn reshape(&self, shape: Vec<usize>) -> PyResult<Self> {
        self.then(|x| x.reshape(shape))
    }

    fn broadcast_to(&self, shape: Vec<usize>) -> PyResult<Self> {
        self.then(|x| x.broadcast_to(shape))
    }

    fn permute(&self, order: Vec<usize>) -> PyResult<Self> {
        self.then(|x| x.permute(order))
    }

    fn slice(&self, axis: usize, start: usize, end: usize, step: usize) -> PyResult<Self> {
        self.then(|x| x.slice_by(axis, start..end, step))
    }

    fn pad(&self, axis: usize, margins: Pair, value: f32) -> PyResult<Self> {
        self.then(|x| x.pad(axis, margins, value))
    }

    fn sum_over(&self, axes: Vec<usize>) -> PyResult<Self> {
        self.then(|x| x.sum_over(&axes))
    }

    fn max_over(&self, axes: Vec<usize>) -> PyResult<Self> {
        self.then(|x| x.max_over(&axes))
    }

    fn argmax(&self, axis: usize) -> PyResult<Self> {
        self.then(|x| x.argmax(axis))
    }

    fn cumsum(&self, axis: usize) -> PyResult<Self> {
        self.then(|x| x.cumsum(axis))
    }

    fn index_select(&self, axis: usize, ids: &Self) -> PyResult<Self> {
        self.then(|x| x.index_select(axis, &ids.expr))
    }

    fn gather(&self, axis: usize, ids: &Self) -> PyResult<Self> {
        self.then(|x| x.gather(axis, &ids.expr))
    }

    fn scatter_add(&self, axis: usize, ids: &Self, values: &Self) -> PyResult<Self> {
        self.then(|x| x.scatter_add(axis, &ids.expr, &values.expr))
    }

    fn dropout(&self, probability: f32, counter: &Self) -> PyResult<Self> {
        self.then(|x| x.dropout(probability, &counter.expr))
    }

    /// It is transposed if it has an `output_padding`.
    fn conv2d(
        &self,
        weight: &Self,
        stride: Pair,
        padding: [Pair; 2],
        dilation: Pair,
        groups: usize,
        output_padding: Option<Pair>,
    ) -> PyResult<Self> {
        let options = ConvOptions::default().stride(stride).uneven_padding(padding[0], padding[1]);
        let options = options.dilation(dilation).groups(groups);
        self.then(|x| match output_padding {
            None => x.conv2d_with(&weight.expr, options),
            Some(pixels) => x.conv_transpose2d(&weight.expr, options.output_padding(pixels)),
        })
    }

    /// `kind` is `max`, `average` or `average without padding`.
    fn pool2d(
        &self,
        kind: &str,
        kernel: Pair,
        stride: Pair,
        padding: Pair,
        ceil_mode: bool,
    ) -> PyResult<Self> {
        let options = PoolOptions::new(kernel).stride(stride).padding(padding);
        let options = if ceil_mode { options.ceil_mode() } else { options };
        match kind {
            "max" => self.then(|x| x.max_pool2d_with(options)),
            "average" => self.then(|x| x.avg_pool2d_with(options)),
            "average without padding" => {
                self.then(|x| x.avg_pool2d_with(options.exclude_padding()))
            }
            _ => Err(unknown("pool", kind)),
        }
    }

    fn adaptive_avg_pool2d(&self, size: Pair) -> PyResult<Self> {
        self.then(|x| x.adaptive_avg_pool2d(size))
    }

    /// `mode` is `nearest`, `nearest exact`, `linear` or `linear to corners`.
    fn interpolate2d(&self, mode: &str, size: Pair, scales: Option<[f64; 2]>) -> PyResult<Self> {
        let target = scales.map_or(Interpolation::to_size(size), Interpolation::by_scales);
        let interpolation = match mode {
            "nearest" => target,
            "nearest exact" => target.nearest_exact(),
            "linear" => target.linear(),
            "linear to corners" => target.linear().align_corners(),
            _ => return Err(unknown("interpolation", mode)),
        };
        self.then(|x| x.interpolate2d(interpolation))
    }

    /// `heads` are those of the queries and those of the keys.
    fn attention(
        &self,
        keys_and_values: [PyRef<'_, Self>; 2],
        heads: Pair,
        scale: f32,
        causal: bool,
        mask: Option<&Self>,
        dropout: Option<(f32, PyRef<'_, Self>)>,
    ) -> PyResult<Self> {
        let mut options = AttentionOptions::new(heads[0]).key_heads(heads[1]).scale(scale);
        if causal {
            options = options.causal();
        }
        if let Some(mask) = mask {
            options = options.mask(&mask.expr);
        }
        if let Some((probability, counter)) = dropout {
            options = options.dropout(probability, &counter.expr);
        }
        let [keys, values] = keys_and_values;
        self.then(|x| x.attention(&keys.expr, &values.expr, options))
    }

    fn softmax(&self, axis: usize, log: bool) -> PyResult<Self> {
        self.then(|x| if log { x.log_softmax_along(axis) } else { x.softmax_along(axis) })
    }

    fn layer_norm(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        epsilon: f32,
    ) -> PyResult<Self> {
        self.then(|x| x.layer_norm_with(optional(weight), optional(bias), epsilon))
    }

    fn rms_norm(&self, weight: Option<&Self>, epsilon: f32) -> PyResult<Self> {
        self.then(|x| x.rms_norm(optional(weight), epsilon))
    }

    fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        epsilon: f32,
    ) -> PyResult<Self> {
        self.then(|x| x.group_norm(groups, optional(weight), optional(bias), epsilon))
    }

    fn moments(&self) -> PyResult<(Self, Self)> {
        let (mean, variance) = self.graph.attempt(|_| self.expr.moments())?;
        Ok((self.graph.wrap(mean), self.graph.wrap(variance)))
    }

    fn normalize(&self, mean: &Self, scale: &Self, shift: &Self) -> PyResult<Self> {
        self.then(|x| x.normalize(&mean.expr, &scale.expr, &shift.expr))
    }

    /// `reduction` is `none`, `mean` or `sum`.
    fn cross_entropy(
        &self,
        targets: &Self,
        reduction: &str,
        ignored: Option<i32>,
        class_weights: Option<&Self>,
        smoothing: f32,
    ) -> PyResult<Self> {
        let reduction = match reduction {
            "none" => Reduction::None,
            "mean" => Reduction::Mean,
            "sum" => Reduction::Sum,
            _ => return Err(unknown("reduction", reduction)),
        };
        let options = CrossEntropyOptions::default()
            .reduction(reduction)
            .ignore(ignored)
            .smoothing(smoothing);
        let options =
            optional(class_weights).into_iter().fold(options, CrossEntropyOptions::class_weights);
        self.then(|x| x.cross_entropy_with(&targets.expr, options))
    }

    /// This gradient once the workers have summed it with compression. The state `feedback` keeps what that
    /// leaves out.
    fn compressed(&self, feedback: String) -> PyResult<Self> {
        self.then(|x| x.share(Share { sums: false, feedback: Some(feedback) }))
    }
}
