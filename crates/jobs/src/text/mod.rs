//! What the jobs need to know about modelling text: the model, the data, the defaults, and how
//! text is generated.

mod decoder;
pub(crate) mod defaults;
mod model;
mod sampling;
mod setup;
mod task;
mod writer;

pub(crate) use decoder::Decoder;
pub(crate) use model::TextModel;
use sampling::Sampler;
pub(crate) use setup::TextReader;
pub(crate) use setup::find_tokenizer;
pub(crate) use task::TextTask;
pub(crate) use writer::Writer;
