use shardwise_graph::{AttentionOptions, DType, Expr, Graph, Precision};

use crate::harness::{Case, check, check_graph, engine, is_on_cpu, pairs, setups};

/// Each size is the samples, the tokens, the heads and their width.
#[track_caller]
fn check_sizes(sizes: impl IntoIterator<Item = [usize; 4]>) {
    check(sizes, |case, &[samples, length, heads, width]| {
        case.input(&[samples, length, 3 * heads * width]).causal_attention(heads)
    });
}

/// Queries, keys and values as a layer makes them, which mixed precision stores narrow.
fn projected(case: &Case, [samples, length, heads, width]: [usize; 4]) -> Expr {
    case.projection(&case.input(&[samples, length, 16]), 3 * heads * width)
}

#[test]
fn any_head_width() {
    check_sizes([1, 5, 8, 24, 32, 33, 64, 80, 128].map(|width| [2, 19, 3, width]));
    check_sizes([[1, 70, 1, 256], [1, 35, 2, 200], [1, 9, 1, 300]]);
}

#[test]
fn any_length() {
    check_sizes([1, 2, 15, 17, 47, 49, 63, 64, 65, 127, 128, 129].map(|length| [2, length, 2, 8]));
    check_sizes([[1, 301, 2, 64], [2, 128, 1, 64], [1, 131, 1, 128], [1, 97, 2, 24]]);
}

#[test]
fn between_projections() {
    let sizes = [
        [2, 7, 3, 5],
        [2, 33, 2, 24],
        [1, 64, 4, 32],
        [2, 130, 2, 64],
        [1, 66, 1, 128],
        [1, 257, 1, 64],
    ];
    check(sizes, |case, &size| {
        case.projection(&projected(case, size).causal_attention(size[2]), 9)
    });
}

#[test]
fn scores_whose_exponentials_overflow() {
    check([20, 150], |case, &length| {
        // One channel of each query and key adds 200 to every score, and the rest spread them wide.
        let offset: Vec<_> = (0..48).map(|c| if c == 0 || c == 16 { 28.0 } else { 0.0 }).collect();
        let spread: Vec<_> = offset.iter().map(|&it| if it > 0.0 { 0.0 } else { 2.0 }).collect();
        let [offset, spread] = [offset, spread].map(|it| case.graph.constant([48], &it));
        (case.input(&[1, length, 48]) * spread + offset).causal_attention(1)
    });
}

#[test]
fn operands_and_results_among_other_channels() {
    check([5, 16], |case, &width| {
        let y = case.input(&[2, 21, 6 * width + 7]).slice(2, 3..3 + 6 * width).causal_attention(2);
        case.graph.concat(&[case.input(&[2, 21, 3]), y], 2)
    });
}

/// Two samples of `queries` tokens in four heads of width 8, against `keys` tokens in two heads whose values have
/// width 5.
fn grouped(
    case: &Case,
    [queries, keys]: [usize; 2],
    options: impl Fn(AttentionOptions) -> AttentionOptions,
) -> Expr {
    let (q, k, v) =
        (case.input(&[2, queries, 32]), case.input(&[2, keys, 16]), case.input(&[2, keys, 10]));
    q.attention(&k, &v, options(AttentionOptions::new(4).key_heads(2)))
}

/// A length that crosses the tiles of the CPU's kernel. A GPU decomposes these forms, and so has no such tiles.
fn long(length: usize) -> usize {
    if is_on_cpu() { length } else { length.div_ceil(6) }
}

#[test]
fn separate_operands_of_any_two_lengths() {
    check(
        pairs([[1, 1], [1, 50], [19, 3], [70, 100], [130, 49]], [false, true]),
        |case, &(lengths, causal)| {
            grouped(case, lengths.map(long), |it| if causal { it.causal() } else { it.scale(-0.6) })
        },
    );
}

/// One head of keys is shared out between the threads.
#[test]
fn separate_operands_between_projections() {
    check(
        [[1, 1, 7, 20], [3, 1, 16, 16], [4, 4, 33, 2]],
        |case, &[heads, key_heads, width, value_width]| {
            let x = case.input(&[1, long(135), 6]);
            let [q, k, v] = [heads * width, key_heads * width, key_heads * value_width]
                .map(|it| case.projection(&x, it));
            case.projection(
                &q.attention(&k, &v, AttentionOptions::new(heads).key_heads(key_heads).causal()),
                5,
            )
        },
    );
    check([8], |case, &width| {
        let qkv = case.projection(&case.input(&[2, 21, 6]), 6 * width);
        let [q, k, v] = [0, 2, 4].map(|first| qkv.slice(2, first * width..(first + 2) * width));
        case.projection(&q.attention(&k, &v, 2), 5)
    });
}

