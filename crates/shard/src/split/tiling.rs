//! Which part of an op each worker computes.
//!
//! An op's axes span its *iteration space*: `[n, c, k]` for a matrix product. A tile is a box in that
//! space, and each of the op's tensors sees it along its own dimensions.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::Hash;
use std::ops::Range;

use shardwise_graph::axes::{Axes, Combine, Dim};
use shardwise_graph::ops::ReduceKind;
use shardwise_graph::{Node, Program, ValueId};

use super::factor::Factor;
use super::memo::{PerWorker, memo};
use super::sharding::{Holding, Sharding, numbering};
use super::span::{Region, Span, is_partition};

/// The positions of each axis that a tile has not all of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tile(pub BTreeMap<char, Span>);

/// Each worker's tile. Together they are a grid, and several workers may have the same one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling(pub PerWorker<Tile>);

impl Tile {
    /// An empty tile computes nothing, but its worker still holds the op's weights.
    pub fn is_empty(&self) -> bool {
        self.0.values().any(Span::is_empty)
    }

    pub fn cuts(&self) -> Vec<(char, Range<usize>)> {
        let range = |span: &Span| span.first() as usize..span.first() as usize + span.len();
        self.0.iter().map(|(&axis, span)| (axis, range(span))).collect()
    }

    pub fn span(&self, dim: Dim, size: usize) -> Span {
        let Some(span) = dim.axis().and_then(|axis| self.0.get(&axis)) else {
            return (0..size).into();
        };
        match dim {
            Dim::Window { kernel, stride, padding, .. } => {
                let start = |position: isize| position * stride as isize - padding as isize;
                let covered =
                    |run: &Range<isize>| start(run.start)..start(run.end - 1) + kernel as isize;
                span.runs().iter().map(covered).collect()
            }
            Dim::Factored { repeats, width, .. } => {
                let once = span.flatten(&(0..width).into(), width);
                Span::from(0..repeats).flatten(&once, size / repeats)
            }
            _ => span.clone(),
        }
    }
}

impl Tiling {
    pub fn replicated(workers: usize) -> Self {
        memo(workers, || Self(std::iter::repeat_n(Some(Tile::default()), workers).collect()))
    }

    pub fn repeats_work(&self) -> bool {
        memo(("repeats", self.clone()), || {
            let mut seen = HashSet::new();
            self.0.iter().flatten().any(|tile| !tile.is_empty() && !seen.insert(tile))
        })
    }

    /// Whether no worker has a tile of both.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        memo(("apart", self.clone(), other.clone()), || {
            self.0.iter().zip(other.0.iter()).all(|(a, b)| a.is_none() || b.is_none())
        })
    }

    pub fn cuts(&self, axis: char) -> bool {
        self.0.iter().flatten().any(|tile| tile.0.contains_key(&axis))
    }
}

/// One tensor of an op.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub dims: &'a [Dim],
    pub shape: &'a [usize],
    /// The number of its space, and its own among that space's tensors.
    id: [usize; 2],
}

impl Side<'_> {
    pub fn has(self, axis: char) -> bool {
        self.dims.iter().any(|dim| dim.axis() == Some(axis))
    }

    /// Each dimension that follows an axis, with the factor of the tensor that a cut of it divides.
    pub fn axes(self) -> impl Iterator<Item = (Dim, Factor)> + Clone {
        self.dims.iter().enumerate().filter(|it| it.1.axis().is_some()).map(move |(index, &dim)| {
            let all = Factor::of_dim(self.shape, index);
            let Dim::Factored { repeats, width, .. } = dim else { return (dim, all) };
            (dim, Factor { stride: width, count: all.count / repeats / width }.placed_in(all))
        })
    }

    /// The share of the tensor that the tiles on both sides of a cut of `axis` read: their halo.
    pub fn overlap(self, axis: char) -> f64 {
        let found = self.dims.iter().zip(self.shape).find(|(dim, _)| dim.axis() == Some(axis));
        let Some((&dim, &size)) = found else { return 0.0 };
        let read = |at: usize| Tile([(axis, (at..at + 1).into())].into()).span(dim, size);
        read(0).intersect(&read(1)).len() as f64 / size as f64
    }
}

/// An op's iteration space.
pub(crate) struct Space {
    /// Its number among the distinct spaces of a program.
    pub id: usize,
    pub axes: Axes,
    /// The shapes of its operands, and those of its results.
    shapes: [Vec<Vec<usize>>; 2],
    sizes: BTreeMap<char, usize>,
    /// The axes of which a tile must have one run.
    unbroken: BTreeSet<char>,
}

