//! Sets of positions along one dimension, and the boxes that they make.

use std::collections::HashSet;
use std::ops::Range;

use smallvec::SmallVec;

/// Positions along a dimension, as rising runs with gaps between them. Those outside the dimension
/// are its padding. A worker stores them side by side.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span(SmallVec<[Range<isize>; 1]>);

/// A span for each dimension of a tensor.
pub type Region = Vec<Span>;

impl From<Range<usize>> for Span {
    fn from(range: Range<usize>) -> Self {
        std::iter::once(range.start as isize..range.end as isize).collect()
    }
}

/// From runs in rising order, which may be empty or touch.
impl FromIterator<Range<isize>> for Span {
    fn from_iter<I: IntoIterator<Item = Range<isize>>>(runs: I) -> Self {
        let mut span = Self::default();
        for run in runs.into_iter().filter(|run| !run.is_empty()) {
            match span.0.last_mut() {
                Some(last) if last.end >= run.start => last.end = last.end.max(run.end),
                _ => span.0.push(run),
            }
        }
        span
    }
}

impl Span {
    /// Its runs.
    pub fn runs(&self) -> &[Range<isize>] {
        &self.0
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_all(&self, size: usize) -> bool {
        matches!(&self.0[..], [run] if *run == (0..size as isize))
    }

    pub(super) fn is_within(&self, size: usize) -> bool {
        self.0.iter().all(|run| run.start >= 0 && run.end <= size as isize)
    }

    pub(super) fn first(&self) -> isize {
        self.0.first().map_or(0, |run| run.start)
    }

    pub(super) fn intersect(&self, other: &Self) -> Self {
        let overlaps = self.0.iter().flat_map(|a| {
            let later = &other.0[other.0.partition_point(|b| b.end <= a.start)..];
            let met = later.iter().take_while(|b| b.start < a.end);
            met.map(|b| a.start.max(b.start)..a.end.min(b.end))
        });
        overlaps.collect()
    }

    /// Where the runs of `part`, which lies within this span, are stored.
    pub(super) fn places_of(&self, part: &Self) -> Vec<Range<usize>> {
        let (mut own, mut before) = (self.0.iter().peekable(), 0);
        let place = |run: &Range<isize>| {
            while let Some(passed) = own.next_if(|own| own.end <= run.start) {
                before += passed.len();
            }
            let start = before + (run.start - own.peek().expect("it is within").start) as usize;
            start..start + run.len()
        };
        part.0.iter().map(place).collect()
    }

    /// The positions that are stored at `places`.
    pub(super) fn at(&self, places: Range<usize>) -> Self {
        let mut before = 0;
        let runs = self.0.iter().map(|run| {
            let shift = run.start - before;
            before += run.len() as isize;
            run.start.max(places.start as isize + shift)..run.end.min(places.end as isize + shift)
        });
        runs.collect()
    }

    /// These rows and `columns` of a matrix that is `width` wide, as row-major positions.
    pub(super) fn flatten(&self, columns: &Self, width: usize) -> Self {
        let pitch = width as isize;
        if columns.is_all(width) {
            return self.0.iter().map(|run| run.start * pitch..run.end * pitch).collect();
        }
        let rows = self.0.iter().cloned().flatten().map(|row| row * pitch);
        rows.flat_map(|row| columns.0.iter().map(move |run| row + run.start..row + run.end))
            .collect()
    }

    /// The rows and the columns that [`flatten`](Self::flatten) to this span, if any do.
    pub(super) fn unflatten(&self, width: usize) -> Option<(Self, Self)> {
        if self.is_empty() {
            return Some((Self::default(), (0..width).into()));
        }
        let pitch = width as isize;
        let rows: Self =
            self.0.iter().map(|run| run.start / pitch..(run.end - 1) / pitch + 1).collect();
        let first = rows.first() * pitch;
        let columns = self.0.iter().map(|run| run.start - first..pitch.min(run.end - first));
        let columns = columns.collect();
        (rows.flatten(&columns, width) == *self).then_some((rows, columns))
    }
}

pub(super) fn whole(shape: &[usize]) -> Region {
    shape.iter().map(|&size| (0..size).into()).collect()
}

pub(super) fn volume(region: &[Span]) -> usize {
    region.iter().map(Span::len).product()
}

pub(super) fn intersect(a: &[Span], b: &[Span]) -> Region {
    a.iter().zip(b).map(|(a, b)| a.intersect(b)).collect()
}

/// Whether the distinct ones of `regions` are a grid that holds each element of `shape` once.
pub(super) fn is_partition<'a>(regions: impl Iterator<Item = &'a Region>, shape: &[usize]) -> bool {
    let regions: HashSet<_> = regions.filter(|region| volume(region) > 0).collect();
    let parts = |(dim, &size): (usize, &usize)| {
        let spans: HashSet<_> = regions.iter().map(|region| &region[dim]).collect();
        let mut runs: Vec<_> = spans.iter().flat_map(|span| span.runs()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        let end = runs.iter().try_fold(0, |end, run| (run.start == end).then_some(run.end));
        (end == Some(size as isize)).then_some(spans.len())
    };
    shape.iter().enumerate().map(parts).product::<Option<usize>>() == Some(regions.len())
}

/// Part number `index` of `parts` nearly equal ones.
pub fn even_part(size: usize, index: usize, parts: usize) -> Range<usize> {
    size * index / parts..size * (index + 1) / parts
}

/// The row-major positions of `region` in a tensor of this shape.
pub(super) fn flatten(region: &[Span], shape: &[usize]) -> Span {
    region
        .iter()
        .zip(shape)
        .fold((0..1).into(), |rows: Span, (span, &size)| rows.flatten(span, size))
}

/// The same elements once the shape `from` has become `to`, if they are still a region.
pub(super) fn reshape(region: &[Span], from: &[usize], to: &[usize]) -> Option<Region> {
    let (mut taken, mut result) = (0, Region::new());
    while taken < from.len() || result.len() < to.len() {
        // The fewest dimensions on each side that hold the same elements.
        let (old, new) = (&from[taken..], &to[result.len()..]);
        let size = |sizes: &[usize]| sizes.iter().product::<usize>();
        let (mut a, mut b) = (old.len().min(1), new.len().min(1));
        while size(&old[..a]) != size(&new[..b]) {
            *if size(&old[..a]) < size(&new[..b]) { &mut a } else { &mut b } += 1;
        }
        let mut flat = flatten(&region[taken..taken + a], old);
        taken += a;
        for dim in 0..b {
            let (rows, columns) = flat.unflatten(size(&new[dim + 1..b]))?;
            result.push(rows);
            flat = columns;
        }
        if flat.is_empty() {
            return None;
        }
    }
    Some(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The row-major index of each element, in the order in which it is stored.
    fn indices(region: &[Span], shape: &[usize]) -> Vec<isize> {
        region.iter().zip(shape).fold(vec![0], |outer, (span, &size)| {
            let inner = || span.runs().iter().cloned().flatten();
            outer.iter().flat_map(|row| inner().map(move |i| row * size as isize + i)).collect()
        })
    }

    #[test]
    fn a_reshaped_region_has_the_same_elements_in_the_same_order() {
        let shapes: [&[usize]; 6] =
            [&[4, 6], &[24], &[2, 2, 6], &[1, 4, 3, 2], &[8, 3], &[4, 6, 1]];
        let mut mapped = 0;
        for (from, to) in shapes.iter().flat_map(|from| shapes.map(|to| (from, to))) {
            for (dim, part) in (0..from.len()).flat_map(|dim| (0..3).map(move |part| (dim, part))) {
                let mut region = whole(from);
                region[dim] = even_part(from[dim], part, 3).into();
                let Some(result) = reshape(&region, from, to) else {
                    assert!(to.len() > 1 || volume(&region) == 0, "a vector takes any elements");
                    continue;
                };
                assert_eq!(indices(&result, to), indices(&region, from), "{from:?} to {to:?}");
                mapped += 1;
            }
        }
        assert!(mapped > 150, "{mapped}");
    }

    #[test]
    fn positions_and_places_are_inverse() {
        let span: Span = [-2..1, 4..6, 9..12].into_iter().collect();
        let part = span.intersect(&(0..10).into());
        assert_eq!(part.runs(), [0..1, 4..6, 9..10]);
        assert_eq!(span.places_of(&part), [2..3, 3..5, 5..6]);
        assert_eq!(span.at(2..6), part);
    }
}
