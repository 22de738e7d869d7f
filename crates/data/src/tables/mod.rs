//! Tables of numbers, as people and spreadsheets save them, with one column to predict.
//!
//! ```
//! use shardwise_data::LoaderOptions;
//! use shardwise_data::tables::{Dataset, Loader, Scaling, Table};
//!
//! let table = Table::synthetic().hold_out(7);
//! let dataset = Dataset::new(&table, &Scaling::standardising(&table));
//! let mut loader = Loader::new(&dataset, &LoaderOptions::train(8, 7))?;
//! let batch = loader.next_batch().expect("training has no last epoch");
//! assert_eq!(batch.inputs.len(), 8 * table.schema().inputs.len());
//! # Ok::<(), shardwise_data::Error>(())
//! ```

mod cells;
mod choices;
mod division;
mod frame;
mod grid;
mod identity;
mod ids;
mod loader;
mod names;
pub(crate) mod number;
pub(crate) mod records;
mod row;
mod scaling;
mod schema;
mod sheet;
mod table;
mod target;

pub use choices::{Choices, TaskKind};
pub use frame::{Frame, Series};
pub use loader::{Batch, Dataset, Loader};
pub use scaling::{Scale, Scaling};
pub use schema::Schema;
pub use table::Table;
pub(crate) use target::note_lookalikes;