impl Space {
    pub fn of(program: &Program, node: &Node, id: usize) -> Self {
        let undivided = |values: &[ValueId]| {
            values.iter().map(|&it| vec![Dim::Whole; program.ty(it).shape.len()]).collect()
        };
        let axes = program
            .axes(node)
            .unwrap_or_else(|| Axes::of_dims(undivided(&node.inputs), undivided(&node.outputs)));
        let (mut sizes, mut unbroken) = (BTreeMap::new(), BTreeSet::new());
        let tensors =
            axes.inputs.iter().zip(&node.inputs).chain(axes.outputs.iter().zip(&node.outputs));
        for (&dim, &size) in tensors.flat_map(|(dims, &it)| dims.iter().zip(&program.ty(it).shape))
        {
            match dim {
                Dim::Whole => {}
                Dim::Window { axis, .. } => _ = unbroken.insert(axis),
                Dim::Factored { axis, repeats, width } => {
                    _ = sizes.insert(axis, size / repeats / width)
                }
                Dim::Axis(axis) => _ = sizes.insert(axis, size),
                Dim::Run(axis) => _ = (sizes.insert(axis, size), unbroken.insert(axis)),
            }
        }
        let shapes = [&node.inputs, &node.outputs]
            .map(|values| values.iter().map(|&it| program.ty(it).shape.clone()).collect());
        Self { id, axes, shapes, sizes, unbroken }
    }

    /// What is equal for spaces that are.
    pub fn likeness(&self) -> impl Hash + Eq + use<> {
        let Axes { inputs, outputs, combine, padding, .. } = self.axes.clone();
        (inputs, outputs, combine, padding.to_bits(), self.shapes.clone())
    }

    pub fn size(&self, axis: char) -> Option<usize> {
        self.sizes.get(&axis).copied()
    }

