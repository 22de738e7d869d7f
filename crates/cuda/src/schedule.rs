//! A plan as launches: where their temporaries lie, and which must wait for which.

use std::collections::HashMap;

use shardwise_comm::Compression;
use shardwise_graph::Precision;
use shardwise_plan::{Backend, Lifetime, Plan, lay_out};

use crate::launch::{Launch, Memory, Region};
use crate::lower::{self, Lowering};

/// A multiple of what cuBLASLt asks of a workspace.
const TEMPORARY_ALIGNMENT: usize = 512;
/// As [`Backend::overlap`], in launches: about one layer's backward pass.
const TEMPORARY_OVERLAP: usize = 12;

/// What the lowering needs to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its compute capability: 80 for an A100, 90 for an H100.
    pub(crate) capability: u32,
    pub(crate) multiprocessors: usize,
    /// Its worker's place among them all.
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
}

impl Target {
    pub(crate) const fn alone(capability: u32, multiprocessors: usize) -> Self {
        Self { capability, multiprocessors, rank: 0, ranks: 1 }
    }

    /// On compute capability 10.x and 11.x, cuBLASLt can give wrong results beside another kernel
    /// (5807900 in CUDA's release notes).
    fn runs_products_alone(self) -> bool {
        (100..120).contains(&self.capability)
    }
}

/// Everything that a GPU does in one run of a plan.
pub struct Schedule {
    /// In an order in which they may run.
    pub(crate) launches: Vec<Launch>,
    /// The plan's step that each launch belongs to.
    pub(crate) steps: Vec<usize>,
    /// The earlier launches that each must wait for. Others may run beside it.
    pub(crate) waits: Vec<Vec<usize>>,
    /// Each temporary's place in the arena.
    pub(crate) temporaries: Vec<Region>,
    arena_bytes: usize,
    target: Target,
    is_joint: bool,
}

/// One launch, for a profile.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LaunchReport<'a> {
    /// The plan's step that it belongs to.
    pub step: usize,
    /// The library or the kernel.
    pub name: &'a str,
    /// Its share of the step's operations.
    pub share: f64,
}

impl Schedule {
    /// What a plan must be made for.
    pub fn backend() -> Backend {
        Backend { overlap: 12, ..Backend::new(lower::kernel) }
    }

    /// Lowers `plan`.
    pub fn new(
        plan: &Plan,
        precision: Precision,
        compression: Compression,
        target: Target,
    ) -> Self {
        let mut lowering = Lowering::new(precision, target);
        lowering.compression = compression;
        lowering.plan(plan);
        Self::from_lowering(lowering, plan.arena_bytes)
    }

    /// A schedule that ends in a product of two large random matrices, and its operations.
    pub(crate) fn large_product(precision: Precision, target: Target) -> (Self, f64) {
        let mut lowering = Lowering::new(precision, target);
        let flops = lowering.large_product();
        (Self::from_lowering(lowering, 0), flops)
    }

    /// Marks it as this worker's part of a plan that all workers run together.
    pub fn joint(self) -> Self {
        Self { is_joint: self.target.ranks > 1, ..self }
    }

    /// Whether all workers must record it at the same moment, and then launch the graphs of that one
    /// capture together. NCCL hangs otherwise.
    pub fn is_joint(&self) -> bool {
        self.is_joint
    }

