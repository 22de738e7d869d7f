//! What goes into a run and what comes out.

use std::marker::PhantomData;

use shardwise_graph::DType;

use crate::{Engine, EngineError, Plan};

/// The values of one input, in row-major order.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// For [`Graph::input`](shardwise_graph::Graph::input).
    F32(&'a [f32]),
    /// For [`Graph::integer_input`](shardwise_graph::Graph::integer_input).
    I32(&'a [i32]),
}

impl<'a> Input<'a> {
    /// The bytes to copy for `wanted`, if these values suit it.
    pub(crate) fn checked(self, wanted: &shardwise_plan::Input) -> Result<&'a [u8], String> {
        let ty = &wanted.slot.ty;
        let bytes = match (self, ty.dtype) {
            (Self::F32(values), DType::F32) => bytemuck::cast_slice(values),
            (Self::I32(values), DType::I32) => bytemuck::cast_slice(values),
            (Self::F32(_), _) => return Err(format!("it is {ty}, but f32 values were given")),
            (Self::I32(_), _) => return Err(format!("it is {ty}, but i32 values were given")),
        };
        if bytes.len() != ty.bytes() {
            let given = bytes.len() / ty.dtype.size();
            return Err(format!("{ty} takes {} values, but {given} were given", ty.elements()));
        }
        if let (Self::I32(labels), Some(classes)) = (self, wanted.classes)
            && let Some(at) =
                labels.iter().position(|&label| label < 0 || label as usize >= classes)
        {
            return Err(format!("label {} at position {at} is outside 0..{classes}", labels[at]));
        }
        Ok(bytes)
    }
}

/// The results of a run. They last until the engine or the plan is used again.
#[derive(Debug)]
pub struct Outputs<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) engine: PhantomData<&'a Engine>,
}

impl<'a> Outputs<'a> {
    /// The values of the output `name`, in row-major order.
    pub fn get(&self, name: &str) -> Result<&'a [f32], EngineError> {
        let outputs = &self.plan.layout.outputs;
        let Some((_, slot)) = outputs.iter().find(|(known, _)| known == name) else {
            let known = outputs.iter().map(|(known, _)| known.clone()).collect();
            return Err(EngineError::Output { name: name.into(), known });
        };
        // SAFETY: an output is dense f32 in memory of the engine or the plan. Both are borrowed for
        // 'a, so it is neither freed nor written.
        Ok(unsafe {
            std::slice::from_raw_parts(self.plan.address(slot).cast(), slot.ty.elements())
        })
    }
}
