//! The command line: it parses flags, calls a job of the library and prints the result. It is
//! in the library so that the Python package can be the command too, and is no stable interface.

mod args;
mod bench_comm;
mod console;
mod conversation;
mod othello;
mod results;
mod signals;
mod supervisor;
mod typewriter;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command as Process;

use crate::Profile;
use crate::comm::{GroupId, Workers};
use crate::jobs::{self, CheckOptions, Hardware, Team};
use clap::CommandFactory;
use serde::Serialize;

use crate::cli::args::{Cli, Command};
use crate::cli::console::Console;
use crate::cli::typewriter::Typewriter;
use crate::launch::{self, Role, root_cause};
use crate::progress::printable;

const USAGE_ERROR: u8 = 2;

/// A call of the command.
struct Invocation<'a> {
    /// What starts it, such as `python -m shardwise`. Empty for the current executable.
    program: &'a [OsString],
    arguments: Vec<OsString>,
}

impl Invocation<'_> {
    fn words(&self) -> impl Iterator<Item = OsString> {
        ["shardwise".into()].into_iter().chain(self.arguments.iter().cloned())
    }

    /// Makes the same call as each of `count` workers.
    fn start(
        &self,
        count: usize,
        mut prepare: impl FnMut(usize, &mut Process),
    ) -> crate::comm::Result<Workers> {
        let program = self.program.first().map(Path::new);
        Workers::start_program(program, 0..count, &GroupId::random(), |rank, process| {
            process.args(self.program.iter().skip(1)).args(&self.arguments);
            prepare(rank, process);
        })
    }
}

/// Runs the command, and gives its exit code. `program` starts another copy of it, and is empty if the
/// current executable does.
pub fn main(program: &[OsString], arguments: Vec<OsString>) -> u8 {
    let invocation = Invocation { program, arguments };
    let cli = Cli::read(invocation.words()).unwrap_or_else(|mistake| mistake.exit());
    signals::survive_file_size_limit();
    let mut console = Console::default();
    let role = cli
        .command
        .workers()
        .map(|(flags, usual)| launch::role(&flags.into(), usual, cli.command.device()));
    let team = match role.unwrap_or(Ok(Role::Worker(Team::default()))) {
        Ok(Role::Worker(team)) => team,
        Ok(Role::Starter(count)) => {
            let ended = supervisor::supervise(&invocation, count, cli.command.restarts(), &console);
            return ended.unwrap_or_else(|error| fail(&*error, &mut console));
        }
        Err(error) => return fail(&error, &mut console),
    };
    console.rank = team.rank();
    let error = run(cli, &team, &mut console).err();
    let code = error.as_deref().map_or(0, |error| fail(error, &mut console));
    launch::part_with(&team, error.as_deref().and_then(|it| it.downcast_ref()));
    code
}

