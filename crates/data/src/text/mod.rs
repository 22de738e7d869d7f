//! Text for language models: text files, token files of llm.c or nanoGPT, and folders of either.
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
mod token_file;
mod tokenizer;
mod tokens;

pub use corpus::Corpus;
pub(crate) use documents::read as read_text;
pub use loader::{Batch, Loader};
pub use tokenizer::{TextStream, Tokenizer};
