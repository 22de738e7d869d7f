//! What fine-tuning changes in a model, with no change to the model's code.

use shardwise_graph::DType;
use wildmatch::WildMatch;

use crate::parameter::is_in_layer;
use crate::{Lora, Parameter};

/// Which of a model's weights train. By default all do.
///
/// A frozen weight has no gradient and no optimiser's state, and can stay in 16 bits. Running statistics
/// still move, as in PyTorch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Adaptation {
    /// The layers that do not train, with all that is within them. In a name, `*` matches any text.
    pub frozen: Vec<String>,
    /// Gives each other linear layer an adapter, and freezes all but the adapters and the `head`.
    pub lora: Option<Lora>,
    /// The layers that train whole beside adapters, such as a new classifier.
    pub head: Vec<String>,
    /// The type in which frozen matrices are kept: f32, or that of the file which they come from.
    pub frozen_type: DType,
}

impl Default for Adaptation {
    fn default() -> Self {
        Self::NONE
    }
}

impl Adaptation {
    pub(crate) const NONE: Self =
        Self { frozen: Vec::new(), lora: None, head: Vec::new(), frozen_type: DType::F32 };

    /// For a model that is only run, with its matrices kept as `frozen_type`.
    pub fn all_frozen(frozen_type: DType) -> Self {
        Self { frozen: vec!["*".into()], frozen_type, ..Self::NONE }
    }

    /// Whether every weight trains.
    pub fn is_none(&self) -> bool {
        self.frozen.is_empty() && self.lora.is_none()
    }

    /// Whether the model's own parameter `name` stays as it is.
    pub(crate) fn freezes(&self, name: &str) -> bool {
        self.names(name) || (self.lora.is_some() && !self.is_in_head(name))
    }

    /// The adapter of the linear layer whose weight is `name`.
    pub(crate) fn lora_of(&self, name: &str) -> Option<Lora> {
        self.lora.filter(|_| !self.names(name) && !self.is_in_head(name))
    }

    fn names(&self, parameter: &str) -> bool {
        self.frozen.iter().any(|pattern| matches(pattern, parameter))
    }

    fn is_in_head(&self, parameter: &str) -> bool {
        self.head.iter().any(|layer| is_in_layer(parameter, layer))
    }

    /// Refuses what has no effect on a model with these `parameters`, as that is a mistake.
    #[doc(hidden)]
    pub fn check(&self, parameters: &[Parameter]) -> Result<(), String> {
        let is_unknown = |pattern: &&String| {
            !parameters.iter().any(|it| it.is_frozen() && matches(pattern, &it.name))
        };
        if let Some(pattern) = self.frozen.iter().find(is_unknown) {
            let mut layers: Vec<_> = parameters
                .iter()
                .filter(|it| !it.is_adapter())
                .filter_map(|it| Some(it.name.rsplit_once('.')?.0))
                .collect();
            layers.dedup();
            let shown = layers.iter().step_by(layers.len().div_ceil(4).max(1)).chain(layers.last());
            let mut shown: Vec<_> = shown.map(|layer| format!("`{layer}`")).collect();
            shown.dedup();
            return Err(format!(
                "no layer matches `{pattern}`, so none is frozen; layers have names such as {}, and `*` \
                 matches any text",
                shown.join(", ")
            ));
        }
        match self.lora.is_some() && !parameters.iter().any(Parameter::is_adapter) {
            true => Err("the model has no linear layer that could take an adapter".into()),
            false => Ok(()),
        }
    }
}

/// Whether `pattern` matches `parameter` or a layer that it lies in.
fn matches(pattern: &str, parameter: &str) -> bool {
    let pattern = WildMatch::new(pattern);
    let ends = parameter.match_indices('.').map(|(at, _)| at).chain([parameter.len()]);
    ends.map(|end| &parameter[..end]).any(|name| pattern.matches(name))
}
