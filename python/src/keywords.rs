//! Between Python's values and the library's, by way of serde. So a new option is a keyword, and a
//! new result a key, with no line here.

use std::cell::Cell;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserializer, Serialize};
use serde_json::Value;

/// The keyword arguments of a call, which the library's structs of options take in turn.
pub struct Keywords {
    left: Vec<(String, Value)>,
    /// The fields of those structs.
    known: Vec<&'static str>,
}

impl<'py> FromPyObject<'_, 'py> for Keywords {
    type Error = PyErr;

    /// `None` stands for a default.
    fn extract(keywords: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let mut left = Vec::new();
        for (name, value) in keywords.cast::<PyDict>()?.iter().filter(|it| !it.1.is_none()) {
            let name: String = name.extract()?;
            let value = scalar(&name, &value).or_else(|refusal| {
                value.try_iter().map_err(|_| refusal)?.map(|it| scalar(&name, &it?)).collect()
            })?;
            left.push((name, value));
        }
        Ok(Self { left, known: Vec::new() })
    }
}

impl Keywords {
    /// Options from those keywords that `T` has fields for.
    pub fn take<T: DeserializeOwned>(&mut self) -> PyResult<T> {
        T::deserialize(self).map_err(|mistake| PyValueError::new_err(mistake.to_string()))
    }

    /// The first keyword that has not been taken, and that `T` would take. One that is `False` is a
    /// flag that is left out, so it is dropped instead.
    pub fn first_for<T: DeserializeOwned>(&mut self) -> Option<&str> {
        let mut probe = Self { left: Vec::new(), known: Vec::new() };
        probe.take::<T>().ok()?;
        let is_off = |value: &Value| value.as_bool() == Some(false);
        self.left.retain(|(name, value)| !(is_off(value) && probe.known.contains(&&name[..])));
        self.left.iter().map(|it| &it.0[..]).find(|name| probe.known.contains(name))
    }

    /// Refuses a keyword that nothing has taken.
    pub fn finish(self) -> PyResult<()> {
        let Some((name, _)) = self.left.first() else { return Ok(()) };
        let likeness = self.known.iter().map(|it| (strsim::jaro(name, it), it));
        let nearest = likeness.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|it| it.0 > 0.7);
        let hint = nearest.map(|it| format!("; did you mean `{}`?", it.1)).unwrap_or_default();
        Err(PyValueError::new_err(format!("there is no option `{name}`{hint}")))
    }
}

impl<'de> Deserializer<'de> for &mut Keywords {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        self.known.extend(fields);
        let current = Cell::new(String::new());
        let taken = self.left.extract_if(.., |it| fields.contains(&&it.0[..]));
        let taken = MapDeserializer::new(taken.inspect(|it| current.set(it.0.clone())));
        visitor.visit_map(taken).map_err(|cause: Self::Error| {
            serde::de::Error::custom(format!("`{}`: {cause}", current.take()))
        })
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> serde_json::Result<V::Value> {
        Err(serde::de::Error::custom("keywords are the fields of a struct"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// Takes NumPy's scalars and paths too.
fn scalar(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Value> {
    let whole =
        || value.extract::<u64>().map(Value::from).or(value.extract::<i64>().map(Value::from));
    if let Ok(found) = value.extract::<bool>().map(Value::from).or_else(|_| whole()) {
        Ok(found)
    } else if let Ok(text) = value.extract::<std::path::PathBuf>() {
        let mistake = || PyValueError::new_err(format!("`{name}` must be valid Unicode"));
        text.to_str().map(Value::from).ok_or_else(mistake)
    } else if let Ok(number) = value.extract::<f64>() {
        let mistake = || PyValueError::new_err(format!("`{name}` must be finite, not {number}"));
        serde_json::Number::from_f64(number).map(Value::from).ok_or_else(mistake)
    } else {
        Err(PyTypeError::new_err(format!("`{name}` cannot be a {}", value.get_type().name()?)))
    }
}

/// A result on its way to Python, where it is dicts and lists with the keys of `--json`.
pub struct Plain(Value);

impl Plain {
    pub fn of(result: impl Serialize) -> Self {
        Self(serde_json::to_value(result).expect("a result is plain data"))
    }
}

impl<'py> IntoPyObject<'py> for Plain {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Value::Null => Ok(py.None().into_bound(py)),
            Value::Bool(value) => value.into_bound_py_any(py),
            Value::Number(number) => match number.as_i128() {
                Some(whole) => whole.into_bound_py_any(py),
                None => number.as_f64().into_bound_py_any(py),
            },
            Value::String(text) => text.into_bound_py_any(py),
            Value::Array(items) => {
                PyList::new(py, items.into_iter().map(Self)).map(Bound::into_any)
            }
            Value::Object(entries) => {
                let dict = PyDict::new(py);
                entries.into_iter().try_for_each(|(key, it)| dict.set_item(key, Self(it)))?;
                Ok(dict.into_any())
            }
        }
    }
}
