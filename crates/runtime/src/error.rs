use shardwise_cpu::CpuError;
use shardwise_cuda::CudaError;
use shardwise_graph::GraphError;

/// Why an [`Engine`](crate::Engine) refused a call. A refused run changes no state, but one that
/// loses another worker or computes a bad index may have changed some.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// A mistake was made while building the graph.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// The CPU cannot do what was asked.
    #[error(transparent)]
    Cpu(#[from] CpuError),
    /// The GPU cannot do what was asked, or there is none.
    #[error(transparent)]
    Cuda(CudaError),
    /// Another worker has failed, or does something else.
    #[error(transparent)]
    Comm(#[from] shardwise_comm::Error),
    /// The plan is for another kind of device.
    #[error("this plan was compiled for another kind of device; compile its graph again")]
    ForeignPlan,
    /// An input is missing, unknown, or has the wrong size or values.
    #[error("input `{name}`: {cause}")]
    #[non_exhaustive]
    Input {
        /// The input's name.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// An index that the graph has computed is out of range. The run has read zeros for it and ended, and
    /// has skipped the optimiser's step.
    #[error("{op}{}: index {index} is outside 0..{limit}", if layer.is_empty() { String::new() } else { format!(" in layer `{layer}`") })]
    #[non_exhaustive]
    Index {
        /// The call that uses the index.
        op: String,
        /// Its layer, or empty outside any.
        layer: String,
        /// The lowest index if any is negative, and else the highest. Past 2²⁴ it is rounded.
        index: i32,
        /// The number of valid indices.
        limit: usize,
    },
    /// The plan has no output of that name.
    #[error("there is no output `{name}`; the outputs are {known:?}")]
    #[non_exhaustive]
    Output {
        /// The name asked for.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
    /// A state is used with another shape or type than it has.
    #[error("state `{name}`: {cause}")]
    #[non_exhaustive]
    State {
        /// The state's name.
        name: String,
        /// The sizes that disagree.
        cause: String,
    },
}

impl From<CudaError> for EngineError {
    fn from(error: CudaError) -> Self {
        match error {
            CudaError::Comm(cause) => Self::Comm(cause),
            other => Self::Cuda(other),
        }
    }
}