/// Reports `error`, unless that is for worker 0 to do.
fn fail(error: &(dyn Error + 'static), console: &mut Console) -> u8 {
    use crate::Error::{Comm, Interrupted, Usage, Worker};
    use crate::comm::Error::{Gone, TimedOut};
    console.clear_bar();
    match (error.downcast_ref().map(root_cause), console.rank) {
        // Every worker has these, or has told worker 0 of them.
        (Some(Worker { .. } | Interrupted), 1..) => {}
        (Some(Comm(cause @ (Gone { .. } | TimedOut { .. }))), rank)
            if supervisor::is_supervised() =>
        {
            console.say(format_args!("worker {rank} stops: {cause}"));
            return supervisor::LOST_OTHERS;
        }
        (Some(cause), rank @ 1..) => console.say(format_args!("error: worker {rank}: {cause}")),
        (Some(Interrupted), _)
            if error.downcast_ref().is_none_or(|it| !matches!(it, Interrupted)) =>
        {
            console.say(error)
        }
        _ => console.say(format_args!("error: {error}")),
    }
    if matches!(error.downcast_ref(), Some(Usage(_))) { USAGE_ERROR } else { 1 }
}

fn run(
    Cli { command, json }: Cli,
    team: &Team,
    console: &mut Console,
) -> Result<(), Box<dyn Error>> {
    match command {
        Command::Train(train) => {
            let summary = train.run(team, console)?;
            show_profile(summary.profile.as_ref(), console);
            print(&summary, json, results::summary, console)
        }
        Command::Eval(eval) => {
            let evaluation = eval.run(team, console)?;
            print(&evaluation, json, results::evaluation, console)
        }
        Command::Predict(predict) => {
            let all = predict.run(console)?;
            print(&all, json, results::predictions, console)?;
            all.failures.iter().for_each(|failure| console.say(format_args!("left out {failure}")));
            match all.failures.len() {
                0 => Ok(()),
                failed => Err(format!("{failed} of {} files could not be read", all.files).into()),
            }
        }
        Command::Generate(generate) if generate.is_conversation() => {
            conversation::hold(generate.chat(console)?, json, console)
        }
        Command::Generate(generate) if json => {
            let generation = generate.run(console)?;
            print(&generation, json, results::generation, console)
        }
        Command::Generate(generate) => {
            let prompt = generate.opening();
            let mut typewriter = Typewriter::new(console, &prompt);
            let generation = generate.run(&mut typewriter);
            match typewriter.finish() {
                Ok(()) => console.say(results::generation(&generation?)),
                failed => check_printed(failed)?,
            }
            Ok(())
        }
        Command::Export { run, out } => {
            print(&jobs::export(run, out, console)?, json, results::export, console)
        }
        Command::Bench { flags, simulate_threads } => {
            let options = flags.options(team);
            let benchmark = match simulate_threads {
                Some(threads) => jobs::simulate_threads(&options, threads, console),
                None => jobs::bench(&options, console),
            }?;
            show_profile(benchmark.profile.as_ref(), console);
            print(&benchmark, json, results::benchmark, console)
        }
        Command::Plan { flags, cluster } => {
            let cluster = cluster.options(flags.workers.workers);
            let explanation = jobs::plan(&flags.options(team), &cluster, console)?;
            explanation.map_or(Ok(()), |it| print(&it, json, results::explanation, console))
        }
        Command::BenchComm(flags) => print(
            &bench_comm::run(flags.bytes, team)?,
            json,
            bench_comm::Timing::for_people,
            console,
        ),
        Command::Othello(command) => othello::run(command, json, team, console),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardwise", &mut script);
            check_printed(io::stdout().write_all(&script))
        }
        Command::Info => print(&Hardware::detect()?, json, results::hardware, console),
        Command::Check { device, only } => {
            let mut options = CheckOptions::default();
            (options.device, options.only) = (device, only);
            let report = jobs::check(&options, console)?;
            print(&report, json, ToString::to_string, console)?;
            match report.failed {
                0 => Ok(()),
                failed => Err(format!("{failed} checks failed on {}", report.device).into()),
            }
        }
    }
}

fn show_profile(profile: Option<&Profile>, console: &Console) {
    profile
        .filter(|_| console.rank == 0)
        .inspect(|profile| console.say(format_args!("\n{profile}")));
}

fn print<T: Serialize>(
    result: &T,
    json: bool,
    for_people: fn(&T) -> String,
    console: &mut Console,
) -> Result<(), Box<dyn Error>> {
    console.clear_bar();
    if console.rank > 0 {
        return Ok(());
    }
    let text =
        if json { serde_json::to_string(result)? + "\n" } else { printable(&for_people(result)) };
    check_printed(io::stdout().write_all(text.as_bytes()))
}

fn check_printed(written: io::Result<()>) -> Result<(), Box<dyn Error>> {
    match written {
        // A reader such as `head` has seen enough.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(|cause| format!("cannot print the result: {cause}").into()),
    }
}
