//! Collects the nodes of an ONNX graph.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use prost::Message;

use crate::proto::{GraphProto, NodeProto, TensorProto};
use crate::weight::Weight;
use crate::{Attribute, Dim, Element, ElementType, Model, Signature};

/// A value in a [`Builder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor(usize);

/// An ONNX graph in the making, of the operators of [`OPSET`](crate::OPSET).
///
/// It checks no types or shapes. Equal nodes and constants are merged, and those that lead to no
/// output are dropped.
#[derive(Debug, Default)]
pub struct Builder(RefCell<Draft>);

#[derive(Debug, Default)]
struct Draft {
    /// That of each tensor.
    names: Vec<String>,
    /// The start of new names.
    layer: String,
    inputs: Vec<Signature>,
    outputs: Vec<Signature>,
    nodes: Vec<NodeProto>,
    constants: Vec<TensorProto>,
    weights: Vec<(Weight, Tensor)>,
    /// Nodes and constants, by their messages before they had names.
    known_nodes: HashMap<Vec<u8>, Tensor>,
    known_constants: HashMap<Vec<u8>, Tensor>,
}

impl Draft {
    fn add(&mut self, name: String) -> Tensor {
        self.names.push(name);
        Tensor(self.names.len() - 1)
    }

    fn new_name(&self, kind: &str) -> String {
        format!("{}/{kind}_{}", self.layer, self.names.len())
    }
}

impl Builder {
    /// Declares the model's next input.
    pub fn input(&self, name: &str, element: ElementType, shape: &[Dim]) -> Tensor {
        let mut draft = self.0.borrow_mut();
        draft.inputs.push(Signature { name: name.into(), element, shape: shape.into() });
        draft.add(name.into())
    }

    /// Declares the model's next output.
    pub fn output(&self, name: &str, value: Tensor, element: ElementType, shape: &[Dim]) {
        let mut draft = self.0.borrow_mut();
        draft.outputs.push(Signature { name: name.into(), element, shape: shape.into() });
        let node = NodeProto {
            input: vec![draft.names[value.0].clone()],
            output: vec![name.into()],
            name: name.into(),
            op_type: "Identity".into(),
            attribute: Vec::new(),
        };
        draft.nodes.push(node);
    }

    /// The result of ONNX's operator `op`.
    pub fn node(&self, op: &str, inputs: &[Tensor]) -> Tensor {
        self.node_with(op, inputs, &[])
    }

    /// As [`node`](Self::node), with attributes.
    pub fn node_with(
        &self,
        op: &str,
        inputs: &[Tensor],
        attributes: &[(&str, Attribute)],
    ) -> Tensor {
        let mut draft = self.0.borrow_mut();
        let node = NodeProto {
            input: inputs.iter().map(|input| draft.names[input.0].clone()).collect(),
            op_type: op.into(),
            attribute: attributes.iter().map(|(name, value)| value.to_proto(name)).collect(),
            ..Default::default()
        };
        let key = node.encode_to_vec();
        if let Some(&known) = draft.known_nodes.get(&key) {
            return known;
        }
        let name = draft.new_name(op);
        let result = draft.add(name.clone());
        draft.known_nodes.insert(key, result);
        draft.nodes.push(NodeProto { output: vec![name.clone()], name, ..node });
        result
    }

    /// `value` with elements of another type.
    pub fn cast(&self, value: Tensor, to: ElementType) -> Tensor {
        self.node_with("Cast", &[value], &[("to", Attribute::Int(to as i64))])
    }

    /// A fixed tensor, whose `values` fill `shape` in row-major order.
    pub fn constant<T: Element>(&self, shape: &[usize], values: &[T]) -> Tensor {
        assert_eq!(shape.iter().product::<usize>(), values.len(), "values fill their shape");
        let mut draft = self.0.borrow_mut();
        let constant = TensorProto {
            dims: shape.iter().map(|&size| size as i64).collect(),
            data_type: T::TYPE as i32,
            raw_data: values.iter().flat_map(|value| value.bytes()).collect(),
            ..Default::default()
        };
        let key = constant.encode_to_vec();
        if let Some(&known) = draft.known_constants.get(&key) {
            return known;
        }
        let name = draft.new_name("constant");
        let result = draft.add(name.clone());
        draft.known_constants.insert(key, result);
        draft.constants.push(TensorProto { name, ..constant });
        result
    }

    /// A [`constant`](Self::constant) with one axis.
    pub fn vector<T: Element>(&self, values: &[T]) -> Tensor {
        self.constant(&[values.len()], values)
    }

    /// A [`constant`](Self::constant) with no axes.
    pub fn scalar<T: Element>(&self, value: T) -> Tensor {
        self.constant(&[], &[value])
    }

    /// A [`vector`](Self::vector) of axes or sizes.
    pub(crate) fn integers(&self, values: &[usize]) -> Tensor {
        self.vector(&Vec::from_iter(values.iter().map(|&it| it as i64)))
    }

    /// Axis `i` of the result is axis `axes[i]` of `value`.
    pub(crate) fn transpose(&self, value: Tensor, axes: &[usize]) -> Tensor {
        if axes.is_sorted() {
            return value;
        }
        self.node_with("Transpose", &[value], &[("perm", Attribute::ints(axes))])
    }

    /// The weight `name` of this `shape`, transposed by `axes`. The file holds it once, as it is first asked for.
    pub(crate) fn weight(&self, name: &str, shape: &[usize], axes: &[usize]) -> Tensor {
        let mut draft = self.0.borrow_mut();
        let Some((stored, tensor)) = draft.weights.iter().find(|it| it.0.name == name).cloned()
        else {
            let weight = Weight { name: name.into(), shape: shape.into(), axes: axes.into() };
            let tensor = draft.add(name.into());
            draft.weights.push((weight, tensor));
            return tensor;
        };
        drop(draft);
        self.transpose(tensor, &places(axes, &stored.axes))
    }

    /// Names what follows after this layer.
    pub(crate) fn enter_layer(&self, layer: &str) {
        self.0.borrow_mut().layer = layer.into();
    }

    /// The model `name`, with these keys and values as its metadata.
    pub fn finish(self, name: &str, metadata: Vec<(String, String)>) -> Model {
        let Draft { inputs, outputs, mut nodes, mut constants, weights, .. } = self.0.into_inner();
        let mut needed: HashSet<_> = outputs.iter().map(|it| it.name.clone()).collect();
        for node in nodes.iter().rev() {
            if needed.contains(&node.output[0]) {
                needed.extend(node.input.iter().cloned());
            }
        }
        nodes.retain(|node| needed.contains(&node.output[0]));
        constants.retain(|constant| needed.contains(&constant.name));
        let weights = weights.into_iter().map(|it| it.0).filter(|it| needed.contains(&it.name));
        let graph = GraphProto {
            node: nodes,
            name: name.into(),
            initializer: constants,
            input: inputs.iter().map(Signature::to_proto).collect(),
            output: outputs.iter().map(Signature::to_proto).collect(),
        };
        Model { inputs, outputs, graph, weights: weights.collect(), metadata }
    }
}

/// Where each of `axes` is in `order`.
pub(crate) fn places(axes: &[usize], order: &[usize]) -> Vec<usize> {
    let place = |axis| order.iter().position(|it| it == axis).expect("an order has every axis");
    axes.iter().map(place).collect()
}
