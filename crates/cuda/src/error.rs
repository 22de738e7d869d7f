/// Why a GPU cannot do what was asked.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// A driver, a library or a GPU is missing or too old. The text says what to install.
    #[error("cannot use CUDA: {0}")]
    Unavailable(String),
    /// The driver refused memory.
    #[error("the GPU has no room for {0} more bytes; use a smaller batch or model")]
    Memory(usize),
    /// A kernel does not compile. The text is the compiler's.
    #[error("cannot compile a GPU kernel: {0}")]
    Compile(String),
    /// A library has no algorithm for the work that the text describes.
    #[error("{0}")]
    Unsupported(String),
    /// The other workers could not be reached.
    #[error(transparent)]
    Comm(#[from] shardwise_comm::Error),
    /// A call of the driver or of a library failed.
    #[error("{function} failed: {cause}")]
    #[non_exhaustive]
    Call {
        /// The foreign function.
        function: &'static str,
        /// What it reported.
        cause: String,
    },
}
