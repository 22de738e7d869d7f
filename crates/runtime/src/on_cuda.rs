//! Runs plans on a GPU: each as one graph of launches, on memory that the GPU owns.

use shardwise_comm::Compression;
use shardwise_cuda::{Allocation, Cuda, Feed, LaunchReport, Replay, Schedule, State};
use shardwise_graph::{Precision, TensorType};
use shardwise_plan::Plan as Layout;

use crate::captures::Captures;
use crate::engine::next_generation;
use crate::io::{Results, given};
use crate::plan::Executable;
use crate::states::States;
use crate::{EngineError, Input, Outputs, Plan, StepProfile, Team};

pub(crate) struct OnCuda {
    pub cuda: Cuda,
    pub states: States<State>,
    arena: Option<Allocation>,
    generation: u64,
    /// How many joint plans it has recorded, which is the same on all workers.
    captured: u64,
    /// What that count was when the arena last moved.
    captured_before_arena: u64,
}

/// A plan's launches, and their graphs for the memory of one generation.
pub(crate) struct Launches {
    pub schedule: Schedule,
    generation: u64,
    captures: Captures<Replay>,
}

impl Launches {
    /// The plan's `steps`, with each divided into its launches.
    pub fn units(&self, steps: &[StepProfile]) -> Vec<StepProfile> {
        let unit = |launch: LaunchReport| {
            let step = &steps[launch.step];
            let description = format!("{}: {}", step.description, launch.name);
            let flops = (step.flops as f64 * launch.share) as u64;
            StepProfile { description, flops, ..step.clone() }
        };
        self.schedule.launches().map(unit).collect()
    }
}

impl OnCuda {
    pub fn new(cuda: Cuda) -> Self {
        let (states, generation) = (States::new(), next_generation());
        Self { cuda, states, arena: None, generation, captured: 0, captured_before_arena: 0 }
    }

    pub fn compile(
        &self,
        layout: Layout,
        precision: Precision,
        compression: Compression,
        is_joint: bool,
    ) -> Plan {
        let schedule = Schedule::new(&layout, precision, compression, self.cuda.target());
        let schedule = if is_joint { schedule.joint() } else { schedule };
        Plan::new(
            layout,
            Executable::Cuda(Launches { schedule, generation: 0, captures: Captures::new() }),
        )
    }

    pub fn state(&mut self, name: &str, ty: &TensorType) -> Result<&mut State, EngineError> {
        self.states.ensure(name, ty, |bytes| self.cuda.state(bytes))
    }

    pub fn run<'a>(
        &'a mut self,
        team: &Team,
        layout: &'a Layout,
        launches: &'a mut Launches,
        inputs: &[(&str, Input<'_>)],
        seconds: Option<&mut [f64]>,
    ) -> Result<Outputs<'a>, EngineError> {
        if launches.schedule.target() != self.cuda.target() {
            return Err(EngineError::ForeignPlan);
        }
        let replay = self.graph(team, layout, launches)?;
        self.states.values_mut().try_for_each(State::settle)?;
        let feeds = layout.inputs.iter().map(|input| match given(inputs, &input.name) {
            Input::Uploaded(upload) => Feed::Uploaded(&upload.0),
            values => Feed::Host(values.bytes().expect("only an upload has no bytes here")),
        });
        // SAFETY: the generations agree, so the graph points into this engine's arena and states.
        // They are freed, read or set only after a wait for the work.
        unsafe { replay.run(feeds, seconds) }?;
        Ok(Outputs { layout, results: Results::Cuda(replay) })
    }

    /// The graph to launch, which is recorded if need be.
    fn graph<'a>(
        &mut self,
        team: &Team,
        layout: &Layout,
        launches: &'a mut Launches,
    ) -> Result<&'a mut Replay, EngineError> {
        let Launches { schedule, generation, captures } = launches;
        self.grow_arena(schedule.arena_bytes())?;
        if std::mem::replace(generation, self.generation) != self.generation {
            *captures = Captures::new();
        }
        let is_recorded = match schedule.is_joint() {
            true => captures.agree(team, self.captured_before_arena)?,
            false => !captures.is_empty(),
        };
        if !is_recorded {
            let number = self.captured;
            self.captured += u64::from(schedule.is_joint());
            captures.add(number, self.record(layout, schedule)?);
        }
        Ok(captures.chosen())
    }

    fn grow_arena(&mut self, bytes: usize) -> Result<(), EngineError> {
        if self.arena.as_ref().is_none_or(|arena| arena.bytes() < bytes) {
            // The old arena goes first, so that the two never count together.
            (self.arena, self.generation) = (None, next_generation());
            self.captured_before_arena = self.captured;
            self.arena = Some(self.cuda.allocate(bytes)?);
        }
        Ok(())
    }

    fn record(&mut self, layout: &Layout, schedule: &Schedule) -> Result<Replay, EngineError> {
        let states = (layout.states.iter())
            .map(|(name, ty)| Ok(self.state(name, ty)?.address()))
            .collect::<Result<Vec<_>, EngineError>>()?;
        let arena = self.arena.as_ref().expect("it has grown to the schedule's size");
        // SAFETY: the arena has grown to the schedule's size, and no output is borrowed from it. The
        // states have the layout's sizes.
        Ok(unsafe { self.cuda.record(layout, schedule, arena.address(), states) }?)
    }
}
