//! Which samples are held out. Only their content decides, so no seed and no order does.

use std::collections::BTreeMap;

/// A sample of the pool.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    /// A mark that it shares with its copies, which all go to the same part.
    pub group: u64,
    pub label: i32,
    pub is_trained: bool,
}

/// Tells for each sample whether it is held out. Each class gives its `fraction` to within one
/// sample, as far as it has untrained ones: those with the lowest marks.
pub(crate) fn hold_out(pool: &[Candidate], fraction: f64) -> Vec<bool> {
    let mut order: Vec<_> = (0..pool.len()).collect();
    order.sort_unstable_by_key(|&it| (pool[it].group, pool[it].label));
    let mut classes = BTreeMap::<i32, (usize, Vec<&[usize]>)>::new();
    for group in order.chunk_by(|&a, &b| pool[a].group == pool[b].group) {
        let (size, untrained) = classes.entry(pool[group[0]].label).or_default();
        *size += group.len();
        if group.iter().all(|&it| !pool[it].is_trained) {
            untrained.push(group);
        }
    }

    // 0.29 times 100 is a little under 29 in floats.
    let wanted = (pool.len() as f64 * fraction + 1e-6) as usize;
    let wanted = wanted.max(usize::from(fraction > 0.0)).min(pool.len().saturating_sub(1));
    // Rounding the running total, and not each class's share, makes the shares add up.
    let share = |samples: usize| (2 * samples * wanted + pool.len()) / (2 * pool.len());
    let (mut held, mut before) = (vec![false; pool.len()], 0);
    for (size, untrained) in classes.into_values() {
        // A class that is all held out could not be learnt.
        let quota = (share(before + size) - share(before)).min(size - 1);
        before += size;
        let mut room = quota;
        let fits = |it: &&&[usize]| room.checked_sub(it.len()).map(|left| room = left).is_some();
        let mut chosen: Vec<_> = untrained.iter().filter(fits).collect();
        if chosen.is_empty() && quota > 0 {
            // Every sample has more copies than the quota.
            chosen.extend(untrained.iter().find(|it| 2 * it.len() <= size));
        }
        chosen.into_iter().copied().flatten().for_each(|&sample| held[sample] = true);
    }
    held
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unseen::Mark;

    fn pool(groups: impl IntoIterator<Item = u64>, classes: u64) -> Vec<Candidate> {
        let candidate = |it| Candidate {
            group: Mark::Row.of([it]),
            label: (it % classes) as i32,
            is_trained: false,
        };
        groups.into_iter().map(candidate).collect()
    }

    fn held(pool: &[Candidate], fraction: f64) -> Vec<(i32, u64)> {
        let held = pool.iter().zip(hold_out(pool, fraction)).filter(|it| it.1);
        let mut held: Vec<_> = held.map(|(it, _)| (it.label, it.group)).collect();
        held.sort_unstable();
        held
    }

    #[test]
    fn each_class_gives_its_share_in_any_order() {
        for (len, fraction, wanted) in
            [(0, 0.1, 0), (1, 0.1, 0), (7, 0.5, 0), (14, 0.01, 1), (100, 0.29, 29)]
        {
            assert_eq!(held(&pool(0..len, 7), fraction).len(), wanted);
        }
        let chosen = held(&pool(0..300, 3), 0.1);
        assert!(chosen.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len).eq([10; 3]));
        assert_eq!(held(&pool((0..300).rev(), 3), 0.1), chosen);
        assert_eq!(held(&pool(0..300, 3), 0.0), []);
    }

    #[test]
    fn copies_stay_together_and_one_trained_copy_bars_them_all() {
        let mut copies = pool((0..20).flat_map(|it| [it; 4]), 1);
        let first = held(&copies, 0.1);
        assert!(first.chunk_by(|a, b| a == b).map(<[_]>::len).eq([4; 2]));
        copies.iter_mut().find(|it| it.group == first[0].1).unwrap().is_trained = true;
        assert!(!held(&copies, 0.1).contains(&first[0]));
        assert_eq!(held(&copies, 0.01).len(), 4);
    }
}