    pub fn input(&self, index: usize) -> Side<'_> {
        Side { dims: &self.axes.inputs[index], shape: &self.shapes[0][index], id: [self.id, index] }
    }

    pub fn output(&self, index: usize) -> Side<'_> {
        let id = [self.id, self.shapes[0].len() + index];
        Side { dims: &self.axes.outputs[index], shape: &self.shapes[1][index], id }
    }

    /// Its operands, and then its results.
    pub fn sides(&self) -> impl Iterator<Item = Side<'_>> {
        let operands = (0..self.shapes[0].len()).map(|index| self.input(index));
        operands.chain((0..self.shapes[1].len()).map(|index| self.output(index)))
    }

    /// The axis within which a `factor` of one tensor lies, and the factor of that axis that it is.
    pub fn locate(&self, side: Side, factor: Factor) -> Option<(char, Factor)> {
        // A factor of one position lies within both axes beside it, so an exact match comes first.
        let exact = side.axes().find(|&(_, own)| own == factor);
        let (dim, own) = exact.or_else(|| side.axes().find(|it| factor.within(it.1).is_some()))?;
        let axis = dim.axis()?;
        Some(match dim {
            Dim::Window { .. } => (axis, Factor::whole(exact.and(self.size(axis))?)),
            _ => (axis, factor.within(own)?),
        })
    }

    /// The reverse of [`locate`](Self::locate).
    pub fn place(&self, side: Side, axis: char, factor: Factor) -> Option<Factor> {
        match side.axes().find(|(dim, _)| dim.axis() == Some(axis))? {
            (Dim::Window { .. }, own) => (self.size(axis) == Some(factor.count)).then_some(own),
            (_, own) => Some(factor.placed_in(own)),
        }
    }

    /// What a factor of one tensor is in another, if the op can be cut along it.
    pub fn carry(&self, from: Side, factor: Factor, to: Side) -> Option<Factor> {
        let (axis, factor) = self.locate(from, factor)?;
        self.place(to, axis, factor)
    }

    /// Whether a tile may have some positions of a `factor` of `axis`, which can be several runs.
    pub fn allows(&self, axis: char, factor: Factor) -> bool {
        !self.unbroken.contains(&axis) || self.size(axis) == Some(factor.stride * factor.count)
    }

    /// The tile with these spans.
    pub(super) fn tile(&self, spans: impl IntoIterator<Item = (char, Span)>) -> Tile {
        Tile(spans.into_iter().filter(|(axis, span)| !span.is_all(self.sizes[axis])).collect())
    }

    /// What each worker needs of an operand.
    pub(super) fn read(&self, tiling: &Tiling, side: Side) -> Sharding {
        memo(("read", side.id, tiling.clone()), || {
            Sharding::complete(
                tiling.0.iter().map(|it| Some(region(it.as_ref()?, side.dims, side.shape))),
            )
        })
    }

    /// What each worker makes of a result.
    pub(super) fn written(&self, tiling: &Tiling, side: Side) -> Sharding {
        memo(("written", side.id, tiling.clone()), || self.find_written(tiling, side))
    }

    fn find_written(&self, tiling: &Tiling, side: Side) -> Sharding {
        let tells_apart = |axis: char| {
            let is_it = |dim: &Dim| dim.axis() == Some(axis) && !matches!(dim, Dim::Window { .. });
            side.dims.iter().any(is_it)
        };
        let summed: Vec<_> =
            self.sizes.keys().filter(|&&axis| !tells_apart(axis) && tiling.cuts(axis)).collect();
        let mut number = numbering();
        let shards = tiling.0.iter().map(|tile| {
            let tile = tile.as_ref()?;
            let partial_index =
                number(summed.iter().map(|axis| tile.0.get(axis)).collect::<Vec<_>>());
            Some(Holding { region: region(tile, side.dims, side.shape), partial_index })
        });
        let kind = match self.axes.combine {
            Combine::Reduce(kind) => kind,
            Combine::Moments => ReduceKind::Sum,
        };
        Sharding { shards: shards.collect(), partial: (!summed.is_empty()).then_some(kind) }
    }

    /// The tiling in which each worker works on what it has of one tensor, and whether that follows
    /// every cut. A window's cuts are followed only if it `slides`.
    pub(super) fn follow(
        &self,
        side: Side,
        sharding: &Sharding,
        slides: bool,
    ) -> Option<(Tiling, bool)> {
        memo((side.id, sharding.clone(), slides), || self.find_following(side, sharding, slides))
    }

    fn find_following(
        &self,
        side: Side,
        sharding: &Sharding,
        slides: bool,
    ) -> Option<(Tiling, bool)> {
        let mut tiles: Vec<_> = sharding.regions().map(|it| it.map(|_| Tile::default())).collect();
        let mut is_exact = true;
        for (index, (&dim, &size)) in side.dims.iter().zip(side.shape).enumerate() {
            let spans = || sharding.regions().flatten().map(|region| &region[index]);
            if spans().all(|span| span.is_all(size))
                || (!slides && matches!(dim, Dim::Window { .. }))
            {
                continue;
            }
            let positions: Option<Vec<_>> =
                spans().map(|it| self.positions(dim, size, it)).collect();
            let Some((axis, positions)) = dim.axis().zip(positions) else {
                is_exact = false;
                continue;
            };
            for (tile, span) in tiles.iter_mut().flatten().zip(positions) {
                tile.0.extend(self.tile([(axis, span)]).0);
            }
        }
        Some((Tiling(tiles.into_iter().collect()), is_exact))
            .filter(|(tiling, _)| self.is_grid(tiling))
    }

    /// `first`, kept to the workers of `second` and cut along its other axes too, if that is whole.
    pub(super) fn merge(&self, first: Tiling, second: &Tiling) -> Tiling {
        memo((self.id, first.clone(), second.clone()), || self.find_merged(first, second))
    }

    fn find_merged(&self, first: Tiling, second: &Tiling) -> Tiling {
        let added: Vec<_> =
            self.sizes.keys().filter(|&&it| second.cuts(it) && !first.cuts(it)).collect();
        if added.is_empty() && second.0.iter().all(Option::is_some) {
            return first;
        }
        let tiles = first.0.iter().zip(second.0.iter()).map(|(first, second)| {
            let (mut tile, second) = (first.clone()?, second.as_ref()?);
            tile.0.extend(
                added.iter().filter_map(|&&axis| Some((axis, second.0.get(&axis)?.clone()))),
            );
            Some(tile)
        });
        Some(Tiling(tiles.collect())).filter(|merged| self.is_grid(merged)).unwrap_or(first)
    }

    /// The positions of an axis for a span of a dimension that follows it.
    fn positions(&self, dim: Dim, size: usize, span: &Span) -> Option<Span> {
        let axis = dim.axis().filter(|_| span.is_within(size))?;
        if self.unbroken.contains(&axis) && span.runs().len() > 1 {
            return None;
        }
        match dim {
            Dim::Window { kernel, stride, padding, .. } => {
                // A position goes to whoever has the middle of its window.
                let middle = |at: usize| (at * stride + (kernel - 1) / 2).saturating_sub(padding);
                let before = |edge: isize| {
                    let positions = 0..self.sizes[&axis];
                    positions.take_while(|&at| (middle(at).min(size - 1) as isize) < edge).count()
                };
                Some((before(span.first())..before(span.first() + span.len() as isize)).into())
            }
            Dim::Factored { repeats, width, .. } if !span.is_empty() => {
                let (times, once) = span.unflatten(size / repeats)?;
                let (positions, within) = once.unflatten(width)?;
                (times.is_all(repeats) && within.is_all(width)).then_some(positions)
            }
            _ => Some(span.clone()),
        }
    }

    /// Whether the distinct tiles cover the space once.
    fn is_grid(&self, tiling: &Tiling) -> bool {
        let dims: Vec<_> = self.sizes.keys().copied().map(Dim::Axis).collect();
        let shape: Vec<_> = self.sizes.values().copied().collect();
        let regions: Vec<_> =
            tiling.0.iter().flatten().map(|it| region(it, &dims, &shape)).collect();
        is_partition(regions.iter(), &shape)
    }
}

fn region(tile: &Tile, dims: &[Dim], shape: &[usize]) -> Region {
    dims.iter().zip(shape).map(|(&dim, &size)| tile.span(dim, size)).collect()
}
