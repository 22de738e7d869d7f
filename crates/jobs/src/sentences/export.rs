//! A classifier of texts as ONNX.

use shardwise_graph::DType;

use super::SentenceModel;
use crate::task::{Exporter, INPUT_IDS};
use crate::{InferenceOptions, Result};

const MASK: &str = "attention_mask";

pub(super) fn export(model: &SentenceModel, file: &mut Exporter) -> Result<()> {
    let tokenizer = model.reader(file.trained, &InferenceOptions::default())?.tokenizer;
    let inputs = [INPUT_IDS, MASK].map(|name| (name, file.per_token(name)));
    let logits = file.record(model.encoder.sizes().context, &inputs, |net, shape| {
        let [tokens, mask] = [INPUT_IDS, MASK].map(|name| net.graph().integer_input(name, shape));
        model.encoder.classify(net, &tokens, &mask.cast(DType::Bool), model.class_names.len())
    })?;
    file.classify(logits);
    file.describe("max_length", &model.seq_len.min(file.longest));
    file.describe_tokenizer(&tokenizer);
    Ok(())
}
