//! From the library's errors to Python's exceptions.

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::{PyErr, create_exception, import_exception};
use shardwise::engine::EngineError;
use shardwise::{comm, data};
use shardwise_cuda::CudaError;

create_exception!(shardwise, Error, PyException, "A job has failed. The message says why.");
create_exception!(
    shardwise,
    CommunicationError,
    Error,
    "Another rank has died, hangs or disagrees."
);

create_exception!(shardwise, GraphError, Error, "A graph cannot say what was asked of it.");

// It has two bases, which a native class cannot.
import_exception!(shardwise._errors, DataError);

pub fn of_job(error: shardwise::Error) -> PyErr {
    match error {
        shardwise::Error::Usage(mistake) => PyValueError::new_err(mistake),
        shardwise::Error::Comm(cause) => of_comm(cause),
        shardwise::Error::Data(cause) => of_data(cause),
        other => Error::new_err(other.to_string()),
    }
}

pub fn of_graph(error: shardwise::GraphError) -> PyErr {
    GraphError::new_err(error.to_string())
}

pub fn of_engine(error: EngineError) -> PyErr {
    match error {
        EngineError::Graph(cause) => of_graph(cause),
        EngineError::Comm(cause) => of_comm(cause),
        other => Error::new_err(other.to_string()),
    }
}

pub fn of_data(error: data::Error) -> PyErr {
    match error {
        data::Error::Thread(_) => Error::new_err(error.to_string()),
        _ => DataError::new_err(error.to_string()),
    }
}

pub fn of_comm(error: comm::Error) -> PyErr {
    match error {
        comm::Error::Invalid(mistake) => PyValueError::new_err(mistake),
        other => CommunicationError::new_err(other.to_string()),
    }
}

pub fn of_gpu(error: CudaError) -> PyErr {
    match error {
        CudaError::Comm(cause) => of_comm(cause),
        CudaError::Call { function: "NCCL", .. } => CommunicationError::new_err(error.to_string()),
        other => Error::new_err(other.to_string()),
    }
}
