//! What the jobs need to know about classifying images: the model, the data, the scores and the
//! defaults.

pub(crate) mod defaults;
mod model;
mod score;
mod setup;
mod task;

pub(crate) use model::ImageModel;
pub(crate) use score::{Guess, Score};
pub(crate) use task::ImageTask;
