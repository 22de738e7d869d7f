//! What the jobs need to know about modelling text: the model, the data and the defaults.

pub(crate) mod defaults;
mod model;
mod setup;
mod task;

pub(crate) use model::TextModel;
pub(crate) use task::TextTask;
