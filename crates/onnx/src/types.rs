//! The types of ONNX's tensors and attributes.

use shardwise_graph::DType;

use crate::proto::{
    AttributeProto, AttributeType, Dimension, TensorShapeProto, TensorTypeProto, TypeProto,
    ValueInfoProto,
};

/// The type of a tensor's elements, with ONNX's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ElementType {
    F32 = 1,
    U8 = 2,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    BF16 = 16,
}

impl ElementType {
    /// What NumPy calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::U8 => "uint8",
            Self::I64 => "int64",
            Self::Bool => "bool",
            Self::F16 => "float16",
            Self::F64 => "float64",
            Self::BF16 => "bfloat16",
        }
    }
}

/// A graph's integers get 64 bits, as ONNX's indices and sizes have.
impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::BF16 => Self::BF16,
            DType::F16 => Self::F16,
            DType::I32 => Self::I64,
            DType::U8 => Self::U8,
            DType::Bool => Self::Bool,
        }
    }
}

/// What a constant can hold: `f32`, `f64` or `i64`.
pub trait Element: Copy {
    /// Its type in ONNX.
    const TYPE: ElementType;

    /// Its bytes, the lowest first.
    fn bytes(self) -> impl IntoIterator<Item = u8>;
}

macro_rules! elements {
    ($($number:ident: $variant:ident),*) => {$(
        impl Element for $number {
            const TYPE: ElementType = ElementType::$variant;

            fn bytes(self) -> impl IntoIterator<Item = u8> {
                self.to_le_bytes()
            }
        }
    )*};
}

elements!(f32: F32, f64: F64, i64: I64);

/// The size of an axis of an input or an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Always this.
    Fixed(usize),
    /// The number of samples.
    Batch,
    /// The number of tokens in each.
    Length,
}

impl Dim {
    /// Its size, or else its name in the file.
    pub fn size_or_name(self) -> Result<usize, &'static str> {
        match self {
            Self::Fixed(size) => Ok(size),
            Self::Batch => Err("batch"),
            Self::Length => Err("length"),
        }
    }
}

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// What a runtime calls it.
    pub name: String,
    /// The type of its elements.
    pub element: ElementType,
    /// Its axes.
    pub shape: Vec<Dim>,
}

impl Signature {
    pub(crate) fn to_proto(&self) -> ValueInfoProto {
        let dimension = |dim: &Dim| Dimension {
            dim_value: dim.size_or_name().ok().map(|size| size as i64),
            dim_param: dim.size_or_name().err().map(String::from),
        };
        let shape = Some(TensorShapeProto { dim: self.shape.iter().map(dimension).collect() });
        let tensor_type = Some(TensorTypeProto { elem_type: self.element as i32, shape });
        ValueInfoProto { name: self.name.clone(), r#type: Some(TypeProto { tensor_type }) }
    }
}

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Attribute {
    Float(f32),
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
}

impl Attribute {
    pub(crate) fn ints(values: &[usize]) -> Self {
        Self::Ints(values.iter().map(|&it| it as i64).collect())
    }

    pub(crate) fn to_proto(&self, name: &str) -> AttributeProto {
        let of = |kind: AttributeType| AttributeProto {
            name: name.into(),
            r#type: kind as i32,
            ..Default::default()
        };
        match self {
            Self::Float(value) => AttributeProto { f: Some(*value), ..of(AttributeType::Float) },
            Self::Int(value) => AttributeProto { i: Some(*value), ..of(AttributeType::Int) },
            Self::Ints(values) => {
                AttributeProto { ints: values.clone(), ..of(AttributeType::Ints) }
            }
            Self::Text(text) => {
                AttributeProto { s: Some(text.as_bytes().into()), ..of(AttributeType::String) }
            }
        }
    }
}
