//! The same checks under both MPIs' launchers.

use std::ffi::c_int;
use std::process::Command;

use shardwise_comm::{Communicator, Error, Options, TransportKind};

use crate::{PASSED, collectives, compression, faults, is_rank, options, scale, this_test};

const OPEN_MPI: &[&str] = &["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"];
const MPICH: &[&str] = &["mpirun.mpich"];

fn over_mpi() -> Options {
    let mut options = options();
    options.transport = Some(TransportKind::Mpi);
    options
}

/// Runs the present test on `size` ranks, and returns whether it succeeded and what it printed.
fn launch(launcher: &[&str], size: usize, library: Option<&str>) -> (bool, String) {
    let mut command = Command::new(launcher[0]);
    command.args(&launcher[1..]).args(["-np", &size.to_string()]);
    command.arg(std::env::current_exe().unwrap()).args(this_test());
    let done = command.envs(library.map(|name| ("SHARDWISE_MPI_LIBRARY", name))).output().unwrap();
    (done.status.success(), String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into())
}

fn under_both(size: usize, test: impl FnOnce()) {
    if is_rank() {
        test();
        return println!("{PASSED}");
    }
    for launcher in [OPEN_MPI, MPICH] {
        let (succeeded, text) = launch(launcher, size, None);
        assert!(succeeded && text.matches(PASSED).count() == size, "{launcher:?}: {text}");
        assert!(!text.contains("WARN"), "{launcher:?}: {text}");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn every_call_works_over_mpi_and_one_machine_defaults_to_shared_memory() {
    under_both(3, || {
        let world = &mut Communicator::from_env(&over_mpi()).unwrap();
        assert_eq!((world.transport(), world.size(), world.local_rank()), ("mpi", 3, world.rank()));
        collectives::reductions(world);
        collectives::copies(world);
        collectives::buckets(world);
        collectives::overtaking(world);
        collectives::planned_exchanges(world);
        compression::narrow(world);
        compression::sparse(world);
        faults::disagreements(world);

        let local = &mut Communicator::from_env(&options()).unwrap();
        assert_eq!((local.transport(), local.rank()), ("shm", world.rank()));
        faults::disagreements(local);

        let (world, machine) = (Communicator::from_env(&over_mpi()).unwrap(), local.rank() % 2);
        scale::sums_across_machines(&mut world.on_machine(&machine.to_string(), true).unwrap());
    });
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_rank_that_leaves_or_hangs_is_named_and_the_job_ends() {
    if is_rank() {
        let mut impatient = over_mpi();
        impatient.timeout = std::time::Duration::from_millis(200);
        let mut hung = Communicator::from_env(&impatient).unwrap();
        let mut left = Communicator::from_env(&over_mpi()).unwrap();
        if left.rank() == 0 {
            assert!(matches!(hung.barrier(), Err(Error::TimedOut { rank: 1, .. })));
            assert_eq!(left.barrier(), Err(Error::Gone { rank: 1 }));
            println!("{PASSED}");
            std::process::exit(1);
        }
        return;
    }
    for launcher in [OPEN_MPI, MPICH] {
        let (succeeded, text) = launch(launcher, 2, None);
        assert!(!succeeded && text.contains(PASSED), "{launcher:?}: {text}");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_rank_that_leaves_or_hangs_is_named_through_those_in_between() {
    if is_rank() {
        let mut impatient = over_mpi();
        impatient.timeout = std::time::Duration::from_secs(1);
        let join = |options| Communicator::from_env(&options).unwrap();
        let (mut all, mut hung, mut left) = (join(options()), join(impatient), join(over_mpi()));
        all.barrier().unwrap();
        if all.rank() == 3 {
            drop(left);
        } else {
            faults::wait_for_rank_3(&mut hung);
            assert_eq!(left.barrier(), Err(Error::Gone { rank: 3 }));
            drop(left);
        }
        all.barrier().unwrap();
        drop((all, hung));
        end_mpi();
        return println!("{PASSED}");
    }
    for launcher in [OPEN_MPI, MPICH] {
        let (_, text) = launch(launcher, 4, None);
        assert_eq!(text.matches(PASSED).count(), 4, "{launcher:?}: {text}");
    }
}

/// After a fault the communicator leaves this out, and Open MPI's launcher can deadlock when
/// several ranks exit without it at once.
fn end_mpi() {
    let program = libloading::os::unix::Library::this();
    // SAFETY: this is the standard's signature, MPI runs, and no communicator is left to call it.
    unsafe { program.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize").unwrap()() };
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn heartbeats_go_through_mpi_and_none_is_left_at_its_end() {
    under_both(4, || meet_a_busy_rank().unwrap());
}

fn meet_a_busy_rank() -> Result<(), Error> {
    let mut options = over_mpi();
    options.timeout = std::time::Duration::from_secs(1);
    let mut world = Communicator::from_env(&options).unwrap();
    world.start_heartbeat().unwrap();
    let began = std::time::Instant::now();
    while world.rank() == 1 && began.elapsed() < 3 * options.timeout {}
    world.patiently(|world| world.barrier())
}

/// Starts MPICH at a thread `level` as a program would, and tells whether a busy rank was waited for.
fn beats_in_a_programs_own_mpi(level: c_int) -> bool {
    type Init = unsafe extern "C" fn(usize, usize, c_int, *mut c_int) -> c_int;
    // SAFETY: this is the standard's signature, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libmpich.so.12").unwrap()));
        assert_eq!(library.get::<Init>("MPI_Init_thread").unwrap()(0, 0, level, &mut 0), 0);
    }
    meet_a_busy_rank().is_ok()
}

#[test]
#[ignore = "needs MPICH"]
fn no_heartbeat_overlaps_the_calls_of_a_program_that_has_not_allowed_it() {
    const LEVEL: &str = "THREAD_LEVEL";
    if is_rank() {
        let level = std::env::var(LEVEL).unwrap().parse().unwrap();
        return println!("beats: {}", beats_in_a_programs_own_mpi(level));
    }
    // `MPI_THREAD_SERIALIZED` and `MPI_THREAD_MULTIPLE`.
    for (level, beats) in [("2", false), ("3", true)] {
        let (_, text) = launch(&[MPICH[0], "-genv", LEVEL, level], 2, None);
        assert!(text.contains(&format!("beats: {beats}")), "{level}: {text}");
        assert_eq!(text.contains("beats: false"), !beats, "{level}: {text}");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_missing_or_foreign_library_is_explained() {
    if is_rank() {
        return println!("{}", Communicator::from_env(&over_mpi()).err().unwrap());
    }
    for (launcher, library, words) in [
        (MPICH, "libabsent.so", "install MPICH (Debian: mpich), or set SHARDWISE_MPI_LIBRARY"),
        (MPICH, "libc.so.6", "MPI_Get_library_version"),
        (MPICH, "libmpi.so.40", "does not match the launcher: it sees rank 0 of 1"),
        (OPEN_MPI, "libmpich.so.12", "does not match the launcher: it sees rank 0 of 1"),
    ] {
        let (_, text) = launch(launcher, 2, Some(library));
        assert!(text.contains(words), "{library}: {text}");
    }
}
