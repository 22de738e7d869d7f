//! The private parsers, for fuzzing. Each gives its refusal, and panics if what it took is unsound.

use std::path::Path;
use std::sync::LazyLock;

use shardwise_graph::Graph;
use shardwise_learner::strategy::{Strategy, parse};
use shardwise_models::{Architecture, Classifier};
use shardwise_nn::{Mode, Net};
use shardwise_runtime::split::{Layer, Split};

use crate::Result;
use crate::task::Trained;

static LAYERS: LazyLock<Vec<Layer>> = LazyLock::new(|| {
    let (graph, model) = (Graph::new(), Classifier::new(Architecture::ResNet18, 2));
    let images = graph.input("images", [4, 64, 64, 3]);
    let (logits, _) = Net::build(&graph, Mode::Inference, |net| model.forward(net, &images));
    graph.output("logits", &logits);
    let prepared = graph.finish().and_then(|it| Split::default().prepare(&it, Default::default()));
    prepared.expect("it is a built-in model").layers()
});

/// A strategy for ResNet-18 comes back the same from the file that a run writes, and from a config.
pub fn strategy(bytes: &[u8]) -> Result<(), String> {
    const WORKERS: usize = 4;
    let strategy = parse(bytes, &LAYERS, WORKERS)?;
    let written = strategy.to_string();
    assert_eq!(parse(written.as_bytes(), &LAYERS, WORKERS).as_ref(), Ok(&strategy));

    let json = serde_json::to_string(&strategy).expect("it is plain data");
    let stored: Strategy = serde_json::from_str(&json).expect("it was just written");
    assert!(stored.workers() <= WORKERS);
    assert_eq!(stored, strategy);
    Ok(())
}

/// The config of a run or of a pretrained model gives sizes that can be computed with.
pub fn config(folder: &Path) -> Result<()> {
    assert!(folder.is_dir(), "any other name could be a Hugging Face id");
    let Trained { model, config, .. } = Trained::open(folder)?;
    let batch_size = config.map_or(1, |config| config.settings.scoring_batch());
    assert!(model.batch_bytes(batch_size) > 0, "{}", model.describe_samples());
    Ok(())
}
