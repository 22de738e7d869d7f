use shardwise_graph::{GraphError, Node};

/// Why a forward pass cannot be written as ONNX.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The model has a mistake in it.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// An op, or this form of it, has no rule.
    #[error("{0} has no counterpart in ONNX")]
    NoRule(String),
    /// The recordings at several sizes do not fit one graph.
    #[error("{0} changes with the batch size or the length in a way that ONNX cannot follow")]
    NotFree(String),
    /// The pass reads an input that nothing feeds.
    #[error("nothing is given for the input `{0}`")]
    MissingInput(String),
}

impl Error {
    pub(crate) fn no_rule(node: &Node) -> Self {
        Self::NoRule(describe(node))
    }

    pub(crate) fn not_free(node: &Node) -> Self {
        Self::NotFree(describe(node))
    }
}

fn describe(node: &Node) -> String {
    match &*node.origin.layer {
        "" => format!("`{}`", node.op.name()),
        layer => format!("`{}` in the layer `{layer}`", node.op.name()),
    }
}
