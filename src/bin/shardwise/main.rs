//! The command line: it parses flags, calls a job of the library and prints the result.

mod args;
mod bench_comm;
mod console;
mod results;
mod signals;
mod typewriter;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;
use shardwise::jobs::{self, CheckOptions, Hardware};

use crate::args::{Cli, Command};
use crate::console::{Console, printable};
use crate::typewriter::Typewriter;

const USAGE_ERROR: u8 = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    signals::survive_file_size_limit();
    let mut console = Console::default();
    let Err(error) = run(cli, &mut console) else { return ExitCode::SUCCESS };
    console.clear_bar();
    match error.downcast_ref() {
        Some(shardwise::Error::Stopped { cause, .. })
            if matches!(**cause, shardwise::Error::Interrupted) =>
        {
            console.say(&error);
        }
        _ => console.say(format_args!("error: {error}")),
    }
    match error.downcast_ref() {
        Some(shardwise::Error::Usage(_)) => ExitCode::from(USAGE_ERROR),
        _ => ExitCode::FAILURE,
    }
}

fn run(Cli { command, json }: Cli, console: &mut Console) -> Result<(), Box<dyn Error>> {
    match command {
        Command::Train { resume, flags } => {
            let summary = match resume {
                Some(run) => jobs::resume(run, &flags.into(), console)?,
                None => jobs::train(&flags.into(), console)?,
            };
            summary.profile.iter().for_each(|profile| console.say(format_args!("\n{profile}")));
            print(&summary, json, results::summary, console)
        }
        Command::Eval { run, dataset, flags } => {
            let evaluation = jobs::evaluate(run, dataset.as_deref(), &flags.into(), console)?;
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
            let benchmark = jobs::bench(&flags.into(), console)?;
            benchmark.profile.iter().for_each(|profile| console.say(format_args!("\n{profile}")));
            print(&benchmark, json, results::benchmark, console)
        }
        Command::BenchComm(flags) => match bench_comm::run(&flags)? {
            Some(timing) => print(&timing, json, bench_comm::Timing::for_people, console),
            None => Ok(()),
        },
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

fn print<T: Serialize>(
    result: &T,
    json: bool,
    for_people: fn(&T) -> String,
    console: &mut Console,
) -> Result<(), Box<dyn Error>> {
    console.clear_bar();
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
