//! What the jobs need to know about predicting a table's column: the model, the data and the
//! defaults.

pub(crate) mod defaults;
mod fit;
mod model;
mod setup;
mod task;

pub use fit::{Coefficients, LinearFit};
pub(crate) use model::TableModel;
pub(crate) use setup::TableReader;
pub(crate) use task::TableTask;
