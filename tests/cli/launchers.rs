//! Launchers, and the variables that they leave behind.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::faults::children_of;
use crate::running::{Running, send};
use crate::support::{BINARY, Place, assert_mentions, messages};

const RUN: &str = "train -d data -b 9 --steps 2 --threads 1 --json";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe -np 2";

/// `variables` is as in a shell: `A=1 B=2`.
fn run_with(place: &Place, variables: &str, line: &str) -> Output {
    let mut command = place.command(line);
    command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
    // Tests that run side by side must not meet as one group.
    command.env("MASTER_ADDR", place.path("")).output().unwrap()
}

fn launched(place: &Place, launcher: &str, line: &str) -> Command {
    let mut words = launcher.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(BINARY).args(line.split(' ')).current_dir(place.path(""));
    command
}

/// The number of workers in the one result of a command that has succeeded.
#[track_caller]
fn workers(output: &Output) -> Value {
    assert!(output.status.success(), "{}", messages(output));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["workers"].take()
}

#[test]
fn one_worker_runs_alone_whatever_a_launcher_has_left() {
    let place = Place::new();
    for variables in [
        "RANK=1 WORLD_SIZE=2 MASTER_PORT=1 TORCHELASTIC_RUN_ID=none",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4",
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_NODES=1",
        "PMI_RANK=x",
        "PMIX_RANK=3",
    ] {
        for line in
            [RUN, "bench-comm --bytes 8 --json", "bench-comm --bytes 8 --json --transport shm"]
        {
            let output = run_with(&place, variables, &format!("{line} --workers 1"));
            assert_eq!(workers(&output), 1, "{variables}");
            assert_mentions(&messages(&output), &["runs alone"]);
        }
    }
}

#[test]
fn a_stray_rank_is_named_and_not_waited_on_for_long() {
    let (place, stray) = (Place::new(), "RANK=0 WORLD_SIZE=2 MASTER_PORT=1");
    let output = run_with(&place, stray, RUN);
    assert_eq!(output.status.code(), Some(1));
    let parts = ["note: waiting", "RANK=0 WORLD_SIZE=2", "--workers 1", "not answered for 20.0s"];
    assert_mentions(&messages(&output), &parts);
    assert_mentions(&messages(&output), &["start late, give --timeout"]);

    assert_eq!(workers(&run_with(&place, "RANK=1", RUN)), 1);
    assert_eq!(workers(&run_with(&place, stray, &format!("{RUN} --workers 3"))), 3);
}

#[test]
fn a_rank_of_unknown_company_starts_no_run() {
    let place = Place::new();
    for variables in ["PMIX_RANK=0", "PMIX_RANK=1"] {
        let output = run_with(&place, variables, RUN);
        assert_eq!(output.status.code(), Some(1));
        assert_mentions(&messages(&output), &["how many ranks", variables, "--workers 1"]);
    }
    assert!(!place.path("runs").exists());
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn launchers_that_give_no_size_start_one_run() {
    let only_pmix = ["RANK", "SIZE", "LOCAL_RANK"].map(|it| format!(" -u OMPI_COMM_WORLD_{it}"));
    for launcher in [
        format!("{OPEN_MPI} env{}", only_pmix.concat()),
        format!("{OPEN_MPI} env RANK=0 WORLD_SIZE=1 MASTER_PORT=1"),
        "mpirun.mpich -pmi-port -np 2".into(),
    ] {
        let place = Place::new();
        assert_eq!(workers(&launched(&place, &launcher, RUN).output().unwrap()), 2, "{launcher}");
        assert_eq!(fs::read_dir(place.path("runs")).unwrap().count(), 1);
    }
}

/// Open MPI answers Ctrl-C with SIGCONT, SIGTERM a second later, and SIGKILL after another. Ranks that
/// are held stopped meanwhile stand for a step or a checkpoint that takes longer than that.
#[test]
#[ignore = "needs Open MPI"]
fn ctrl_c_under_open_mpi_leaves_a_run_that_resumes() {
    const ENDLESS: &str =
        "train -d data -b 9 --steps 1000000 -p 1 --threads 1 --checkpoint-every 1000000";
    let place = Place::new();
    for (run, is_slow) in [("saved", false), ("killed", true)] {
        let mut command = launched(&place, OPEN_MPI, &format!("{ENDLESS} -o {run}"));
        let mut mpirun = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(mpirun.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(said.any(|line| line.starts_with("step 8/")));
        let ranks = children_of(mpirun.id());
        send("INT", mpirun.id());
        thread::spawn(|| said.count());
        while mpirun.try_wait().unwrap().is_none() {
            for &rank in ranks.iter().filter(|_| is_slow) {
                let _ = kill_process(Pid::from_raw(rank as i32).unwrap(), Signal::STOP);
            }
            thread::sleep(Duration::from_millis(20));
        }
        let mut resumed = Running::start(&place, &format!("train --resume {run}"));
        let said = resumed.hear(if is_slow { "step 8/" } else { "step " });
        assert_eq!(said.contains("from step"), !is_slow, "{said}");
        assert_mentions(&resumed.end("TERM").1, &["--resume"]);
    }
    let metrics = |run| place.text(&format!("{run}/metrics.jsonl"));
    assert!(metrics("saved").lines().take(8).eq(metrics("killed").lines().take(8)));
}
