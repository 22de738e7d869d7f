//! Workers that die or hang, and runs that change their number of workers.

use std::time::{Duration, Instant};
use std::{fs, thread};

use shardwise::comm::{Communicator, GroupId, Options};
use shardwise::jobs::{self, Event, Monitor, StrategyChoice, Team, TrainOptions};

use crate::running::{Running, send};
use crate::support::{Place, assert_mentions, number};
use crate::workers::ROUNDING;

const RUN: &str = "train -d data -b 9 -e 16 -p 2 --dropout 0.1 --threads 1 --workers 3";

/// Worker 0 never gets a sample.
const IDLE: &str = "--sync-every 4 -b 2 --steps 80";

/// The processes that `running` has started, in the order of ranks.
fn workers_of(running: &Running) -> Vec<u32> {
    children_of(running.child.id())
}

pub fn children_of(process: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let lists =
        threads.filter_map(|it| fs::read_to_string(it.unwrap().path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|it| it.parse().unwrap()).collect()
}

fn is_alive(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|it| !it.contains(") Z "))
}

#[test]
fn a_run_whose_workers_are_killed_ends_as_an_unbroken_one() {
    for flags in
        ["", "--compress topk:0.1", "--sync-every 4 --compress f16", "--local-batch-norm", IDLE]
    {
        let place = Place::new();
        place.run(&format!("{RUN} {flags} -o unbroken"));
        let mut running =
            Running::until(&place, &format!("{RUN} {flags} --checkpoint-every 7"), "run ");
        for (rank, step) in [(1, 4), (0, 24), (2, 44)] {
            running.hear(&format!("step {step}/"));
            send("KILL", workers_of(&running)[rank]);
            assert_mentions(
                &running.hear("note: worker"),
                &[&format!("worker {rank} failed"), "starting again"],
            );
            running.hear("run ");
        }
        let (code, said) = running.wait();
        assert_eq!(code, Some(0), "{said}");
        place.assert_same_runs("unbroken", "runs/convnet-1");
    }
}

#[test]
fn a_renamed_run_is_restarted_where_it_is_now() {
    let place = Place::new();
    place.run(&format!("{RUN} -o unbroken"));
    let running = Running::until(&place, &format!("{RUN} -o run"), "step 20/");
    fs::rename(place.path("run"), place.path("renamed")).unwrap();
    place.run("train -d data --steps 1 -o run");
    send("KILL", workers_of(&running)[1]);
    let (code, said) = running.wait();
    assert_eq!(code, Some(0), "{said}");
    assert_mentions(&said, &["starting again"]);
    place.assert_same_runs("unbroken", "renamed");
}

#[test]
fn restarts_are_bounded_and_the_dead_worker_is_named() {
    let place = Place::new();
    let mut running = Running::until(&place, &format!("{RUN} -o run --restarts 1"), "run ");
    send("KILL", workers_of(&running)[2]);
    running.hear("note: worker 2");
    running.hear("run ");
    send("KILL", workers_of(&running)[1]);
    let (code, said) = running.wait();
    assert_eq!(code, Some(1));
    assert_mentions(
        &said,
        &["rank 1 has died", "worker 1 failed", "after 1 restarts", "--resume run"],
    );
}

#[test]
fn a_hung_worker_runs_into_the_time_out() {
    let place = Place::new();
    let mut running = Running::until(&place, &format!("{RUN} -o run --timeout 4"), "run ");
    let hung = workers_of(&running)[1];
    send("STOP", hung);
    assert_mentions(
        &running.hear("note: "),
        &["rank 1 has not answered", "worker 1 hung", "starting again"],
    );
    assert!(!is_alive(hung));
    assert_eq!(running.wait().0, Some(0));
}

/// Draws out the search for a strategy, whose verdict worker 0 gives while the others wait.
struct Busy(Duration);

impl Monitor for Busy {
    fn observe(&mut self, event: Event<'_>) {
        if matches!(event, Event::Notice(text) if text.contains("data parallelism")) {
            let (began, delay) = (Instant::now(), std::mem::take(&mut self.0));
            while began.elapsed() < delay {}
        }
    }
}

#[test]
fn a_worker_that_searches_for_a_strategy_is_not_taken_for_one_that_hangs() {
    let (place, group, mut settings) = (Place::new(), GroupId::random(), Options::default());
    settings.timeout = Duration::from_secs(3);
    let train = |rank| {
        let mut options = TrainOptions::default();
        options.team = Team::new(Communicator::join(rank, 2, &group, &settings).unwrap()).unwrap();
        (options.dataset, options.out) = (Some(place.path("data")), Some(place.path("run")));
        (options.steps, options.strategy) = (Some(2), Some(StrategyChoice::Auto));
        let mut monitor = Busy(2 * settings.timeout);
        jobs::train(&options, &mut monitor).unwrap();
        monitor.0.is_zero()
    };
    thread::scope(|scope| {
        let workers = [0, 1].map(|rank| scope.spawn(move || train(rank)));
        assert_eq!(workers.map(|worker| worker.join().unwrap()), [true, false]);
    });
}

#[test]
fn a_job_that_was_suspended_as_a_whole_goes_on() {
    let place = Place::new();
    let running = Running::until(&place, &format!("{RUN} --timeout 4 --restarts 0"), "step 2/");
    let workers = workers_of(&running);
    // By then the others wait for worker 0, which is stuck on its messages.
    thread::sleep(Duration::from_millis(500));
    workers.iter().for_each(|&worker| send("STOP", worker));
    thread::sleep(Duration::from_secs(5));
    workers.iter().rev().for_each(|&worker| send("CONT", worker));
    let (code, said) = running.wait();
    assert_eq!(code, Some(0), "{said}");
}

#[test]
fn no_worker_outlives_a_killed_parent() {
    let place = Place::new();
    let running = Running::until(&place, &format!("{RUN} -o run"), "run ");
    let (workers, began) = (workers_of(&running), Instant::now());
    assert_eq!(workers.len(), 3);
    // The workers are stuck on their messages for as long as `running` does not read them.
    send("KILL", running.child.id());
    while workers.iter().any(|&worker| is_alive(worker)) {
        assert!(began.elapsed() < Duration::from_secs(60), "a worker lives on");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_stopped_run_resumes_on_any_number_of_workers() {
    let place = Place::new();
    let line = "train -d data -b 9 --steps 60 -p 1 --momentum 0.5 --lr 1e-5 --threads 1";
    place.run(&format!("{line} -o unbroken"));
    let (code, said) =
        Running::until(&place, &format!("{line} -o run --workers 3"), "step 3/").end("TERM");
    assert_eq!((code, said.matches("--resume run").count()), (Some(1), 1), "{said}");
    let mut running = Running::until(&place, "train --resume run", "workers   3");
    running.hear("step ");
    running.end("TERM");
    Running::until(&place, "train --resume run --workers 1", "step ").end("TERM");
    let (summary, said) = place.run("train --resume run --workers 4");
    assert_mentions(&said, &["from 1 to 4"]);
    assert_eq!(summary["workers"], 4);
    assert!(place.distance("unbroken", "run") < ROUNDING);

    // Each worker's own states become those of another number.
    for flags in ["--sync-every 4 --compress topk:0.2", "--compress topk:0.1"] {
        Running::until(&place, &format!("{RUN} {flags} -o loose"), "step 22/").end("TERM");
        let (summary, _) = place.run("train --resume loose --workers 2");
        assert!(number(&summary["train_loss"]) < 0.05, "{summary}");
        fs::remove_dir_all(place.path("loose")).unwrap();
    }
}
