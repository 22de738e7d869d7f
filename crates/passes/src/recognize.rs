//! Finds groups of ops that a larger composite stands for.

use shardwise_graph::ops::{CrossEntropy, Function, MatMul, Op, OutputLoss, Reduce, ReduceKind};
use shardwise_graph::{DType, Expr, Node, Program, Uses};

use crate::Rewritten;
use crate::pattern::{Match, Pattern, op, value, when};
use crate::rewrite::{Rewriter, downstream, from_gradients, gradient_requests, rewrite};
use crate::simplify::is_transpose;

/// Fewer logits than this stay in a core's cache anyway. Unfused, the layer's update also joins its gradient.
const FEWEST_LOGITS: usize = 1 << 17;

/// Turns a linear layer and the summed cross-entropy of its logits into an [`OutputLoss`], where nothing else
/// needs the logits, they are many, and they outnumber the layer's inputs.
pub fn recognize(program: &Program) -> Rewritten {
    // The fused op's gradients cannot be differentiated again.
    let from_gradients = from_gradients(program);
    if gradient_requests(program).any(|request| from_gradients[request.inputs[0].0]) {
        return Ok(program.clone());
    }
    // A frozen weight is no variable, and needs no gradient.
    let variables = gradient_requests(program).flat_map(|request| &request.inputs[1..]);
    let varies = downstream(program, variables.copied());
    let (uses, patterns) = (Uses::of(program), output_losses());
    rewrite(program, |new, node| {
        let mut ways = patterns.iter().flat_map(|it| it.matches(program, node.outputs[0]));
        let fused = ways.find_map(|found| fuse(program, &uses, &varies, &found, new));
        fused.map_or_else(|| new.copy(node), |loss| vec![loss])
    })
}

/// `sum(cross_entropy(reshape(x · weight + bias), labels))`, with and without the reshape and the bias.
fn output_losses() -> Vec<Pattern> {
    let product = op(MatMul::Plain, [value("x"), value("weight")]);
    let layers = [op(Function::Add, [product.clone(), value("bias")]), product];
    let logits = layers
        .into_iter()
        .flat_map(|it| [when(|op| matches!(op, Op::Reshape(_)), [it.clone()]), it]);
    let losses = logits.map(|logits| when(Op::is::<CrossEntropy>, [logits, value("labels")]));
    losses
        .map(|it| when(|op| matches!(op, Op::Reduce(Reduce { kind: ReduceKind::Sum, .. })), [it]))
        .collect()
}

/// Records the fused op for one of [`output_losses`], if that is right and pays.
fn fuse(
    program: &Program,
    uses: &Uses,
    varies: &[bool],
    found: &Match,
    new: &Rewriter,
) -> Option<Expr> {
    let nodes: Vec<&Node> = found.nodes.iter().map(|&index| &program.nodes[index]).collect();
    let [sum, loss, .., product] = nodes[..] else { return None };
    let (x, matrix, bias) = (found.value("x"), found.value("weight"), found.get("bias"));
    let (logits, [inputs, classes]) =
        (program.ty(loss.inputs[0]), program.ty(matrix).shape[..].try_into().ok()?);
    let fits = program.ty(sum.outputs[0]).shape.is_empty()
        && program.ty(found.value("labels")).dtype == DType::I32
        && logits.columns() == classes
        && bias.is_none_or(|bias| program.ty(bias).shape == [classes])
        && nodes[1..].iter().all(|node| uses.only_reader(node.outputs[0]).is_some());
    if !fits || logits.elements() < FEWEST_LOGITS || classes < inputs {
        return None;
    }
    let inputs_first = !is_transpose(&program.producer(matrix).op);
    let weight = if inputs_first { matrix } else { program.producer(matrix).inputs[0] };
    let layer = [Some(x), Some(weight), bias];
    let op = OutputLoss {
        inputs_first,
        biased: bias.is_some(),
        smoothing: loss.op.get::<CrossEntropy>()?.smoothing,
        gradients: layer.map(|operand| operand.is_some_and(|it| varies[it.0])),
    };
    // Strategies know it by the name of the linear layer.
    new.graph.with_origin(product.origin.clone(), || {
        let (_, rows) = program.ty(x).shape.split_last()?;
        let by_row = loss.inputs[1..].iter().map(|&it| new.value(it).reshape(rows));
        let operands: Vec<_> =
            layer.into_iter().flatten().map(|it| new.value(it)).chain(by_row).collect();
        new.record(op.into(), &operands).into_iter().next()
    })
}
