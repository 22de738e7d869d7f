//! The command line: it parses flags, calls a job of the library and prints the result.

mod args;
mod bench_comm;
mod console;
mod launch;
mod othello;
mod results;
mod signals;
mod supervisor;
mod typewriter;

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;
use shardwise::Profile;
use shardwise::jobs::{
    self, CheckOptions, Hardware, InferenceOptions, ResumeOptions, Summary, Team, TrainOptions,
};
use shardwise_othello::Error as OthelloError;

use crate::args::{Cli, Command, TrainFlags};
use crate::console::{Console, printable};
use crate::launch::Role;
use crate::typewriter::Typewriter;

const USAGE_ERROR: u8 = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    signals::survive_file_size_limit();
    let mut console = Console::default();
    let role = cli.command.workers().map(|(flags, usual)| {
        cli.command.check_transport().and_then(|()| launch::role(&flags, usual))
    });
    let team = match role.unwrap_or(Ok(Role::Worker(Team::default()))) {
        Ok(Role::Worker(team)) => team,
        Ok(Role::Supervisor(count)) => {
            let ended = supervisor::supervise(count, cli.command.restarts(), &console);
            return ended.unwrap_or_else(|error| fail(&*error, &mut console));
        }
        Err(error) => return fail(&error, &mut console),
    };
    console.rank = team.rank();
    let ended = run(cli, &team, &mut console);
    let code =
        ended.as_ref().map_or_else(|error| fail(&**error, &mut console), |()| ExitCode::SUCCESS);
    if let Some(mut world) = team.world() {
        // A launcher may end all workers when the first fails, and worker 0 must have its say.
        match ended.as_ref().err().and_then(|error| root_cause(&**error)) {
            Some(shardwise::Error::Engine(_) | shardwise::Error::Comm(_)) => {
                world.canceller().cancel()
            }
            _ => drop(world.barrier()),
        }
    }
    code
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a shardwise::Error> {
    if let Some(OthelloError::Library(cause)) = error.downcast_ref() {
        return Some(cause);
    }
    match error.downcast_ref()? {
        shardwise::Error::Stopped { cause, .. } => Some(cause),
        other => Some(other),
    }
}

/// Reports `error`, unless that is for worker 0 to do.
fn fail(error: &(dyn Error + 'static), console: &mut Console) -> ExitCode {
    use shardwise::Error::{Comm, Interrupted, Usage, Worker};
    use shardwise::comm::Error::{Gone, TimedOut};
    console.clear_bar();
    match (root_cause(error), console.rank) {
        // Every worker has these, or has told worker 0 of them.
        (None, 1..) if error.is::<OthelloError>() => {}
        (Some(Worker { .. } | Interrupted), 1..) => {}
        (Some(Comm(cause @ (Gone { .. } | TimedOut { .. }))), rank)
            if supervisor::is_supervised() =>
        {
            console.say(format_args!("worker {rank} stops: {cause}"));
            return ExitCode::from(supervisor::LOST_OTHERS);
        }
        (Some(cause), rank @ 1..) => console.say(format_args!("error: worker {rank}: {cause}")),
        (Some(Interrupted), _)
            if error.downcast_ref().is_none_or(|it| !matches!(it, Interrupted)) =>
        {
            console.say(error)
        }
        _ => console.say(format_args!("error: {error}")),
    }
    let is_usage = matches!(error.downcast_ref(), Some(Usage(_)))
        || matches!(error.downcast_ref(), Some(OthelloError::Usage(_)));
    if is_usage { USAGE_ERROR.into() } else { ExitCode::FAILURE }
}

fn run(
    Cli { command, json }: Cli,
    team: &Team,
    console: &mut Console,
) -> Result<(), Box<dyn Error>> {
    match command {
        Command::Train { resume, flags, .. } => {
            let summary = train(resume, flags, team, console)?;
            show_profile(summary.profile.as_ref(), console);
            print(&summary, json, results::summary, console)
        }
        Command::Eval { run, dataset, flags, .. } => {
            let mut options = InferenceOptions::from(flags);
            options.team = team.clone();
            let evaluation = jobs::evaluate(run, dataset.as_deref(), &options, console)?;
            print(&evaluation, json, results::evaluation, console)
        }
        Command::Predict { run, files, flags } => {
            let all = jobs::predict(run, &files, &flags.into(), console)?;
            print(&all, json, results::predictions, console)?;
            all.failures.iter().for_each(|failure| console.say(format_args!("left out {failure}")));
            match all.failures.len() {
                0 => Ok(()),
                failed => {
                    Err(format!("{failed} of {} files could not be read", files.len()).into())
                }
            }
        }
        Command::Generate { run, prompt, flags } if json => {
            let generation = jobs::generate(run, &prompt, &flags.into(), console)?;
            print(&generation, json, results::generation, console)
        }
        Command::Generate { run, prompt, flags } => {
            let mut typewriter = Typewriter::new(console, &prompt);
            let generation = jobs::generate(run, &prompt, &flags.into(), &mut typewriter);
            match typewriter.finish() {
                Ok(()) => console.say(results::generation(&generation?)),
                failed => check_printed(failed)?,
            }
            Ok(())
        }
        Command::Bench(flags) => {
            let mut options = TrainOptions::from(flags);
            options.team = team.clone();
            let benchmark = jobs::bench(&options, console)?;
            show_profile(benchmark.profile.as_ref(), console);
            print(&benchmark, json, results::benchmark, console)
        }
        Command::Plan { flags, cluster } => {
            let cluster = cluster.options(flags.workers.workers);
            let mut options = TrainOptions::from(flags);
            options.team = team.clone();
            let explanation = jobs::plan(&options, &cluster, console)?;
            explanation.map_or(Ok(()), |it| print(&it, json, ToString::to_string, console))
        }
        Command::BenchComm(flags) => print(
            &bench_comm::run(flags.bytes, team)?,
            json,
            bench_comm::Timing::for_people,
            console,
        ),
        Command::Othello(command) => othello::run(command, json, team, console),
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

fn train(
    resume: Option<PathBuf>,
    flags: TrainFlags,
    team: &Team,
    console: &mut Console,
) -> shardwise::Result<Summary> {
    // A fault may have come before the run had its config.
    let restarted = supervisor::restarted_run();
    if let Some(run) = resume.or(restarted.clone().filter(|run| run.join("config.json").exists())) {
        let mut options = ResumeOptions::from(flags);
        options.team = team.clone();
        // A new search could choose otherwise, and so round otherwise.
        options.strategy.take_if(|_| restarted.is_some());
        return jobs::resume(run, &options, console);
    }
    let mut options = TrainOptions::from(flags);
    (options.team, options.out) = (team.clone(), restarted.or(options.out));
    jobs::train(&options, console)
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
