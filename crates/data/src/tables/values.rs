//! The values of one column, in no more bytes than they need.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64;

/// Numbers, with NaN for a gap. Those of categories are places among their names.
#[derive(Clone, Debug, Default)]
pub(super) struct Values {
    /// Until a number comes that needs more digits. From then on, all are in `wide`.
    narrow: Vec<f32>,
    wide: Vec<f64>,
    categories: Vec<String>,
    /// For each category, a number that depends only on its name, and that an f32 holds.
    keys: Vec<f32>,
}

impl Values {
    pub fn with_capacity(rows: usize) -> Self {
        Self { narrow: Vec::with_capacity(rows), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.narrow.len() + self.wide.len()
    }

    pub fn push(&mut self, value: f64) {
        if !self.wide.is_empty() {
            self.wide.push(value);
        } else if f64::from(value as f32) == value || value.is_nan() {
            self.narrow.push(value as f32);
        } else {
            self.wide.reserve(self.narrow.capacity());
            self.wide
                .extend(std::mem::take(&mut self.narrow).into_iter().map(f64::from).chain([value]));
        }
    }

    pub fn get(&self, row: usize) -> f64 {
        if self.wide.is_empty() { self.narrow[row].into() } else { self.wide[row] }
    }

    /// A value that is the same in any table, as a category's place is not.
    pub fn key(&self, row: usize) -> f64 {
        match self.get(row) {
            value if value.is_nan() => f64::NAN,
            value => self.keys.get(value as usize).map_or(value, |&key| key.into()),
        }
    }

    pub fn categories(&self) -> &[String] {
        &self.categories
    }

    pub fn name_categories(&mut self, names: Vec<String>) {
        let key = |name: &String| (xxh3_64(name.as_bytes()) >> (64 - f32::MANTISSA_DIGITS)) as f32;
        (self.keys, self.categories) = (names.iter().map(key).collect(), names);
    }

    /// Adds the rows of the same column of another table.
    pub fn extend(&mut self, other: &Self) {
        let mut names = std::mem::take(&mut self.categories);
        let known: HashMap<_, _> = names.iter().cloned().zip(0..).collect();
        let place = |name: &String| {
            known.get(name).copied().unwrap_or_else(|| {
                names.push(name.clone());
                names.len() - 1
            })
        };
        let places = Vec::from_iter(other.categories.iter().map(place));
        for value in (0..other.len()).map(|row| other.get(row)) {
            let place = places.get(value as usize).filter(|_| !value.is_nan());
            self.push(place.map_or(value, |&it| it as f64));
        }
        self.name_categories(names);
    }
}
