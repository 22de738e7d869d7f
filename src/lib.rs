//! Trains neural networks by compiling the training step once and replaying it.
//!
//! There are three levels, each built on the next:
//!
//! - [`jobs`] does what the commands do, with checkpoints, metrics and a report.
//! - A [`Learner`] trains a model of your own, in a loop of your own. The model is a function of
//!   a [`Net`], written with the layers of [`nn`] and the arithmetic of [`Expr`].
//! - An [`engine::Engine`] compiles and runs any [`Graph`].
//!
//! Tensors are row-major, and images are channels-last: `[n, h, w, c]`.
//!
//! ```
//! use shardwise::nn::Optimizer;
//! use shardwise::{Expr, Input, Learner, LearnerOptions, Net, Reduction};
//!
//! fn forward(net: &Net, batch: usize) -> Expr {
//!     let hidden = net.linear("hidden", &net.graph().input("x", [batch, 2]), 16).tanh();
//!     let logits = net.linear("out", &hidden, 2);
//!     net.graph().output("probabilities", &logits.softmax());
//!     logits
//! }
//!
//! fn loss(net: &Net, logits: Expr) -> Expr {
//!     logits.cross_entropy(&net.graph().integer_input("y", [logits.shape()[0]]), Reduction::Mean)
//! }
//!
//! let (x, xor) = ([0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0], [0, 1, 1, 0]);
//! let mut learner = Learner::new(forward, loss, 4, LearnerOptions::new(Optimizer::adam(0.05), 200))?;
//! for _ in 0..200 {
//!     learner.step(4, &[("x", Input::F32(&x)), ("y", Input::I32(&xor))])?;
//! }
//! let outputs = learner.infer(1, &[("x", Input::F32(&[1.0, 0.0]))])?;
//! assert!(outputs.get("probabilities")?[1] > 0.9);
//! # Ok::<(), shardwise::Error>(())
//! ```

pub use shardwise_graph::{Expr, Graph, GraphError, Precision, Reduction};
pub use shardwise_nn::Net;
pub use shardwise_runtime::{Input, Outputs};
pub use shardwise_train::{Error, Learner, LearnerOptions, Profile, ProfileRow, Result};
#[doc(inline)]
pub use {shardwise_data as data, shardwise_nn as nn};

/// Compiles graphs and runs them on named inputs.
pub mod engine {
    pub use shardwise_runtime::{Engine, EngineError, EngineOptions, Isa, Plan, StepProfile};
}

/// What the commands do, as functions.
///
/// ```no_run
/// use shardwise::jobs::{self, TrainOptions};
///
/// let mut options = TrainOptions::default();
/// options.model = Some("resnet18".into());
/// options.dataset = Some("photos".into());
/// let summary = jobs::train(&options, &mut ())?;
/// println!("{:?}, in {}", summary.val_accuracy, summary.out.display());
/// # Ok::<(), shardwise::Error>(())
/// ```
pub mod jobs {
    pub use shardwise_train::{
        Benchmark, Evaluation, Event, Hardware, InferenceOptions, Metrics, Monitor, Overview,
        Prediction, Predictions, ResumeOptions, ScheduleKind, Summary, TrainOptions, bench,
        evaluate, predict, resume, train,
    };
}
