//! A language model as ONNX.

use shardwise_nn::Past;
use shardwise_onnx::{Dim, ElementType};

use super::TextModel;
use super::setup::{find_tokenizer, tokenizer_source};
use crate::task::{Exporter, INPUT_IDS, LOGITS};
use crate::{Monitor, Result};

pub(super) fn export(
    model: &TextModel,
    file: &mut Exporter,
    monitor: &mut dyn Monitor,
) -> Result<()> {
    let (network, sizes) = (&model.network, model.network.sizes());
    let inputs = [(INPUT_IDS, file.per_token(INPUT_IDS))];
    let logits = file.record(sizes.context, &inputs, |net, shape| {
        let tokens = net.graph().integer_input(INPUT_IDS, shape);
        network.logits(net, &network.features(net, &tokens, Past::Row))
    })?;
    let shape = [Dim::Batch, Dim::Length, Dim::Fixed(sizes.vocabulary)];
    file.onnx.output(LOGITS, logits, ElementType::F32, &shape);
    file.describe("max_length", &model.trained_context.min(file.longest));
    // A model that was trained on files of tokens may have none.
    let tokenizer = find_tokenizer(&tokenizer_source(file.trained), network, monitor)?;
    file.describe("end_tokens", &model.ends_with(tokenizer.as_ref()));
    tokenizer.inspect(|it| file.describe_tokenizer(it));
    Ok(())
}
