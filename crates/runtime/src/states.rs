//! The tensors that an engine keeps by name.

use std::any::type_name;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use shardwise_graph::{DType, TensorType};

use crate::EngineError;

/// A Rust type in which the elements of a state are read and written: `f32`, `i32`, `u16` for the bits of
/// bf16 and f16, and `u8` for bytes and for booleans, which are 0 or 1.
pub trait Element: bytemuck::Pod {
    /// Whether it is how `dtype` is stored.
    fn stores(dtype: DType) -> bool;
}

macro_rules! elements {
    ($($element:ty: $dtypes:pat,)*) => {$(
        impl Element for $element {
            fn stores(dtype: DType) -> bool {
                matches!(dtype, $dtypes)
            }
        }
    )*};
}

elements! {
    f32: DType::F32,
    i32: DType::I32,
    u16: DType::BF16 | DType::F16,
    u8: DType::U8 | DType::Bool,
}

/// States that are stored as `V`, in whole 4-byte words. None is ever removed or moved: plans point into
/// them.
pub(crate) struct States<V>(BTreeMap<String, (TensorType, V)>);

impl<V> States<V> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The state `name` and the number of its elements, which must be `E`.
    pub fn get<E: Element>(&self, name: &str) -> Result<(&V, usize), EngineError> {
        let Some((ty, values)) = self.0.get(name) else {
            return Err(refuse(name, "it has been neither set nor used".into()));
        };
        require_element::<E>(name, ty).map(|()| (values, ty.elements()))
    }

    /// The state `name`, whatever its type.
    pub fn untyped(&self, name: &str) -> Option<&V> {
        self.0.get(name).map(|(_, values)| values)
    }

    /// The state `name`. If it is new, `zeros` makes it from its size in bytes.
    pub fn ensure<E: Into<EngineError>>(
        &mut self,
        name: &str,
        ty: &TensorType,
        zeros: impl FnOnce(usize) -> Result<V, E>,
    ) -> Result<&mut V, EngineError> {
        let (known, values) = match self.0.entry(name.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let words = elements(&ty.shape).saturating_mul(ty.dtype.size()).div_ceil(4);
                new.insert((ty.clone(), zeros(words.saturating_mul(4)).map_err(E::into)?))
            }
        };
        if known.shape != ty.shape {
            return Err(refuse(
                name,
                format!("it has the shape {:?}, not {:?}", known.shape, ty.shape),
            ));
        }
        if known != ty {
            return Err(refuse(name, format!("it is {known}, not {ty}")));
        }
        Ok(values)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut().map(|(_, values)| values)
    }
}

pub(crate) fn require_element<E: Element>(name: &str, ty: &TensorType) -> Result<(), EngineError> {
    match E::stores(ty.dtype) {
        true => Ok(()),
        false => {
            Err(refuse(name, format!("it is {ty}, whose elements are no {}", type_name::<E>())))
        }
    }
}

fn refuse(name: &str, cause: String) -> EngineError {
    EngineError::State { name: name.into(), cause }
}

pub(crate) fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &size| product.saturating_mul(size))
}
