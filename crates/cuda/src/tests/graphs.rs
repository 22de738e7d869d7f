//! The graphs that are lowered.

use shardwise_comm::Compression;
use shardwise_graph::{CrossEntropyOptions, DType, Expr, Graph, Precision, Reduction};
use shardwise_models::{Architecture, Classifier, LanguageModel, NamedSize};
use shardwise_nn::{Mode, Net, Optimizer, Past};
use shardwise_plan::Plan;

use crate::{Schedule, Target};

pub const A100: Target = Target::alone(80, 108);
pub const H100: Target = Target::alone(90, 132);

pub struct Lowered {
    pub name: String,
    pub plan: Plan,
    pub schedule: Schedule,
}

/// Every family's training step and inference, and the ops that no model has, in each precision.
pub fn all(target: Target) -> impl Iterator<Item = Lowered> {
    let mut graphs =
        vec![("other ops".to_owned(), other_ops()), ("primitives".to_owned(), primitives())];
    for mode in [Mode::Training, Mode::Inference] {
        for &architecture in Architecture::SMALLEST {
            graphs.push((format!("{architecture} {mode:?}"), classifier(architecture, mode)));
        }
        for NamedSize { name, model, .. } in LanguageModel::named() {
            graphs.push((format!("{name} {mode:?}"), language_model(&model, mode)));
        }
    }
    graphs.into_iter().flat_map(move |(name, graph)| {
        [Precision::F32, Precision::Bf16, Precision::F16].map(|precision| {
            let backend = Schedule::backend();
            let program = backend.passes.prepare(&graph.finish().unwrap(), |_, _| false).unwrap();
            let plan = Plan::new(&program, precision, backend).unwrap();
            let schedule = Schedule::new(&plan, precision, Compression::None, target);
            Lowered { name: format!("{name} {precision:?}"), plan, schedule }
        })
    })
}

fn step(mode: Mode, optimizer: Optimizer, loss: impl FnOnce(&Net) -> Expr) -> Graph {
    let graph = Graph::new();
    let (loss, parameters) = Net::build(&graph, mode, loss);
    graph.output("loss", &loss);
    if mode == Mode::Training {
        optimizer.minimize(&loss, &parameters);
    }
    graph
}

fn classifier(architecture: Architecture, mode: Mode) -> Graph {
    step(mode, Optimizer::sgd(0.1), |net| {
        let [height, width] = architecture.default_image_size();
        let images = net.graph().input("images", [33, height, width, 3]);
        let logits = Classifier::new(architecture, 10).forward(net, &images);
        logits.cross_entropy(&net.graph().integer_input("labels", [33]), Reduction::Mean)
    })
}

fn language_model(model: &LanguageModel, mode: Mode) -> Graph {
    let mut optimizer = Optimizer::adamw(0.1);
    optimizer.clip = 1.0;
    step(mode, optimizer, |net| {
        let tokens = |name| net.graph().integer_input(name, [5, model.sizes().context]);
        let features = model.features(net, &tokens("tokens"), Past::Row);
        model.loss(net, &features, &tokens("next"), CrossEntropyOptions::default().ignore(None))
    })
}

fn other_ops() -> Graph {
    let graph = Graph::new();
    let (x, qkv) = (graph.state("x", [8, 40, 40, 8]), graph.state("qkv", [2, 70, 3 * 128]));
    let functions = x.abs().log().tanh().sigmoid().sqrt().maximum(&x).greater(&x.exp()) * &x;
    let pooled = functions.adaptive_max_pool2d([2, 2]).sum();
    let attended = [1, 16].map(|heads| qkv.causal_attention(heads).sum());
    let loss = pooled + &attended[0] + &attended[1];
    for (index, gradient) in graph.gradients(&loss, &[x, qkv.clone()]).iter().enumerate() {
        graph.output(&index.to_string(), gradient.as_ref().unwrap());
    }
    let (cache, position) =
        (graph.state("cache", [2, 90, 256]), graph.integer_input("position", []));
    graph.output("cached", &qkv.cached_attention(2, &cache, &position));
    let (token, cache) = (qkv.slice(1, 0..1), graph.state("other cache", [2, 90, 256]));
    graph.output("once", &token.cached_attention(2, &cache, &position));
    graph
}

/// Each function on each type, each kind of formula, and the primitives that move elements.
fn primitives() -> Graph {
    let graph = Graph::new();
    let (x, weight) = (graph.state("x", [8, 300, 64]), graph.state("weight", [64]));
    let frozen = graph.typed_state("frozen", [64, 64], DType::BF16);
    let (mask, ids) =
        (graph.boolean_input("mask", [8, 1, 64]), graph.integer_input("ids", [8, 300]));

    let activated = mask.select(&(x.matmul(&frozen).silu() * &weight).erf(), &x.floor());
    let normed = &activated * activated.square().mean_over(&[2]).unsqueeze(2).rsqrt() * &weight;
    let waves = normed.softmax().sin().cos().pow(&x).minimum(&x);
    // As long as a formula can be, with a result from every other term.
    let chain = std::iter::successors(Some(x.exp()), |it| Some(it.abs() - 1.0));
    let moved = waves.cumsum(1).slice_by(2, 1..60, 3).pad(1, [1, 2], 0.0);
    let gathered = x.gather(2, &ids.unsqueeze(2)).sum() + x.index_select(1, &ids).sum();
    let gradients = graph.gradients(&(moved.sum() + gathered), &[x.clone(), weight]);

    let other = ids.slice(0, 0..1);
    let integers =
        (-&ids * &other - ids.abs()).floor_div(&(&ids + 1)).maximum(&other).minimum(&ids);
    let chosen = ids.equal(&other).select(&integers, &ids.greater(&other).cast(DType::I32));
    let types = [DType::F32, DType::BF16, DType::F16, DType::I32, DType::U8, DType::Bool];
    let casts = [&x, &chosen].into_iter().flat_map(|it| types.map(|to| it.cast(to).flip(1)));
    let results = gradients.into_iter().flatten().chain(casts).chain(chain.take(30));
    for (index, result) in results.chain([x.argmax(2)]).enumerate() {
        graph.output(&index.to_string(), &result);
    }
    graph
}
