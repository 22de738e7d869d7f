//! `bench-comm`: times an all-reduce between worker processes.

use std::time::Instant;

use serde::Serialize;
use shardwise::comm::{self, Communicator, Error, Launch, Op, Options, TransportKind, Workers};

use crate::args::BenchCommFlags;

const WARM_UP: usize = 2;
const CALLS: usize = 100;

#[derive(Serialize)]
pub struct Timing {
    /// The median over calls of the slowest rank's time.
    seconds: f64,
    bytes: u64,
    workers: usize,
    transport: &'static str,
}

impl Timing {
    pub fn for_people(&self) -> String {
        let Self { seconds, bytes, workers, transport } = self;
        let (microseconds, rate) = (seconds * 1e6, *bytes as f64 / seconds / 1e9);
        format!(
            "all-reduce of {bytes} bytes on {workers} workers ({transport}): \
             {microseconds:.1} µs, {rate:.2} GB/s\n"
        )
    }
}

/// Returns the timing on rank 0. With no launcher, it runs this same command as the workers.
pub fn run(flags: &BenchCommFlags) -> Result<Option<Timing>, Box<dyn std::error::Error>> {
    let usage = |message: String| Err(shardwise::Error::Usage(message).into());
    if !flags.bytes.is_multiple_of(4) {
        return usage(format!("--bytes must be a multiple of 4, not {}", flags.bytes));
    }
    let workers = flags.workers.map(usize::from);
    match (Launch::detect()?.map(|launch| launch.place.size), workers) {
        (Some(size), Some(workers)) if size != workers => {
            usage(format!("--workers is {workers}, but the launcher has started {size}"))
        }
        (Some(_), _) => Ok(measure(flags)?),
        (None, _) if flags.transport == Some(TransportKind::Mpi) => {
            usage("--transport mpi needs a launcher: put `mpirun -np N` or `srun` first".into())
        }
        (None, _) => {
            let same_command = |_, command: &mut std::process::Command| {
                command.args(std::env::args_os().skip(1));
            };
            Workers::start(workers.unwrap_or(2), same_command)?.wait()?;
            Ok(None)
        }
    }
}

fn measure(
    &BenchCommFlags { bytes, transport, .. }: &BenchCommFlags,
) -> comm::Result<Option<Timing>> {
    let mut options = Options::default();
    options.transport = transport;
    let mut world = Communicator::from_env(&options)?;
    let (len, mut data) = (bytes as usize / 4, Vec::new());
    data.try_reserve_exact(len)
        .map_err(|_| Error::System(format!("there is no memory for {bytes} bytes")))?;

    // The first call is checked. Zeros then stay zeros, however often they are summed.
    let size = world.size();
    data.extend((0..len).map(|i| (i % 100 + world.rank()) as f32));
    world.all_reduce(&mut data, Op::Sum)?;
    let sum = |i| (i % 100 * size + size * (size - 1) / 2) as f32;
    if let Some(i) = (0..len).find(|&i| (data[i] - sum(i)).abs() > 1e-4 * sum(i)) {
        return Err(Error::System(format!("value {i} sums to {}, not {}", data[i], sum(i))));
    }
    data.fill(0.0);

    let mut seconds = [0.0; WARM_UP + CALLS];
    for seconds in &mut seconds {
        world.barrier()?;
        let start = Instant::now();
        world.all_reduce(&mut data, Op::Sum)?;
        *seconds = start.elapsed().as_secs_f64();
    }
    let seconds = &mut seconds[WARM_UP..];
    world.all_reduce(seconds, Op::Max)?;
    seconds.sort_by(f64::total_cmp);
    let timing =
        Timing { seconds: seconds[CALLS / 2], bytes, workers: size, transport: world.transport() };
    Ok((world.rank() == 0).then_some(timing))
}
