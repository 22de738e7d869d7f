use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;

use serde_json::{Map, json};

use super::{VERSION, VERSION_KEY};
use crate::{Layout, Parameter};

/// Elements asked for at a time, unless their order changes.
const STRETCH: usize = 1 << 20;
/// Elements converted for each write.
const PIECE: usize = 1 << 16;

/// Writes `parameters` as a safetensors file that PyTorch's `load_state_dict` takes.
///
/// `values` gives each one's state by name, in the graph's layout. Tensors are converted and
/// written one at a time, and the same values always give the same bytes.
pub fn write_weights<'v>(
    writer: impl Write,
    parameters: &[Parameter],
    mut values: impl FnMut(&str) -> Option<&'v [f32]>,
) -> io::Result<()> {
    stream_weights(writer, parameters, |parameter, range| {
        let Parameter { name, shape, .. } = parameter;
        let state = values(name).filter(|state| state.len() == parameter.elements());
        let absent = || format!("there is no state `{name}` of shape {shape:?} to save");
        let state = state.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, absent()))?;
        Ok(state[range].into())
    })
}

/// As [`write_weights`], where `values` gives a range of a state's elements at a time.
#[doc(hidden)]
pub fn stream_weights<'v>(
    mut writer: impl Write,
    parameters: &[Parameter],
    mut values: impl FnMut(&Parameter, Range<usize>) -> io::Result<Cow<'v, [f32]>>,
) -> io::Result<()> {
    let mut tensors: Vec<_> = parameters.iter().collect();
    // The widest type first, which keeps every tensor aligned.
    tensors.sort_by_key(|parameter| parameter.layout != Layout::Counter);

    writer.write_all(&header(tensors.iter().copied()))?;
    for parameter in tensors {
        let len = parameter.elements();
        let stretch = if parameter.layout == Layout::Convolution { len } else { STRETCH };
        for start in (0..len).step_by(stretch) {
            let state = values(parameter, start..len.min(start + stretch))?;
            for piece in parameter.to_file_layout(&state).chunks(PIECE) {
                let bytes = match parameter.layout {
                    Layout::Counter => {
                        Vec::from_iter(piece.iter().map(|&n| (n as i64).to_le_bytes()))
                            .into_flattened()
                    }
                    _ => Vec::from_iter(piece.iter().map(|it| it.to_le_bytes())).into_flattened(),
                };
                writer.write_all(&bytes)?;
            }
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
