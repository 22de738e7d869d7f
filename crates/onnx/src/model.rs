//! Writes a model's files, with one weight in memory at a time.

use std::io::{self, Write};

use prost::Message;

use crate::Signature;
use crate::proto::{
    EXTERNAL, GRAPH_INITIALIZER, GraphProto, MODEL_GRAPH, ModelProto, OperatorSetIdProto,
    StringStringEntryProto, TENSOR_RAW_DATA, TensorProto, field_header,
};
use crate::weight::Weight;

/// The version of ONNX's operators: the first with `Gelu`.
pub const OPSET: u32 = 20;
/// The version of the format that came with that.
const IR_VERSION: i64 = 9;
/// Protobuf reads no message of 2 GiB, and some readers stop a little short of that.
const MAX_FILE_BYTES: usize = 2_000_000_000;
/// External weights start on pages, so that a runtime can map them.
const PAGE_BYTES: usize = 4096;

/// Gives the values of the state with a name, in the graph's layout.
pub type ReadWeight<'a> = dyn FnMut(&str) -> io::Result<Vec<f32>> + 'a;

/// A finished graph, without the values of its weights.
#[derive(Debug)]
pub struct Model {
    /// What a runtime is given.
    pub inputs: Vec<Signature>,
    /// What it gives back.
    pub outputs: Vec<Signature>,
    /// Keys and their values.
    pub metadata: Vec<(String, String)>,
    pub(crate) graph: GraphProto,
    pub(crate) weights: Vec<Weight>,
}

impl Model {
    /// Whether it is too large for one file. It then takes [`write_external`](Self::write_external)
    /// and [`write_data`](Self::write_data).
    pub fn needs_external_data(&self) -> bool {
        self.header().encoded_len() + self.graph_bytes() > MAX_FILE_BYTES
    }

    /// Writes it whole.
    pub fn write(&self, to: &mut dyn Write, read: &mut ReadWeight) -> io::Result<()> {
        // A message's fields may come in any order, so at each level the large one comes last.
        to.write_all(&self.header().encode_to_vec())?;
        to.write_all(&field_header(MODEL_GRAPH, self.graph_bytes()))?;
        to.write_all(&self.graph.encode_to_vec())?;
        self.weights.iter().try_for_each(|weight| {
            to.write_all(&before_values(weight))?;
            weight.write(to, &read(&weight.name)?)
        })
    }

    /// Writes all but the weights, which lie beside it in the file named `location`.
    pub fn write_external(&self, to: &mut dyn Write, location: &str) -> io::Result<()> {
        let mut graph = self.graph.clone();
        graph.initializer.extend(self.placed_weights().map(|(weight, offset)| TensorProto {
            external_data: vec![
                entry("location", location),
                entry("offset", &offset.to_string()),
                entry("length", &weight.bytes().to_string()),
            ],
            data_location: EXTERNAL,
            ..weight.to_proto()
        }));
        to.write_all(&ModelProto { graph: Some(graph), ..self.header() }.encode_to_vec())
    }

    /// Writes the file of weights that [`write_external`](Self::write_external) refers to.
    pub fn write_data(&self, to: &mut dyn Write, read: &mut ReadWeight) -> io::Result<()> {
        let mut written = 0;
        for (weight, offset) in self.placed_weights() {
            to.write_all(&[0; PAGE_BYTES][..offset - written])?;
            weight.write(to, &read(&weight.name)?)?;
            written = offset + weight.bytes();
        }
        Ok(())
    }

    /// Each weight with its offset in the external file.
    fn placed_weights(&self) -> impl Iterator<Item = (&Weight, usize)> {
        self.weights.iter().scan(0usize, |end, weight| {
            let offset = end.next_multiple_of(PAGE_BYTES);
            *end = offset + weight.bytes();
            Some((weight, offset))
        })
    }

    fn graph_bytes(&self) -> usize {
        let weights = self.weights.iter().map(|it| before_values(it).len() + it.bytes());
        self.graph.encoded_len() + weights.sum::<usize>()
    }

    /// All but the graph.
    fn header(&self) -> ModelProto {
        let operators = OperatorSetIdProto { domain: Some(String::new()), version: OPSET.into() };
        ModelProto {
            ir_version: IR_VERSION,
            producer_name: "shardwise".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: None,
            opset_import: vec![operators],
            metadata_props: self.metadata.iter().map(|(key, value)| entry(key, value)).collect(),
        }
    }
}

/// A weight as a field of its graph, up to its values.
fn before_values(weight: &Weight) -> Vec<u8> {
    let mut tensor = weight.to_proto().encode_to_vec();
    tensor.extend(field_header(TENSOR_RAW_DATA, weight.bytes()));
    [field_header(GRAPH_INITIALIZER, tensor.len() + weight.bytes()), tensor].concat()
}

fn entry(key: &str, value: &str) -> StringStringEntryProto {
    StringStringEntryProto { key: key.into(), value: value.into() }
}
