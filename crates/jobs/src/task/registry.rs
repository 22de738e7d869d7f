//! The registry of tasks.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use super::{Kind, Task};

macro_rules! tasks {
    ($($folder:ident: $variant:ident($model:ident),)+) => {
        /// A model of any task, as a run's config holds it. It has the methods of [`Task`].
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(tag = "kind", rename_all = "lowercase")]
        pub(crate) enum Model {
            $($variant(crate::$folder::$model),)+
        }

        pub(crate) const KINDS: &[&Kind] = &[$(&crate::$folder::KIND,)+];

        impl Model {
            pub fn kind(&self) -> &'static Kind {
                match self {
                    $(Self::$variant(_) => &crate::$folder::KIND,)+
                }
            }
        }

        impl Deref for Model {
            type Target = dyn Task;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$variant(model) => model,)+
                }
            }
        }
    };
}

// Later tasks are asked first whether a job is theirs, so one that takes a special case of
// another's models or data goes below it. A variant's name is stored in runs.
tasks! {
    images: Images(ImageModel),
    text: Text(TextModel),
    tables: Table(TableModel),
    sentences: Sentences(SentenceModel),
}
