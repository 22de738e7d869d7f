//! The built-in families of models, their checkpoints, and the Hugging Face hub.
//!
//! A *family* is one design at several sizes, in one file of `families/`. What the families of one
//! kind have in common is in `image.rs`, `language.rs` and `encoder.rs`, and the rest of shardwise
//! sees only that. Tensors have the names, shapes and initial distributions of the library that publishes
//! the family's weights.

mod encoder;
mod families;
mod hub;
mod image;
mod initial;
mod inverted_residual;
mod language;
mod pretrained;
mod rotary;

pub use encoder::EncoderFamily;
pub use families::*;
pub use image::{Classifier, ImageRecipe, LearningRates, UnknownArchitecture};
pub use language::{LanguageFamily, LanguageRecipe, LanguageSizes, NamedSize};
pub use pretrained::{
    GenerationConfig, Preprocessing, Pretrained, PretrainedEncoder, PretrainedError,
    PretrainedLanguageModel, imagenet_classes, imagenet_synsets,
};
