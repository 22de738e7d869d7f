//! `bench-comm`: times an all-reduce between worker processes.

use std::time::Instant;

use crate::comm::{self, Communicator, Error, GroupId, Op, Options};
use crate::jobs::Team;
use serde::Serialize;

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

pub fn run(bytes: u64, team: &Team) -> crate::Result<Timing> {
    Ok(match team.world() {
        Some(mut world) => measure(bytes, &mut world)?,
        None => {
            measure(bytes, &mut Communicator::join(0, 1, &GroupId::random(), &Options::default())?)?
        }
    })
}

fn measure(bytes: u64, world: &mut Communicator) -> comm::Result<Timing> {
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
    Ok(Timing { seconds: seconds[CALLS / 2], bytes, workers: size, transport: world.transport() })
}
