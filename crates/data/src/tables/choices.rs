//! What a user may say of a table's columns. Whatever they leave open is inferred from its cells.

/// What a model makes of a table's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskKind {
    /// Each different value is a class.
    Classify,
    /// The values are quantities.
    Regress,
}

/// The roles of a table's columns. A column is given by its name, or by its number from 1.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Choices {
    /// The column to predict. By default, the last.
    pub target: Option<String>,
    /// What to make of it. By default, what its cells suggest.
    pub task: Option<TaskKind>,
    /// The inputs. If there are none, they are all other columns but ids.
    pub inputs: Vec<String>,
    /// Columns that are no inputs.
    pub ignore: Vec<String>,
}
