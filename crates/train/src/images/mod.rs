//! What the jobs need to know about classifying images: the model, the data, the scores and the
//! defaults.

mod data;
pub(crate) mod defaults;
mod model;
mod score;
mod setup;

pub(crate) use data::DataSource;
pub(crate) use model::{ImageModel, Trained};
pub(crate) use score::{Guess, Score};
pub(crate) use setup::{Purpose, Setup};
