//! Turns the list of families into the enums that name them, and the dispatch on those.

/// Gives an enum of configs the methods of the trait that they all implement.
macro_rules! dispatch {
    ($enum:ident, $trait:ident, $($variant:ident)+) => {
        impl std::ops::Deref for $enum {
            type Target = dyn $trait;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$variant(model) => model,)+
                }
            }
        }

        impl std::ops::DerefMut for $enum {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self {
                    $(Self::$variant(model) => model,)+
                }
            }
        }
    };
}

/// In the file of an image family, makes a `Spec` for each size from the one that they have in `common`. A
/// size has a name, the side of image that it was designed for, and the design that `forward` takes.
macro_rules! sizes {
    ($common:expr, $forward:ident; $($constant:ident: $name:literal, $side:literal, $design:expr;)+) => {$(
        pub(super) const $constant: Spec = Spec {
            name: $name,
            default_side: $side,
            build: |net, images, classes, dropout| $forward(net, images, &$design, classes, dropout),
            ..$common
        };
    )+};
}

macro_rules! families {
    (
        images { $($file:ident: $($size:ident = $spec:ident),+;)+ }
        language { $($module:ident: $config:ident;)+ }
        encoders { $($source:ident: $encoder:ident;)+ }
    ) => {
        use serde::{Deserialize, Serialize};
        use serde_json::Value;

        use crate::pretrained::Files;
        use crate::{
            EncoderFamily, LanguageFamily, NamedSize, Pretrained, PretrainedEncoder,
            PretrainedLanguageModel, image,
        };

        $(mod $file;)+
        $(mod $module; pub use $module::*;)+
        $(mod $source; pub use $source::$encoder;)+

        /// A built-in image classifier. It parses from, and prints as, its
        /// [`name`](Self::name).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "&str")]
        #[non_exhaustive]
        pub enum Architecture {
            $($(#[doc = concat!("Of the family `", stringify!($file), "`.")] $size,)+)+
        }

        impl Architecture {
            /// Every architecture.
            pub const ALL: &[Self] = &[$($(Self::$size,)+)+];

            /// The first size of each family. The others have much the same layers.
            #[doc(hidden)]
            pub const SMALLEST: &[Self] = &[$([$(Self::$size),+][0],)+];

            pub(crate) fn spec(self) -> &'static image::Spec {
                match self {
                    $($(Self::$size => &$file::$spec,)+)+
                }
            }
        }

        /// A language model of any family. It has the methods of [`LanguageFamily`].
        #[doc(hidden)]
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "family", rename_all = "lowercase")]
        pub enum LanguageModel {
            $($config($config),)+
        }

        impl LanguageModel {
            /// What transformers calls the designs of each family.
            pub(crate) const MODEL_TYPES: &[&[&str]] = &[$($module::FAMILY.model_types,)+];

            /// The sizes that have names, of all families.
            pub fn named() -> Vec<NamedSize<Self>> {
                let mut all = Vec::new();
                $(all.extend($module::FAMILY.sizes.iter().map(|it| it.map(Self::$config)));)+
                all
            }

            /// The model of the same family that transformers' `config` describes.
            pub(crate) fn sibling(&self, config: &Value) -> Result<Self, String> {
                match self {
                    $(Self::$config(_) => ($module::FAMILY.parse)(config).map(Self::$config),)+
                }
            }
        }

        dispatch!(LanguageModel, LanguageFamily, $($config)+);

        /// A text encoder of any family. It has the methods of [`EncoderFamily`].
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "family", rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum Encoder {
            $(#[doc = concat!("A [`", stringify!($encoder), "`].")] $encoder($encoder),)+
        }

        impl Encoder {
            /// What transformers calls the designs of each family.
            pub(crate) const MODEL_TYPES: &[&[&str]] = &[$($source::MODEL_TYPES,)+];
        }

        dispatch!(Encoder, EncoderFamily, $($encoder)+);

        /// A trained model of any kind that can be loaded.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum PretrainedModel {
            /// A checkpoint of timm.
            Classifier(Pretrained),
            /// A checkpoint of transformers for a text encoder.
            Encoder(PretrainedEncoder),
            $(
                #[doc = concat!("A checkpoint of transformers for [`", stringify!($config), "`].")]
                $config(PretrainedLanguageModel<$config>),
            )+
        }

        impl PretrainedModel {
            pub(crate) fn from_files(files: &Files, config: &Value) -> Result<Self, String> {
                $(if $module::FAMILY.is_described_by(config) {
                    return $module::FAMILY.open(files, config).map(Self::$config);
                })+
                $(if $source::MODEL_TYPES.iter().any(|&it| config["model_type"] == it) {
                    let parse = |config: &Value| $source::parse(config).map(Encoder::$encoder);
                    return PretrainedEncoder::from_files(files, config, parse).map(Self::Encoder);
                })+
                Pretrained::from_files(files, config).map(Self::Classifier)
            }

            /// The checkpoint, whatever its family, if it is that of a language model.
            #[doc(hidden)]
            pub fn language_model(&self) -> Option<PretrainedLanguageModel<LanguageModel>> {
                match self {
                    Self::Classifier(_) | Self::Encoder(_) => None,
                    $(Self::$config(it) => Some(it.clone().map(LanguageModel::$config)),)+
                }
            }

            /// The file of its weights, or the index of their shards.
            pub fn weights(&self) -> &std::path::Path {
                match self {
                    Self::Classifier(it) => &it.weights,
                    Self::Encoder(it) => &it.weights,
                    $(Self::$config(it) => &it.weights,)+
                }
            }

            /// The keys of its config that ask for a kind of dropout which training here does not
            /// have. They change nothing in inference.
            pub fn unapplied_dropout(&self) -> &[&'static str] {
                match self {
                    Self::Classifier(it) => &it.unapplied_dropout,
                    Self::Encoder(_) => &[],
                    $(Self::$config(it) => &it.unapplied_dropout,)+
                }
            }
        }
    };
}