#[test]
fn a_bias_broadcasts_and_has_a_gradient() {
    let [t, s] = [67, 53].map(long);
    let shapes: [&[usize]; 6] =
        [&[2, 4, t, s], &[4, t, s], &[2, 1, 1, s], &[2, 1, t, s], &[s], &[t, 1]];
    check(shapes.into_iter().zip([false, true].into_iter().cycle()), |case, &(shape, causal)| {
        let bias = case.input(shape);
        grouped(case, [t, s], |it| if causal { it.causal() } else { it }.mask(&bias))
    });
}

#[test]
fn a_mask_may_hide_whole_tiles_and_whole_rows() {
    check(pairs([0, 1, 2], [false, true]), |case, &(kind, causal)| {
        let [t, s] = [70, 110].map(long);
        let (graph, keys) = (&case.graph, case.graph.arange(s));
        let mask = match kind {
            0 => case.labels(&[2, 1, t, s], 2).cast(DType::Bool),
            // The first sample is padded on the left, and the second sees nothing.
            1 => keys.greater(&graph.integer_constant([2, 1, 1, 1], &[long(59) as i32, s as i32])),
            _ => (keys - graph.arange(t).unsqueeze(1)).abs().less(&graph.integer(5)),
        };
        grouped(case, [t, s], |it| if causal { it.causal() } else { it }.mask(&mask))
    });
}

/// Many models hide a key by adding the lowest number. A query with only such keys takes their plain mean.
#[test]
fn a_bias_that_swamps_all_scores_leaves_the_gradients_right() {
    check_graph([f32::MIN], |case, &bias| {
        let (q, v) = (case.input(&[1, 3, 4]), case.input(&[1, 50, 4]));
        let y = q.attention(
            &case.input(&[1, 50, 4]),
            &v,
            AttentionOptions::new(1).mask(&case.given(&[], &[bias]).broadcast_to([50]).detach()),
        );
        case.graph.output("dv", case.graph.gradients(&y.sum(), &[v])[0].as_ref().unwrap());
        case.graph.output("y", &y);
    });
}

#[test]
fn dropout_of_the_weights() {
    check([false, true], |case, &is_masked| {
        let (counter, bias) = (case.integers(&[2], &[7, 3]), case.input(&[4, long(70), long(53)]));
        grouped(case, [70, 53].map(long), |it| {
            if is_masked { it.causal().mask(&bias) } else { it }.dropout(0.3, &counter)
        })
    });
}

#[test]
fn dropout_draws_as_it_would_for_the_stored_weights() {
    let [whole, parts] = [true, false].map(|is_whole| {
        let graph = Graph::new();
        let (x, counter) = (
            (graph.arange(2 * 70 * 4).reshape([2, 70, 4]) * 0.7).sin(),
            graph.integer_constant([1], &[5]),
        );
        let y = match is_whole {
            true => x.attention(&x, &x, AttentionOptions::new(1).dropout(0.4, &counter)),
            false => (x.matmul(&x.transpose()) * 0.5).softmax().dropout(0.4, &counter).matmul(&x),
        };
        graph.output("y", &y);
        let mut engine = engine(setups()[0]);
        let mut plan = engine.compile(&graph, Precision::F32).unwrap();
        engine.run(&mut plan, &[]).unwrap().get("y").unwrap().to_vec()
    });
    assert!(whole.iter().zip(parts).all(|(a, b)| (a - b).abs() < 1e-5));
}

#[test]
fn grouped_heads_with_a_cache() {
    check_graph([[1, 40], [3, 0], [9, 50]], |case, &[length, held]| {
        let [q, k, v] = [48, 16, 16].map(|it| case.projection(&case.input(&[2, length, 5]), it));
        let (cache, position) =
            (case.state(&[2, 60, 32], -1.7, 1.7), case.integers(&[], &[held as i32]));
        let options = AttentionOptions::new(6).key_heads(2).scale(0.3).causal();
        case.graph.output("value", &q.attention_with_cache(&k, &v, options, &cache, &position));
    });
}

#[test]
fn operands_that_do_not_fit_each_other_are_refused() {
    let refusal = |keys: [usize; 3], options: fn(&Graph, AttentionOptions) -> AttentionOptions| {
        let graph = Graph::new();
        let (q, k, v) =
            (graph.input("q", [2, 3, 24]), graph.input("k", keys), graph.input("v", [2, 5, 24]));
        q.attention(&k, &v, options(&graph, AttentionOptions::new(4)));
        graph.finish().unwrap_err().to_string()
    };
    assert!(refusal([2, 4, 24], |_, it| it).contains("keys [n, s, _]"));
    assert!(refusal([2, 5, 12], |_, it| it).contains("12 channels are not keys of 4 heads"));
    assert!(refusal([2, 5, 18], |_, it| it.key_heads(3)).contains("4 heads cannot share 3"));
    assert!(refusal([2, 5, 24], |_, it| it.key_heads(0)).contains("0 equal heads"));
    assert!(refusal([2, 5, 24], |_, it| it.scale(f32::NAN)).contains("must be finite"));
    assert!(
        refusal([2, 5, 24], |graph, it| it.mask(&graph.input("m", [2, 5])))
            .contains("[2, 4, 3, 5]")
    );
    assert!(refusal([2, 5, 24], |graph, it| it.mask(&graph.arange(5))).contains("boolean or real"));
    assert!(refusal([2, 5, 24], |graph, it| it.dropout(1.0, &graph.integer(0))).contains("[0, 1)"));
}

