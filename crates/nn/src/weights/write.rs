use std::io::{self, Write};

use serde_json::{Map, json};

use super::{VERSION, VERSION_KEY};
use crate::{Layout, Parameter};

/// Elements converted for each write.
const PIECE: usize = 1 << 16;

/// Writes `parameters` as a safetensors file that PyTorch's `load_state_dict` takes.
///
/// `values` gives each one's state by name, in the graph's layout. Tensors are converted and
/// written one at a time, and the same values always give the same bytes.
pub fn write_weights<'v>(
    mut writer: impl Write,
    parameters: &[Parameter],
    mut values: impl FnMut(&str) -> Option<&'v [f32]>,
) -> io::Result<()> {
    let mut tensors = Vec::with_capacity(parameters.len());
    for parameter in parameters {
        let Parameter { name, shape, .. } = parameter;
        let state = values(name).filter(|state| state.len() == parameter.elements());
        let absent = || format!("there is no state `{name}` of shape {shape:?} to save");
        let state = state.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, absent()))?;
        tensors.push((parameter, state));
    }
    // The widest type first, which keeps every tensor aligned.
    tensors.sort_by_key(|(parameter, _)| parameter.layout != Layout::Counter);

    writer.write_all(&header(tensors.iter().map(|(parameter, _)| *parameter)))?;
    let mut bytes = Vec::new();
    for (parameter, state) in tensors {
        for piece in parameter.to_file_layout(state).chunks(PIECE) {
            bytes.clear();
            match parameter.layout {
                Layout::Counter => {
                    bytes.extend(piece.iter().flat_map(|&n| (n as i64).to_le_bytes()))
                }
                _ => bytes.extend(piece.iter().flat_map(|value| value.to_le_bytes())),
            }
            writer.write_all(&bytes)?;
        }
    }
    writer.flush()
}

/// The safetensors crate neither streams to a writer nor keeps its metadata in a fixed order.
fn header<'p>(parameters: impl Iterator<Item = &'p Parameter>) -> Vec<u8> {
    let metadata = json!({ "format": "pt", VERSION_KEY: VERSION.to_string() });
    let mut entries = Map::from_iter([("__metadata__".into(), metadata)]);
    let mut end = 0;
    for parameter in parameters {
        let (dtype, size) =
            if parameter.layout == Layout::Counter { ("I64", 8) } else { ("F32", 4) };
        let start = end;
        end += size * parameter.elements();
        let shape = parameter.file_shape();
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        entries.insert(parameter.name.clone(), entry);
    }
    let mut text = serde_json::Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}
