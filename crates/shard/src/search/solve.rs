//! Picks one option for each node so that the sum of the nodes' and the pairs' costs is least.
//!
//! A node with at most two neighbours is taken out, and its best answer to each of their options
//! becomes a cost between them: OptCNN's node and edge elimination. Chains, residual blocks and
//! parallel branches all dissolve so. In any tangle that remains, a node is fixed at the option that
//! looks best for it.

use std::collections::BTreeMap;

/// The cost of each option of `first` with each of `second`, row by row.
#[derive(Clone, Debug)]
pub(super) struct Pair {
    pub first: usize,
    pub second: usize,
    pub costs: Vec<f64>,
}

/// A node that was taken out, with its pick for each combination of its neighbours' picks.
struct Answer {
    node: usize,
    neighbours: Vec<usize>,
    picks: Vec<usize>,
}

pub(super) fn minimize(mut own: Vec<Vec<f64>>, pairs: Vec<Pair>) -> Vec<usize> {
    let counts: Vec<_> = own.iter().map(Vec::len).collect();
    // For each node and neighbour, the costs by the node's option and then the neighbour's.
    let mut links = vec![BTreeMap::<usize, Vec<f64>>::new(); own.len()];
    let join = |links: &mut [BTreeMap<_, Vec<f64>>], Pair { first, second, costs }| {
        for (node, other, is_turned) in [(first, second, false), (second, first, true)] {
            let sums = links[node].entry(other).or_insert_with(|| vec![0.0; costs.len()]);
            for (at, sum) in sums.iter_mut().enumerate() {
                let (a, b) = (at / counts[other], at % counts[other]);
                *sum += if is_turned { costs[b * counts[node] + a] } else { costs[at] };
            }
        }
    };
    pairs.into_iter().for_each(|pair| join(&mut links, pair));

    let (mut left, mut answers): (Vec<_>, _) = ((0..own.len()).collect(), Vec::new());
    while let Some(place) = (0..left.len()).min_by_key(|&it| links[left[it]].len()) {
        let node = left.swap_remove(place);
        let around: Vec<_> = std::mem::take(&mut links[node]).into_iter().collect();
        around.iter().for_each(|(other, _)| drop(links[*other].remove(&node)));
        let row = |(other, costs): &(usize, Vec<f64>), option: usize| {
            costs[option * counts[*other]..][..counts[*other]].to_vec()
        };
        let best = |cost: &dyn Fn(usize) -> f64| {
            let costs = (0..counts[node]).map(|option| (own[node][option] + cost(option), option));
            costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a node has options")
        };
        if around.len() > 2 {
            let cheapest = |link, option| row(link, option).into_iter().fold(f64::MAX, f64::min);
            let (_, pick) = best(&|option| around.iter().map(|link| cheapest(link, option)).sum());
            for link in &around {
                own[link.0].iter_mut().zip(row(link, pick)).for_each(|(sum, cost)| *sum += cost);
            }
            answers.push(Answer { node, neighbours: Vec::new(), picks: vec![pick] });
            continue;
        }
        let neighbours: Vec<_> = around.iter().map(|(other, _)| *other).collect();
        // For each combination of the neighbours' options, the least cost so far and the option that has it.
        let combinations = neighbours.iter().map(|&it| counts[it]).product();
        let (mut costs, mut picks) = (vec![f64::INFINITY; combinations], vec![0; combinations]);
        for (option, cost) in own[node].iter().enumerate() {
            let mut rows = around.iter().rev().map(|link| row(link, option));
            let [inner, outer] = [(); 2].map(|()| rows.next().unwrap_or(vec![0.0]));
            let cells = costs.chunks_mut(inner.len()).zip(picks.chunks_mut(inner.len()));
            for ((costs, picks), outer) in cells.zip(outer) {
                let base = cost + outer;
                for ((least, pick), inner) in costs.iter_mut().zip(picks).zip(&inner) {
                    let is_less = base + inner < *least;
                    (*least, *pick) =
                        if is_less { (base + inner, option) } else { (*least, *pick) };
                }
            }
        }
        match neighbours[..] {
            [first, second] => join(&mut links, Pair { first, second, costs }),
            [only] => own[only].iter_mut().zip(costs).for_each(|(sum, cost)| *sum += cost),
            _ => {}
        }
        answers.push(Answer { node, neighbours, picks });
    }
    let mut chosen = vec![0; own.len()];
    for Answer { node, neighbours, picks } in answers.into_iter().rev() {
        chosen[node] = picks[neighbours.iter().fold(0, |at, &it| at * counts[it] + chosen[it])];
    }
    chosen
}

#[cfg(test)]
mod tests {
    use shardwise_graph::ops::Uniform;

    use super::*;

    #[test]
    fn blocks_with_shortcuts_are_solved_exactly() {
        let (ends, counts) =
            ([(0, 1), (1, 2), (0, 2), (3, 2), (3, 4), (2, 4), (4, 5), (4, 5)], [2, 3, 4, 3, 2, 3]);
        for seed in 0..20 {
            let mut draws = (0..).map(|index| f64::from(Uniform::draw(seed, index)));
            let mut costs = |len: usize| draws.by_ref().take(len).collect::<Vec<_>>();
            let own: Vec<_> = counts.iter().map(|&it| costs(it)).collect();
            let pair = |(first, second): (usize, usize)| Pair {
                first,
                second,
                costs: costs(counts[first] * counts[second]),
            };
            let pairs = ends.map(pair).to_vec();
            let total = |picks: &[usize]| {
                let linked = pairs
                    .iter()
                    .map(|it| it.costs[picks[it.first] * counts[it.second] + picks[it.second]]);
                linked.chain(own.iter().zip(picks).map(|(costs, &pick)| costs[pick])).sum::<f64>()
            };
            let picks_of = |mut number: usize| counts.map(|it| (number % it, number /= it).0);
            let least = (0..counts.iter().product())
                .map(|it| total(&picks_of(it)))
                .fold(f64::MAX, f64::min);
            assert_eq!(total(&minimize(own.clone(), pairs.clone())), least, "seed {seed}");
        }
    }
}