    /// The size of the plan's arena with the temporaries behind it.
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    /// The GPU that it is for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The launches, in the order in which they are timed.
    pub fn launches(&self) -> impl Iterator<Item = LaunchReport<'_>> {
        let mut launches = &self.launches[..];
        self.steps.chunk_by(|a, b| a == b).flat_map(move |steps| {
            let own = launches.split_off(..steps.len()).expect("each launch has a step");
            let multiplies =
                |it: &Launch| matches!(it, Launch::Product(_) | Launch::Convolution(_));
            let calls = own.iter().filter(|it| multiplies(it)).count();
            own.iter().map(move |launch| {
                let share = match calls {
                    0 => 1.0 / own.len() as f64,
                    _ => f64::from(multiplies(launch)) / calls as f64,
                };
                LaunchReport { step: steps[0], name: launch.name(), share }
            })
        })
    }

    pub(crate) fn from_lowering(lowering: Lowering, plan_bytes: usize) -> Self {
        let Lowering { launches, steps, temporaries: sizes, target, .. } = lowering;
        let mut lifetimes = vec![None; sizes.len()];
        for (index, launch) in launches.iter().enumerate() {
            for (region, _) in launch.accesses() {
                let Memory::Temporary(id) = region.memory else { continue };
                let bytes = sizes[id].next_multiple_of(TEMPORARY_ALIGNMENT);
                let lifetime = Lifetime { bytes, first: index, last: index };
                lifetimes[id].get_or_insert(lifetime).last = index + TEMPORARY_OVERLAP;
            }
        }
        let (offsets, bytes) = lay_out(&lifetimes);
        let start = plan_bytes.next_multiple_of(TEMPORARY_ALIGNMENT);
        let temporaries = (offsets.into_iter().zip(sizes))
            .map(|(offset, bytes)| Region { memory: Memory::Arena, offset: start + offset, bytes })
            .collect();
        let (waits, arena_bytes) = (Vec::new(), start + bytes);
        let mut schedule =
            Self { launches, steps, waits, temporaries, arena_bytes, target, is_joint: false };
        schedule.waits = schedule.find_waits();
        schedule
    }

    /// `region`, in the arena if it is a temporary's.
    pub(crate) fn placed(&self, region: Region) -> Region {
        let Memory::Temporary(id) = region.memory else { return region };
        Region {
            memory: Memory::Arena,
            offset: self.temporaries[id].offset + region.offset,
            ..region
        }
    }

    /// A launch waits for each earlier one that touches the same memory, unless both only read it.
    /// Collectives keep their order too, which is the same on all workers.
    fn find_waits(&self) -> Vec<Vec<usize>> {
        // For each block of memory, the reads and the writes that no write has since covered.
        let mut open = HashMap::<Memory, [Vec<(Region, usize)>; 2]>::new();
        let mut waits: Vec<Vec<usize>> = Vec::with_capacity(self.launches.len());
        let mut reached = vec![usize::MAX; self.launches.len()];
        let (mut last_collective, mut last_alone) = (None, None);
        for (index, launch) in self.launches.iter().enumerate() {
            let mut conflicts = Vec::new();
            if let Launch::Collective(_) = launch {
                conflicts.extend(last_collective.replace(index));
            }
            conflicts.extend(last_alone);
            if matches!(launch, Launch::Product(_)) && self.target.runs_products_alone() {
                conflicts.extend(last_alone.replace(index).map_or(0, |last| last + 1)..index);
            }
            for (region, writes) in launch.accesses() {
                let region = self.placed(region);
                let open = open.entry(region.memory).or_default();
                for earlier in &mut open[usize::from(!writes)..] {
                    earlier.retain(|(other, launch)| {
                        conflicts.extend(
                            (region.overlaps(other) && *launch != index).then_some(*launch),
                        );
                        !(writes && region.offset <= other.offset && other.end() <= region.end())
                    });
                }
                open[usize::from(writes)].push((region, index));
            }
            waits.push(without_implied(conflicts, &waits, &mut reached));
        }
        waits
    }
}

/// Drops those of `conflicts` that a later one already waits for. `reached` is scratch memory.
fn without_implied(
    mut conflicts: Vec<usize>,
    waits: &[Vec<usize>],
    reached: &mut [usize],
) -> Vec<usize> {
    /// Bounds the time. A wait that stays needlessly does no harm.
    const MAX_VISITS: usize = 4096;
    conflicts.sort_unstable_by(|a, b| b.cmp(a));
    let (search, earliest) = (waits.len(), conflicts.last().copied().unwrap_or(0));
    let (mut visits, mut pending) = (0, Vec::new());
    conflicts.retain(|&conflict| {
        let needed = reached[conflict] != search;
        pending.push(conflict);
        while let Some(launch) = pending.pop() {
            if launch >= earliest && std::mem::replace(&mut reached[launch], search) != search {
                visits += 1;
                pending.extend(waits[launch].iter().filter(|_| visits < MAX_VISITS));
            }
        }
        needed
    });
    conflicts
}
