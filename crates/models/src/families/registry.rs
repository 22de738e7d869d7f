//! Turns the list of families into the enums that name them, and the dispatch on those.

macro_rules! families {
    (
        images { $($file:ident: $($size:ident = $spec:ident),+;)+ }
        language { $($module:ident: $config:ident;)+ }
    ) => {
        use serde::{Deserialize, Serialize};
        use serde_json::Value;

        use crate::pretrained::Files;
        use crate::{LanguageFamily, NamedSize, Pretrained, PretrainedLanguageModel, image};

        $(mod $file;)+
        $(mod $module; pub use $module::*;)+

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

        impl std::ops::Deref for LanguageModel {
            type Target = dyn LanguageFamily;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$config(model) => model,)+
                }
            }
        }

        impl std::ops::DerefMut for LanguageModel {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self {
                    $(Self::$config(model) => model,)+
                }
            }
        }

        /// A trained model of any kind that can be loaded.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum PretrainedModel {
            /// A checkpoint of timm.
            Classifier(Pretrained),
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
                Pretrained::from_files(files, config).map(Self::Classifier)
            }

            /// The checkpoint, whatever its family, if it is that of a language model.
            #[doc(hidden)]
            pub fn language_model(&self) -> Option<PretrainedLanguageModel<LanguageModel>> {
                match self {
                    Self::Classifier(_) => None,
                    $(Self::$config(it) => Some(it.clone().map(LanguageModel::$config)),)+
                }
            }

            /// The file of its weights, or the index of their shards.
            pub fn weights(&self) -> &std::path::Path {
                match self {
                    Self::Classifier(it) => &it.weights,
                    $(Self::$config(it) => &it.weights,)+
                }
            }

            /// The keys of its config that ask for a kind of dropout which training here does not
            /// have. They change nothing in inference.
            pub fn unapplied_dropout(&self) -> &[&'static str] {
                match self {
                    Self::Classifier(it) => &it.unapplied_dropout,
                    $(Self::$config(it) => &it.unapplied_dropout,)+
                }
            }
        }
    };
}
