//! Models with attention, norms and cross-entropy in all their forms.

use shardwise_graph::ops::OutputLoss;
use shardwise_graph::{AttentionOptions, CrossEntropyOptions, DType, Expr};

use super::Builder;

impl Builder {
    pub(super) fn attention_in_any_form(&self, samples: usize) -> Expr {
        let (random, length) = (&self.random, 1 + self.random.below(6));
        let input = self.graph.input("x", [samples, length, 6]);
        let mut x = self.linear(&input, 12);
        for _ in 0..1 + random.below(2) {
            x = &x + self.linear(&self.attend(&self.any_norm(&x), &input), 12);
        }
        let features = self.any_norm(&x);
        self.graph.output("features", &features);
        // From −1, which is ignored, to 4. The first position always counts.
        let labels =
            (self.graph.input("labels", [samples, length]) * 1.7 + 2.0).floor().cast(DType::I32);
        let labels = labels.maximum(&-self.graph.arange(length));
        self.any_loss(&features, &labels)
    }

    fn any_norm(&self, x: &Expr) -> Expr {
        let vector = || self.parameter(&[x.channels()]);
        self.layer(|| match self.random.below(4) {
            0 => x.rms_norm(Some(&vector()), 0.1),
            1 => x.layer_norm_with(Some(&vector()), None, 0.1),
            2 => x.group_norm(self.random.pick(&[1, 3]), Some(&vector()), Some(&vector()), 0.1),
            _ => x.softmax_along(1 + self.random.below(2)) + x,
        })
    }

    /// Attends to the first positions of `x`. The model's `input` decides any padding.
    fn attend(&self, x: &Expr, input: &Expr) -> Expr {
        let (random, [samples, length]) = (&self.random, [x.shape()[0], x.shape()[1]]);
        let (key_heads, keys) = (1 + random.below(4), 1 + random.below(length));
        let (heads, memory) = (key_heads * (1 + random.below(2)), x.slice(1, 0..keys));
        let (q, k, v) = (
            self.linear(x, heads * 2),
            self.linear(&memory, key_heads * 2),
            self.linear(&memory, key_heads * 3),
        );
        let mut options = AttentionOptions::new(heads).key_heads(key_heads);
        if random.below(2) == 0 {
            options = options.causal();
        }
        let is_seen = input.slice(1, 0..keys).slice(2, 0..1).greater(&self.graph.scalar(-1.0));
        options = match random.below(3) {
            0 => options.mask(&is_seen.reshape([samples, 1, 1, keys])),
            1 => options.mask(&self.parameter(&[random.pick(&[1, heads]), length, keys])),
            _ => options,
        };
        let counter = self.graph.integer_input("counter", [2]);
        self.layer(|| q.attention(&k, &v, options.dropout(random.pick(&[0.0, 0.3]), &counter)))
    }

    fn any_loss(&self, features: &Expr, labels: &Expr) -> Expr {
        let (graph, smoothing) = (&self.graph, self.random.pick(&[0.0, 0.2]));
        if self.random.below(2) == 0 {
            let weights = graph.constant([5], &[1.0, 0.5, 2.0, 3.0, 1.5]);
            let options = CrossEntropyOptions::default()
                .ignore(-1)
                .smoothing(smoothing)
                .class_weights(&weights);
            return self.linear(features, 5).cross_entropy_with(labels, options);
        }
        // A pass would choose the fused op only for many logits.
        let inputs_first = self.random.below(2) == 0;
        let op = OutputLoss { inputs_first, biased: true, smoothing, gradients: [true; 3] };
        let (weight, bias) =
            (self.parameter(&if inputs_first { [12, 5] } else { [5, 12] }), self.parameter(&[5]));
        let counts = labels.greater(&graph.integer(-1)).cast(DType::F32);
        let operands = [features, &weight, &bias, &labels.maximum(&graph.integer(0)), &counts];
        self.layer(|| graph.record_node(op.into(), &operands).remove(0)) / counts.sum()
    }
}
