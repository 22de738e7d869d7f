//! Runs plans on a GPU: each as one graph of launches, on memory that the GPU owns.

use shardwise_comm::Compression;
use shardwise_cuda::{Allocation, Cuda, Feed, LaunchReport, Replay, Schedule, State};
use shardwise_graph::{Precision, Program};
use shardwise_plan::Plan as Layout;

use crate::engine::next_generation;
use crate::io::{Results, given};
use crate::plan::Executable;
use crate::states::States;
use crate::{EngineError, Input, Outputs, Plan, StepProfile};

pub(crate) struct OnCuda {
    pub cuda: Cuda,
    pub states: States<State>,
    arena: Option<Allocation>,
    generation: u64,
}

/// A plan's launches, and their graph for the memory of one generation.
pub(crate) struct Launches {
    pub schedule: Schedule,
    generation: u64,
    replay: Option<Replay>,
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
        Self { cuda, states: States::new(), arena: None, generation: next_generation() }
    }

    pub fn compile(
        &self,
        program: &Program,
        precision: Precision,
        compression: Compression,
    ) -> Plan {
        let layout = Layout::new(program, precision, Schedule::BACKEND);
        let schedule = Schedule::new(&layout, precision, compression, self.cuda.target());
        Plan::new(layout, Executable::Cuda(Launches { schedule, generation: 0, replay: None }))
    }

    pub fn state(&mut self, name: &str, shape: &[usize]) -> Result<&mut State, EngineError> {
        self.states.ensure(name, shape, |bytes| self.cuda.state(bytes))
    }

    pub fn run<'a>(
        &'a mut self,
        layout: &'a Layout,
        launches: &'a mut Launches,
        inputs: &[(&str, Input<'_>)],
        seconds: Option<&mut [f64]>,
    ) -> Result<Outputs<'a>, EngineError> {
        if launches.schedule.target() != self.cuda.target() {
            return Err(EngineError::ForeignPlan);
        }
        if launches.generation != self.generation {
            (launches.generation, launches.replay) = (0, None);
            launches.replay = Some(self.bind(layout, &launches.schedule)?);
            launches.generation = self.generation;
        }
        self.states.values_mut().try_for_each(State::settle)?;
        let feeds = layout.inputs.iter().map(|input| match given(inputs, &input.name) {
            Input::Uploaded(upload) => Feed::Uploaded(&upload.0),
            values => Feed::Host(values.bytes().expect("only an upload has no bytes here")),
        });
        let replay = launches.replay.as_mut().expect("a plan with a generation is bound");
        // SAFETY: the generations agree, so the graph points into this engine's arena and states.
        // They are freed, read or set only after a wait for the work.
        unsafe { replay.run(feeds, seconds) }?;
        Ok(Outputs { layout, results: Results::Cuda(replay) })
    }

    fn bind(&mut self, layout: &Layout, schedule: &Schedule) -> Result<Replay, EngineError> {
        let states = (layout.states.iter())
            .map(|(name, ty)| Ok(self.state(name, &ty.shape)?.address()))
            .collect::<Result<Vec<_>, EngineError>>()?;
        let arena = match &mut self.arena {
            Some(arena) if arena.bytes() >= schedule.arena_bytes() => arena,
            arena => {
                // The old arena goes first, so that the two never count together.
                (*arena, self.generation) = (None, next_generation());
                arena.insert(self.cuda.allocate(schedule.arena_bytes())?)
            }
        };
        // SAFETY: the states have the layout's sizes, and no output is borrowed from the arena.
        Ok(unsafe { self.cuda.record(layout, schedule, arena, states) }?)
    }
}
