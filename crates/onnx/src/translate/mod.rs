//! Turns each node of a forward pass into ONNX's.

mod attention;
mod composites;
mod constants;
mod functions;
mod layout;
mod patterns;
mod primitives;
mod sizes;

use shardwise_graph::{Program, Uses, ValueId};

pub(crate) use self::composites::has_rule;
use self::layout::Held;
use crate::size::Size;
use crate::{Builder, Error, Forward, Result, Tensor};

struct Translator<'a> {
    onnx: &'a Builder,
    forward: &'a Forward,
    program: &'a Program,
    inputs: &'a [(&'a str, Tensor)],
    /// That of each value.
    shapes: Vec<Vec<Size>>,
    /// What stands for each value so far.
    values: Vec<Option<Held>>,
}

impl Builder {
    /// Adds the nodes of a `forward` pass, and returns its f32 result. `inputs` feed the pass's own,
    /// by name: reals are f32, and integers i64. Its states become the model's weights.
    pub fn forward(&self, forward: &Forward, inputs: &[(&str, Tensor)]) -> Result<Tensor> {
        let (program, shapes) = (forward.program(), forward.shapes()?);
        let (values, patterns) = (vec![None; shapes.len()], patterns::all());
        let mut translator = Translator { onnx: self, forward, program, inputs, shapes, values };
        for (node, _) in program.nodes.iter().zip(Uses::live_nodes(program)).filter(|it| it.1) {
            node.inputs.iter().try_for_each(|&input| translator.check_known(input))?;
            self.enter_layer(&node.origin.layer);
            let fused = translator.fuse(&patterns, node.outputs[0]);
            let result = fused.map_or_else(|| translator.primitive(node), Ok)?;
            translator.values[node.outputs[0].0] = Some(result);
        }
        self.enter_layer("");
        let (_, result) = program.outputs[program.outputs.len() - 1];
        translator.check_known(result)?;
        Ok(translator.plain(result))
    }
}

impl Translator<'_> {
    /// A rule makes only a node's first result. The others are for gradients.
    fn check_known(&self, value: ValueId) -> Result<()> {
        match self.values[value.0] {
            Some(_) => Ok(()),
            None => Err(Error::no_rule(self.program.producer(value))),
        }
    }

    fn held(&self, value: ValueId) -> &Held {
        self.values[value.0].as_ref().expect("a node comes after its operands")
    }

    fn shape(&self, value: ValueId) -> &[Size] {
        &self.shapes[value.0]
    }
}
