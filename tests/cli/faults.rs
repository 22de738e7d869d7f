//! Workers that die or hang, and runs that change their number of workers.

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::running::{Running, send};
use crate::support::{Place, assert_mentions, number};
use crate::workers::ROUNDING;

const RUN: &str = "train -d data -b 9 -e 16 -p 2 --dropout 0.1 --threads 1 --workers 3";

/// Worker 0 never gets a sample.
const IDLE: &str = "--sync-every 4 -b 2 --steps 80";

/// The processes that `running` has started, in the order of ranks.
fn workers_of(running: &Running) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{}/task", running.child.id())).unwrap();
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
