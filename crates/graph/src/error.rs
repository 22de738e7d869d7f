/// Why a graph cannot be finished: the first mistake made while building it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{op}{}: {cause}", if layer.is_empty() { String::new() } else { format!(" in layer `{layer}`") })]
#[non_exhaustive]
pub struct GraphError {
    /// The op or call that was refused.
    pub op: String,
    /// The layer being built, or empty outside any.
    pub layer: String,
    /// What was wrong, with the shapes involved.
    pub cause: String,
}

impl GraphError {
    /// A mistake that is in no one layer.
    #[doc(hidden)]
    pub fn new(op: &str, cause: String) -> Self {
        Self { op: op.into(), layer: String::new(), cause }
    }
}
