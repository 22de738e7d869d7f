//! Weight files, and the index of a model's shards.

use std::path::Path;
use std::sync::LazyLock;

use shardwise::nn::{Conv, Mode, Parameter, WeightFile, write_weights};
use shardwise::{Graph, Net};

use super::{BETWEEN, Target, naming, split_part, write};

pub const WEIGHTS: Target = Target { name: "weights", seeds, read };

static PARAMETERS: LazyLock<Vec<Parameter>> = LazyLock::new(|| {
    let graph = Graph::new();
    let images = graph.input("images", [1, 2, 2, 1]);
    let model = |net: &Net| net.batch_norm("bn", &net.conv2d("conv", &images, 2, Conv::new(2)));
    Net::build(&graph, Mode::Inference, model).1
});

fn seeds() -> Vec<Vec<u8>> {
    let (mut file, values) = (Vec::new(), [1.0; 8]);
    let state =
        |name: &str| Some(&values[..PARAMETERS.iter().find(|it| it.name == name)?.elements()]);
    write_weights(&mut file, &PARAMETERS, state).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header = str::from_utf8(header).unwrap();
    let wrapped = header.replace("\"bn.", "\"module.bn.").replace("\"conv.", "\"module.conv.");
    vec![
        [header.as_bytes(), BETWEEN, data].concat(),
        [wrapped.as_bytes(), BETWEEN, data].concat(),
        br#"{"weight_map": {"conv.weight": "model-1.safetensors", "bn.bias": "b"}}"#.into(),
        file,
    ]
}

/// A header that stands apart from its data gets its true length, so that it can grow and shrink.
fn read(bytes: &[u8], folder: &Path) -> Result<(), String> {
    match split_part(bytes) {
        (header, Some(data)) => {
            read_file(&[&(header.len() as u64).to_le_bytes(), header, data].concat())
        }
        ([b'{', ..], None) => read_index(&write(folder, "model.safetensors.index.json", bytes)),
        (file, None) => read_file(file),
    }
}

fn read_file(bytes: &[u8]) -> Result<(), String> {
    let name = Path::new("given.safetensors");
    let file = WeightFile::from_bytes(name, bytes).map_err(|error| naming(name, error))?;
    let mut outcome = file.check(&PARAMETERS, None);
    for parameter in PARAMETERS.iter() {
        outcome = outcome.and(file.read(parameter).map(|values| {
            assert_eq!(values.len(), parameter.elements());
            assert!(values.iter().all(|value| value.is_finite()));
        }));
    }
    outcome.map_err(|error| naming(name, error))
}

fn read_index(index: &Path) -> Result<(), String> {
    for shard in WeightFile::parts(index).map_err(|error| naming(index, error))? {
        assert!(shard.parent() == index.parent() && shard.file_name().is_some(), "{shard:?}");
    }
    Ok(())
}
