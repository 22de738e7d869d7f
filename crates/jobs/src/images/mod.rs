//! What the jobs need to know about classifying images: the model, the data and the defaults.

pub(crate) mod defaults;
mod model;
mod setup;
mod task;

pub(crate) use model::ImageModel;
pub(crate) use setup::ImageReader;
pub(crate) use task::ImageTask;
