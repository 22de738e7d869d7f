//! Which part of an op each worker computes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use shardwise_graph::axes::{Axes, Combine, Dim};
use shardwise_graph::ops::ReduceKind;
use shardwise_graph::{Node, Program, ValueId};

use super::layout::{Layout, Shard, numbering};
use super::span::{Region, Span, is_partition};

/// The positions of each axis that a tile has not all of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tile(pub BTreeMap<char, Span>);

/// Each worker's tile. Together they are a grid, and several workers may have the same one.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Tiling(pub Vec<Option<Tile>>);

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
    pub fn everywhere(workers: usize) -> Self {
        Self(vec![Some(Tile::default()); workers])
    }

    pub fn repeats_work(&self) -> bool {
        let mut seen = HashSet::new();
        self.0.iter().flatten().any(|tile| !tile.is_empty() && !seen.insert(tile))
    }

    pub fn cuts(&self, axis: char) -> bool {
        self.0.iter().flatten().any(|tile| tile.0.contains_key(&axis))
    }
}

/// One tensor of an op.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub dims: &'a [Dim],
    pub shape: &'a [usize],
}

/// An op's iteration space.
pub(super) struct Space<'a> {
    pub axes: Axes,
    program: &'a Program,
    node: &'a Node,
    sizes: BTreeMap<char, usize>,
    /// The axes of which a tile must have one run.
    unbroken: BTreeSet<char>,
}

impl<'a> Space<'a> {
    pub fn of(program: &'a Program, node: &'a Node) -> Self {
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
        Self { axes, program, node, sizes, unbroken }
    }

    pub fn size(&self, axis: char) -> Option<usize> {
        self.sizes.get(&axis).copied()
    }

    pub fn input(&self, index: usize) -> Side<'_> {
        Side {
            dims: &self.axes.inputs[index],
            shape: &self.program.ty(self.node.inputs[index]).shape,
        }
    }

    pub fn output(&self, index: usize) -> Side<'_> {
        let shape = &self.program.ty(self.node.outputs[index]).shape;
        Side { dims: &self.axes.outputs[index], shape }
    }

    /// The tile with these spans.
    pub fn tile(&self, spans: impl IntoIterator<Item = (char, Span)>) -> Tile {
        Tile(spans.into_iter().filter(|(axis, span)| !span.is_all(self.sizes[axis])).collect())
    }

    /// What each worker needs of an operand.
    pub fn read(&self, tiling: &Tiling, side: Side) -> Layout {
        Layout::complete(tiling.0.iter().map(|tile| Some(region(tile.as_ref()?, side))))
    }

    /// What each worker makes of a result.
    pub fn written(&self, tiling: &Tiling, side: Side) -> Layout {
        let tells_apart = |axis: char| {
            let is_it = |dim: &Dim| dim.axis() == Some(axis) && !matches!(dim, Dim::Window { .. });
            side.dims.iter().any(is_it)
        };
        let summed: Vec<_> =
            self.sizes.keys().filter(|&&axis| !tells_apart(axis) && tiling.cuts(axis)).collect();
        let mut number = numbering();
        let shards = tiling.0.iter().map(|tile| {
            let tile = tile.as_ref()?;
            let term = number(summed.iter().map(|axis| tile.0.get(axis)).collect::<Vec<_>>());
            Some(Shard { region: region(tile, side), term })
        });
        let kind = match self.axes.combine {
            Combine::Reduce(kind) => kind,
            Combine::Moments => ReduceKind::Sum,
        };
        Layout { shards: shards.collect(), partial: (!summed.is_empty()).then_some(kind) }
    }

    /// The tiling in which each worker works on what it has of one tensor, and whether that follows
    /// every cut. A window's cuts are followed only if it `slides`.
    pub fn follow(&self, side: Side, layout: &Layout, slides: bool) -> Option<(Tiling, bool)> {
        let mut tiles: Vec<_> = layout.regions().map(|it| it.map(|_| Tile::default())).collect();
        let mut is_exact = true;
        for (index, (&dim, &size)) in side.dims.iter().zip(side.shape).enumerate() {
            let spans = || layout.regions().flatten().map(|region| &region[index]);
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
        Some((Tiling(tiles), is_exact)).filter(|(tiling, _)| self.is_grid(tiling))
    }

    /// `first`, kept to the workers of `second` and cut along its other axes too, if that is whole.
    pub fn merge(&self, first: Tiling, second: &Tiling) -> Tiling {
        let added: Vec<_> =
            self.sizes.keys().filter(|&&it| second.cuts(it) && !first.cuts(it)).collect();
        if added.is_empty() && second.0.iter().all(Option::is_some) {
            return first;
        }
        let tiles = first.0.iter().zip(&second.0).map(|(first, second)| {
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
        let side = Side { dims: &dims, shape: &shape };
        is_partition(self.read(tiling, side).regions().flatten(), &shape)
    }
}

fn region(tile: &Tile, Side { dims, shape }: Side) -> Region {
    dims.iter().zip(shape).map(|(&dim, &size)| tile.span(dim, size)).collect()
}
