//! The confusion matrix, cut down to what a person can read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

const MAX_CLASSES: usize = 20;
const MAX_PAIRS: usize = 10;

/// How many samples of each true class (first) got each predicted class (second).
type Counts = BTreeMap<(usize, usize), usize>;

#[derive(Serialize)]
pub(crate) struct Confusion<'a> {
    rows: Vec<Row<'a>>,
    /// All classes, of which the rows may be a choice.
    classes: usize,
    pairs: Vec<Pair<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    cells: Vec<Cell>,
    /// Samples that went to a class which is not shown.
    elsewhere: usize,
    recall: Option<f64>,
}

#[derive(Serialize)]
struct Cell {
    count: usize,
    /// From 0 to 100. It grows with the root of the row's share, so that rare mistakes show.
    shade: u8,
}

#[derive(Serialize)]
struct Pair<'a> {
    truth: &'a str,
    predicted: &'a str,
    count: usize,
}

impl<'a> Confusion<'a> {
    /// Shows every class where there are few, and else those of the commonest mistakes.
    pub fn new(counts: &Counts, names: &'a [String]) -> Self {
        let mut mistakes: Vec<_> = counts.iter().filter(|((a, b), _)| a != b).collect();
        mistakes.sort_by_key(|(_, count)| Reverse(**count));
        let mut shown = BTreeSet::new();
        for class in mistakes.iter().flat_map(|((a, b), _)| [*a, *b]).chain(0..names.len()) {
            if shown.len() < MAX_CLASSES {
                shown.insert(class);
            }
        }
        let row = |&truth: &usize| {
            let total: usize = counts.range((truth, 0)..(truth + 1, 0)).map(|(_, n)| n).sum();
            let count = |predicted| counts.get(&(truth, predicted)).copied().unwrap_or(0);
            let share = |predicted| count(predicted) as f64 / total.max(1) as f64;
            let cell =
                |&to: &usize| Cell { count: count(to), shade: (share(to).sqrt() * 100.0) as u8 };
            let cells: Vec<_> = shown.iter().map(cell).collect();
            let elsewhere = total - cells.iter().map(|cell| cell.count).sum::<usize>();
            Row { name: &names[truth], cells, elsewhere, recall: (total > 0).then(|| share(truth)) }
        };
        let pairs = mistakes.iter().take(MAX_PAIRS).map(|&(&(truth, predicted), &count)| Pair {
            truth: &names[truth],
            predicted: &names[predicted],
            count,
        });
        Self { rows: shown.iter().map(row).collect(), classes: names.len(), pairs: pairs.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_thousand_classes_the_most_confused_are_shown() {
        let names: Vec<_> = (0..1000).map(|class| class.to_string()).collect();
        let mut counts: Counts = (0..1000).map(|class| ((class, (class + 1) % 1000), 1)).collect();
        counts.extend([((700, 900), 6), ((700, 700), 3)]);
        let confusion = Confusion::new(&counts, &names);
        assert_eq!(confusion.rows.len(), MAX_CLASSES);
        let row = confusion.rows.iter().find(|row| row.name == "700").unwrap();
        assert_eq!(
            (row.cells[MAX_CLASSES - 1].count, row.elsewhere, row.recall),
            (6, 1, Some(0.3))
        );
        assert_eq!((confusion.pairs[0].truth, confusion.pairs[0].predicted), ("700", "900"));
    }
}
