//! Inputs that give a table's target away, as `alive` does `survived`.

use std::collections::HashMap;

use super::Table;
use super::values::Values;

/// With fewer rows for each value, a column could tell the target by chance.
const ROWS_PER_VALUE: usize = 10;
const MOST_VALUES: usize = 1000;

impl Table {
    /// The inputs that alone tell the target of every training row: they equal it, or each of their
    /// few values always comes with the same target.
    pub fn giveaways(&self) -> Vec<&str> {
        let columns = self.schema.inputs.iter().zip(&*self.inputs);
        let found =
            columns.filter(|(_, values)| self.equals_target(values) || self.fixes_target(values));
        found.map(|(name, _)| name.as_str()).collect()
    }

    fn equals_target(&self, values: &Values) -> bool {
        self.train.len() >= ROWS_PER_VALUE
            && self.train.iter().all(|&row| values.get(row) == self.targets[row])
    }

    fn fixes_target(&self, values: &Values) -> bool {
        let (most, mut targets) =
            (MOST_VALUES.min(self.train.len() / ROWS_PER_VALUE), HashMap::new());
        let agrees = |&row: &usize| {
            let first = *targets.entry(values.key(row).to_bits()).or_insert(self.targets[row]);
            first == self.targets[row] && targets.len() <= most
        };
        self.train.iter().all(agrees) && targets.len() > 1
    }
}
