//! The tensors that an engine keeps by name.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::EngineError;

/// States that are stored as `V`. None is ever removed or moved: plans point into them.
pub(crate) struct States<V>(BTreeMap<String, (Vec<usize>, V)>);

impl<V> States<V> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&V, EngineError> {
        self.0.get(name).map(|(_, values)| values).ok_or_else(|| EngineError::State {
            name: name.into(),
            cause: "it has been neither set nor used".into(),
        })
    }

    /// The state `name`. If it is new, `zeros` makes it from its size in bytes.
    pub fn ensure<E: Into<EngineError>>(
        &mut self,
        name: &str,
        shape: &[usize],
        zeros: impl FnOnce(usize) -> Result<V, E>,
    ) -> Result<&mut V, EngineError> {
        let (known, values) = match self.0.entry(name.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let values = zeros(elements(shape).saturating_mul(size_of::<f32>()));
                new.insert((shape.into(), values.map_err(E::into)?))
            }
        };
        if known != shape {
            let cause = format!("it has the shape {known:?}, not {shape:?}");
            return Err(EngineError::State { name: name.into(), cause });
        }
        Ok(values)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut().map(|(_, values)| values)
    }
}

pub(crate) fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &size| product.saturating_mul(size))
}
