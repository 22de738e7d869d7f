//! The weights of one NNUE, and their file.
//!
//! The file is safetensors with the names and shapes of [`forward`]. The patterns' tables, with their
//! factors added in, are `I8` in 128ths. All else is `F32`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::graph::{table_name, take_table};
use super::integer::{Integers, ROW_ONE};
use super::patterns::{FIRST_ROWS, PATTERNS};
use super::{WIDTH, forward};
use crate::library::{Graph, Mode, Net, Parameter, WeightFile};
use crate::{Error, Result};

/// The file's only metadata. Other patterns or another activation would be another version.
const VERSION: (&str, &str) = ("othello_nnue_version", "1");

pub struct Nnue {
    integers: Integers,
    /// All parameters but the patterns' tables, as they were trained.
    floats: HashMap<String, Vec<f32>>,
}

impl Deref for Nnue {
    type Target = Integers;

    fn deref(&self) -> &Integers {
        &self.integers
    }
}

impl Nnue {
    /// Those that train.
    pub fn parameters() -> Vec<Parameter> {
        Net::build(&Graph::new(), Mode::Inference, |net| forward(net, 1)).1
    }

    fn stored() -> impl Iterator<Item = Parameter> {
        Self::parameters().into_iter().filter(|it| !it.name.starts_with("factors."))
    }

    /// Rounds trained `tensors`, which are in the order of [`parameters`](Self::parameters).
    pub fn rounded(tensors: Vec<Vec<f32>>) -> Arc<Self> {
        let names = Self::parameters().into_iter().map(|it| it.name);
        let mut floats: HashMap<_, _> = names.zip(tensors).collect();
        let tables = (0..PATTERNS.len()).flat_map(|it| take_table(&mut floats, it));
        let bytes: Vec<_> = tables.map(|it| (it * f32::from(ROW_ONE)).round() as i8).collect();
        Self::new(bytemuck::cast_slice(&bytes), floats)
    }

    fn new(tables: &[u8], floats: HashMap<String, Vec<f32>>) -> Arc<Self> {
        Arc::new(Self { integers: Integers::new(tables, |name| &floats[name]), floats })
    }

    pub fn embedded() -> Arc<Self> {
        static EMBEDDED: LazyLock<Arc<Nnue>> = LazyLock::new(|| {
            let bytes = include_bytes!("../../assets/default.safetensors");
            Nnue::parse(bytes, Path::new("the embedded net")).expect("tests play with it")
        });
        EMBEDDED.clone()
    }

    /// One whose opinions are strong and wrong.
    #[cfg(test)]
    pub fn random(seed: u64) -> Arc<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let draw = |it: Parameter| (0..it.elements()).map(|_| rng.f32() - 0.5).collect();
        Self::rounded(Self::parameters().into_iter().map(draw).collect())
    }

    pub fn is_in(file: &WeightFile) -> bool {
        file.shape(&table_name(0)).is_some()
    }

    /// `path` is where `bytes` come from.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Arc<Self>> {
        let unreadable = |cause| Error::file(path, cause);
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(unreadable)?;
        // A copy that another program has saved may have lost its metadata.
        let version = header.metadata().as_ref().and_then(|it| it.get(VERSION.0));
        if let Some(version) = version.filter(|&it| it != VERSION.1) {
            let (version, known) = (version.escape_debug(), VERSION.1);
            let cause = format!(
                "it has format version {version}, and this shardwise reads {known}; update shardwise"
            );
            return Err(Error::file(path, cause));
        }
        let file = SafeTensors::deserialize(bytes).map_err(unreadable)?;
        let (mut tables, mut floats) = (Vec::new(), HashMap::new());
        for Parameter { name, shape, .. } in Self::stored() {
            let dtype = if table_of(&name).is_some() { Dtype::I8 } else { Dtype::F32 };
            let tensor = file.tensor(&name).ok();
            let Some(tensor) = tensor.filter(|it| it.dtype() == dtype && it.shape() == shape)
            else {
                let cause =
                    format!("it lacks the tensor `{name}`, of {dtype} in the shape {shape:?}");
                return Err(Error::file(path, cause));
            };
            if dtype == Dtype::I8 {
                tables.extend(tensor.data());
                continue;
            }
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
            if values.iter().any(|it| !it.is_finite()) {
                return Err(Error::file(path, format!("`{name}` holds what is not a number")));
            }
            floats.insert(name, values);
        }
        Ok(Self::new(&tables, floats))
    }

    pub fn write(&self, writer: &mut dyn Write) -> io::Result<()> {
        let view = |Parameter { name, shape, .. }| {
            let (dtype, bytes) = match table_of(&name) {
                Some(at) => {
                    (Dtype::I8, &self.tables[FIRST_ROWS[at] * WIDTH..FIRST_ROWS[at + 1] * WIDTH])
                }
                None => (Dtype::F32, bytemuck::cast_slice::<_, u8>(&self.floats[&name])),
            };
            TensorView::new(dtype, shape, bytes).map(|view| (name, view))
        };
        let views: Result<Vec<_>, _> = Self::stored().map(view).collect();
        let metadata = HashMap::from([(VERSION.0.into(), VERSION.1.into())]);
        let bytes = views.and_then(|views| safetensors::serialize(views, Some(metadata)));
        writer.write_all(&bytes.map_err(io::Error::other)?)
    }
}

/// The pattern whose table the parameter `name` is.
fn table_of(name: &str) -> Option<usize> {
    (0..PATTERNS.len()).find(|&it| table_name(it) == name)
}
