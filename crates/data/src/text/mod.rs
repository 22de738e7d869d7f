//! Text. A [`Corpus`] is one long text: text files, token files of llm.c or nanoGPT, or folders of either.
//! [`Samples`] are many short ones: conversations, documents, or the rows of a [`TextTable`].
//!
//! ```
//! use shardwise_data::LoaderOptions;
//! use shardwise_data::text::{Corpus, Loader};
//!
//! let corpus = Corpus::synthetic(256);
//! let mut loader = Loader::new(&corpus, 64, &LoaderOptions::train(8, 7))?;
//! let batch = loader.next_batch()?.expect("training has no last epoch");
//! assert_eq!(batch.tokens.len(), 8 * 64);
//! assert_eq!(batch.tokens[1..64], batch.targets[..63]);
//! # Ok::<(), shardwise_data::Error>(())
//! ```

mod corpus;
mod division;
mod documents;
mod loader;
mod parts;
mod pieces;
mod samples;
mod token_file;
mod tokenizer;
mod tokens;

pub use corpus::Corpus;
pub(crate) use documents::read as read_text;
pub use loader::{Batch, Loader};
pub use samples::{
    GroupedBatch, GroupedLoader, IGNORED, PackedBatch, PackedLoader, Packing, Samples, TextColumns,
    TextTable,
};
pub use tokenizer::{ChatTemplate, Message, TextStream, Tokenizer};
