//! The jobs on data in memory, and on workers that are threads.

use std::sync::{Mutex, mpsc};

use shardwise::data::tables::{Frame, Series};
use shardwise::data::{Array, InMemory};
use shardwise::jobs::{self, Crew, InferenceOptions, Spelling, TrainOptions, WorkerOptions};
use shardwise::{Device, Error, comm};

use crate::support::Place;

fn crew(workers: usize) -> Crew {
    let mut options = WorkerOptions::default();
    (options.workers, options.timeout) = (Some(workers), Some(3));
    Crew::gather(&options, 1, Device::Cpu).unwrap()
}

#[test]
fn threads_train_on_rows_in_memory_and_the_command_uses_the_run() {
    let x = Vec::from_iter((0..400).map(|it| f64::from(it * it).sin()));
    let y = Vec::from_iter(x.chunks(2).map(|it| 2.0 * it[0] - 3.0 * it[1]));
    let inputs = Frame::of_rows(&Array::new(x, &[200, 2]).unwrap()).unwrap();
    let target = Series::Numbers(Array::new(y.clone(), &[200]).unwrap());
    let data = InMemory::Table(inputs.clone().with_target("y", target, None).unwrap());
    let (place, mut options) = (Place::new(), TrainOptions::default());
    (options.model, options.data) = (Some("linear".into()), Some(data.clone()));
    (options.out, options.threads) = (Some(place.path("run")), Some(1));
    let summary = crew(2).run(&mut (), move |team, monitor| {
        let mut options = options.clone();
        options.team = team.clone();
        jobs::train(&options, monitor)
    });
    let summary = summary.unwrap();
    assert_eq!(summary.workers, 2);

    let mut options = InferenceOptions::default();
    let all = jobs::predict(&summary.out, &[&InMemory::Table(inputs)], &options, &mut ()).unwrap();
    assert_eq!(all.predictions.len(), 200);
    assert!(
        all.predictions.iter().all(|it| (it.value.unwrap() - y[it.index.unwrap()]).abs() < 0.01)
    );
    options.data = Some(data);
    let scores = jobs::evaluate(&summary.out, None, &options, &mut ()).unwrap();
    assert_eq!(scores.samples as usize, summary.val_samples);
    let both = || jobs::evaluate(&summary.out, Some(&place.path("data")), &options, &mut ());
    let refusal = Spelling::Keywords.during(both).unwrap_err().to_string();
    assert_eq!(refusal, "give either `dataset` or the data in memory");
    place.refuses("eval run", 1, &["arrays in memory", "add --dataset"]);
}

#[test]
fn a_thread_that_dies_or_hangs_ends_the_job() {
    let died = crew(2).run(&mut (), |team, _| {
        assert_eq!(team.rank(), 0, "this one is meant to die");
        Ok(team.sum(&mut [1.0f32])?)
    });
    assert!(matches!(died, Err(Error::Comm(comm::Error::Gone { rank: 1 }))), "{died:?}");

    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let hung = crew(2).run(&mut (), move |team, _| match team.rank() {
        // As within a step, where the time-out holds however busy the process is.
        0 => Ok(team.world().unwrap().barrier()?),
        _ => released.lock().unwrap().recv().map_err(|_| Error::Interrupted),
    });
    assert!(matches!(hung, Err(Error::Comm(comm::Error::TimedOut { rank: 1, .. }))), "{hung:?}");
    drop(release);
}