#[test]
fn with_a_cache() {
    // The new tokens, those before them, and the capacity.
    let spans = [
        [1, 0, 1],
        [1, 0, 9],
        [1, 8, 9],
        [1, 300, 310],
        [2, 63, 70],
        [5, 0, 5],
        [7, 45, 60],
        [70, 0, 80],
        [67, 101, 170],
    ];
    let heads = [[1, 2, 64], [2, 3, 5], [2, 1, 24]];
    let wide = [([1, 40, 64], [1, 2, 128]), ([9, 40, 64], [1, 1, 256])];
    let table = pairs(spans, heads).into_iter().chain(wide);
    check_graph(
        pairs(table, [false, true]),
        |case, &(([length, held, capacity], [samples, heads, width]), layered)| {
            let cache = case.state(&[samples, capacity, 2 * heads * width], -1.7, 1.7);
            let qkv = match layered {
                true => projected(case, [samples, length, heads, width]),
                false => case.input(&[samples, length, 3 * heads * width]),
            };
            let y = qkv.cached_attention(heads, &cache, &case.integers(&[], &[held as i32]));
            case.graph.output("value", &if layered { case.projection(&y, 9) } else { y });
        },
    );
}

#[test]
fn a_computed_position_outside_the_cache_is_refused() {
    for (length, position) in pairs([1, 6], [-1, 1 << 30]) {
        let graph = Graph::new();
        let (qkv, cache) = (graph.state("qkv", [2, length, 24]), graph.state("cache", [2, 9, 16]));
        let y = (qkv + 1.0).cached_attention(2, &cache, &(graph.integer(0) + position));
        graph.output("y", &y);
        let mut engine = engine(setups()[0]);
        let mut plan = engine.compile(&graph, Precision::F32).unwrap();
        let error = engine.run(&mut plan, &[]).map(drop).unwrap_err().to_string();
        assert!(error.contains("cached attention"), "{error}");
        assert!(engine.state("cache").unwrap().iter().all(|&it| it == 0.0));
    }
}

#[test]
fn a_cache_is_still_read_as_it_was() {
    check_graph([1, 6], |case, &length| {
        let (cache, position) = (case.state(&[2, 9, 16], -1.0, 1.0), case.integers(&[], &[3]));
        let y = case.input(&[2, length, 24]).cached_attention(2, &cache, &position);
        case.graph.output("value", &y);
        case.graph.output("before", &cache.tanh());
    });
}

#[test]
fn impossible_sizes_are_refused() {
    let refusal = |shape: &[usize], heads: usize, cache: Option<[usize; 3]>| {
        let graph = Graph::new();
        let qkv = graph.input("qkv", shape);
        match cache {
            Some(cache) => qkv.cached_attention(
                heads,
                &graph.state("cache", cache),
                &graph.integer_input("at", []),
            ),
            None => qkv.causal_attention(heads),
        };
        graph.finish().unwrap_err().to_string()
    };
    assert!(refusal(&[4, 24], 2, None).contains("[n, t, 3c]"));
    assert!(refusal(&[1, 4, 24], 0, None).contains("0 equal heads"));
    assert!(refusal(&[1, 4, 24], 3, None).contains("3 equal heads"));
    assert!(refusal(&[1, 4, 24], 2, Some([1, 3, 16])).contains("cache [1, 4 or more, 16]"));
}

#[test]
fn rotary_positions() {
    let angles: [&[usize]; 4] = [&[5, 1], &[5, 17], &[2, 5, 20], &[2, 5, 8]];
    check(angles, |case, angles| {
        let queries = case.projection(&case.input(&[2, 5, 7]), 130).slice(2, 3..123);
        case.projection(&queries.rotary(40, &(case.labels(angles, 50) * 0.3)), 4)
    });
    for (width, angles, cause) in
        [(0, [5, 2], "no heads of 0"), (4, [4, 2], "needs angles"), (4, [5, 3], "no 3 pairs")]
    {
        let graph = Graph::new();
        graph.input("x", [2, 5, 8]).rotary(width, &graph.input("angles", angles));
        assert!(graph.check().unwrap_err().to_string().contains(cause));
    }
}
