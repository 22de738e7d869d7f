//! Which of a model's weights a job trains, and the adapter that it leaves for PEFT.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;
use shardwise_nn::{Adaptation, Lora, Parameter, WeightFile};

use super::Model;
use crate::run::{Config, Folder, Origin};
use crate::{Learner, Result, TrainOptions, files};

/// It lies apart from the whole model, which transformers would otherwise add it to a second time.
const ADAPTER: &str = "adapter";
const ADAPTER_CONFIG: &str = "adapter/adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter/adapter_model.safetensors";
/// Adapters learn best at about this multiple of the rate for whole weights: Schulman et al., "LoRA without
/// regret" (2025).
const LORA_RATE: f64 = 10.0;
const TOKENS_OF_A_PART: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FineTuning {
    #[serde(default)]
    pub freeze: Vec<String>,
    pub lora: Option<Lora>,
}

impl FineTuning {
    pub fn new(options: &TrainOptions) -> Self {
        Self { freeze: options.freeze.clone(), lora: options.lora.map(Lora::new) }
    }

    /// Whether a checkpoint lacks some weights, which then come from where the run began.
    pub fn freezes_any(&self) -> bool {
        !self.freeze.is_empty() || self.lora.is_some()
    }

    /// The learning rate that suits it, given that for all weights.
    pub fn rate(&self, usual: f64) -> f64 {
        // As text, so that the rate that is printed has no stray digits.
        self.lora.map_or(usual, |_| format!("{:.2e}", usual * LORA_RATE).parse().unwrap_or(usual))
    }

    /// The parts in which workers on CPUs compute a batch. Beside adapters the activations are most of the
    /// memory, so a part is no larger than its products need. With dropout, parts would change the draws.
    pub fn usual_parts(&self, model: &Model, batch_size: usize, workers: usize) -> usize {
        let tokens =
            model.tokens_per_sample().filter(|_| self.lora.is_some() && model.dropout() == 0.0);
        tokens.map_or(1, |tokens| batch_size.div_ceil(TOKENS_OF_A_PART.div_ceil(tokens) * workers))
    }

    /// Frozen weights keep the type that they have in `origin`.
    pub fn adaptation(&self, model: &Model, origin: Option<&Origin>) -> Result<Adaptation> {
        let mut adaptation = Adaptation::default();
        (adaptation.frozen, adaptation.lora) = (self.freeze.clone(), self.lora);
        adaptation.head = model.head().into_iter().map(String::from).collect();
        if let Some(origin) = origin.filter(|_| self.freezes_any()) {
            adaptation.frozen_type = WeightFile::open(&origin.weights)?.matrix_type();
        }
        Ok(adaptation)
    }
}

/// Writes the run's adapter as PEFT stores one, if it has any: as it is now, or as of an `earlier` file.
pub(crate) fn write_adapter(
    run: &Folder,
    learner: &Learner,
    config: &Config,
    earlier: Option<&WeightFile>,
) -> Result<()> {
    let Some(lora) = config.settings.fine_tuning.lora else { return Ok(()) };
    let adapted = || learner.parameters().iter().filter(|it| it.adapter().is_some());
    // For a classifier of texts, PEFT itself keeps all of a layer by that name.
    let task = config.model.kind().peft_task;
    let kept = |it: &'static str| {
        if task.is_some() && it.starts_with("classifier.") { "classifier" } else { it }
    };
    let mut whole = Vec::from_iter(config.model.head().into_iter().map(kept));
    whole.dedup();
    let (base, revision) = config.origin.as_ref().map(base_model).unwrap_or_default();
    let settings = json!({
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": true,
        "fan_in_fan_out": adapted().any(Parameter::is_adapted_inputs_first),
        "target_modules": Vec::from_iter(adapted().filter_map(|it| it.name.strip_suffix(".weight"))),
        "modules_to_save": Some(whole).filter(|it| !it.is_empty()),
    });
    run.make_folder(ADAPTER)?;
    run.write(ADAPTER_CONFIG, |writer| files::write_json(writer, &settings))?;
    run.write(ADAPTER_WEIGHTS, |writer| learner.write_adapter(writer, "base_model.model.", earlier))
}

/// For a run that has lost its weights.
pub(crate) fn remove_adapter(run: &Folder) -> Result<()> {
    if run.has(ADAPTER_WEIGHTS) { run.remove(ADAPTER_WEIGHTS) } else { Ok(()) }
}

/// Its Hugging Face id with the commit, or else its folder from anywhere. A bare file of weights has neither.
fn base_model(Origin { name, weights, .. }: &Origin) -> (Option<String>, Option<String>) {
    let folder = weights.parent().unwrap_or(weights);
    let is_cached = folder.parent().and_then(Path::file_name).is_some_and(|it| it == "snapshots");
    if weights.ends_with(Path::new(name).file_name().unwrap_or(name.as_ref())) {
        (None, None)
    } else if is_cached && !Path::new(name).exists() {
        (Some(name.clone()), folder.file_name().map(|it| it.display().to_string()))
    } else {
        (Some(folder.display().to_string()), None)
    }
}
