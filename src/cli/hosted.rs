//! Commands for a program that has their flags, but keeps its own process, signals and output.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use serde::Serialize;

use super::args::{Cli, Command};
use super::console::Console;
use super::launch::{self, Role};
use super::{Invocation, part_with};
use crate::comm::{Communicator, GroupId, Workers};
use crate::jobs::{Event, Monitor, Team};
use crate::{Error, Result};

/// Shows the job as the command would, and tells the host of it too.
struct Both<'a>(Option<Console>, &'a mut dyn Monitor);

impl Monitor for Both<'_> {
    fn observe(&mut self, event: Event<'_>) {
        self.0.iter_mut().for_each(|console| console.show_event(event));
        self.1.observe(event);
    }

    fn should_stop(&mut self) -> bool {
        self.1.should_stop()
    }
}

/// Runs `train`, `eval`, `predict` or `generate`, and gives its JSON. With `--workers` this process
/// is worker 0, `program` starts the others, and none is started again after a fault.
pub fn run_hosted(
    program: &[OsString],
    arguments: Vec<OsString>,
    verbose: bool,
    monitor: &mut dyn Monitor,
) -> Result<String> {
    let invocation = Invocation { program, arguments };
    let Cli { command, .. } = Cli::read(invocation.words()).map_err(|mistake| {
        let text = mistake.to_string();
        let cause = text.split("\n\nUsage").next().and_then(|it| it.split("\n\nFor more").next());
        Error::Usage(cause.unwrap_or_default().trim_start_matches("error: ").trim().into())
    })?;
    command.check_transport()?;
    let (team, mut others) = gather_team(&command, &invocation, monitor)?;

    let mut both = Both(verbose.then(|| Console::of(team.rank())), monitor);
    let ended = run(command, &team, &mut both);
    both.0.iter_mut().for_each(Console::clear_bar);
    part_with(&team, ended.as_ref().err().map(|error| error as _));
    // Whatever has gone wrong for them, this worker has heard of.
    let _ = others.as_mut().map(Workers::wait);
    ended
}

fn gather_team(
    command: &Command,
    invocation: &Invocation<'_>,
    monitor: &mut dyn Monitor,
) -> Result<(Team, Option<Workers>)> {
    let Some((flags, usual)) = command.workers() else { return Ok((Team::default(), None)) };
    let count = match launch::role(&flags, usual)? {
        Role::Worker(team) => return Ok((team, None)),
        Role::Supervisor(count) => count,
    };
    let group = GroupId::random();
    // The terminal's Ctrl-C is for the host alone, which stops the others in good order.
    let mut others = invocation.start(1..count, &group, |_, process| {
        process.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
    })?;
    // A worker that cannot start would otherwise be waited for until the time-out.
    let joining = thread::spawn(move || {
        Team::new(Communicator::join(0, count, &group, &launch::options(&flags))?)
    });
    while !joining.is_finished() {
        others.poll()?;
        if monitor.should_stop() {
            return Err(Error::Interrupted);
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok((joining.join().expect("joining does not panic")?, Some(others)))
}

fn run(command: Command, team: &Team, monitor: &mut dyn Monitor) -> Result<String> {
    match command {
        Command::Train(train) => train.run(team, monitor).map(json),
        Command::Eval(eval) => eval.run(team, monitor).map(json),
        Command::Predict(predict) => {
            let mut all = predict.run(monitor)?;
            // A caller pairs the predictions with its files, so none may be left out.
            if all.failures.is_empty() { Ok(json(all)) } else { Err(all.failures.swap_remove(0)) }
        }
        Command::Generate(generate) => generate.run(monitor).map(json),
        _ => Err(Error::Usage("only train, eval, predict and generate can be hosted".into())),
    }
}

fn json(result: impl Serialize) -> String {
    serde_json::to_string(&result).expect("it is plain data")
}
