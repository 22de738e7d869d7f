use shardwise_graph::{Expr, Graph};

use crate::harness::{Case, check, check_graph, pairs};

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
    check_sizes([[1, 70, 1, 256], [1, 35, 2, 200]]);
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
    assert!(refusal(&[1, 4, 3 * 257], 1, None).contains("at most 256 channels, not 257"));
    assert!(refusal(&[1, 4, 24], 2, Some([1, 3, 16])).contains("cache [1, 4 or more, 16]"));
}
