//! The built-in families of models, their checkpoints, and the Hugging Face hub.

mod hub;
mod pretrained;
mod zoo;

pub use pretrained::{
    GenerationConfig, Preprocessing, Pretrained, PretrainedError, PretrainedGpt2, PretrainedModel,
    imagenet_classes,
};
pub use zoo::{Architecture, Classifier, Gpt2, Tabular, UnknownArchitecture};
