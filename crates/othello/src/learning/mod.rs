//! Learning by self-play. A round plays games with the best net, trains on the latest games, and
//! lets the result try to beat the best net.

mod checkpoint;
mod config;
mod curves;
mod ladder;
mod nnue;
mod recipe;
mod replay;
mod report;
mod resnet;
mod run;
mod selfplay;
mod settings;
mod store;
mod trainer;

use std::path::PathBuf;

use serde::Serialize;

use self::ladder::Ladder;
pub use self::ladder::{Gain, Rated};
use self::run::Run;
pub use self::settings::{Origin, Round, Settings, TrainOptions};
use crate::error::check_range;
use crate::library::agree;
use crate::{Error, Event, Observer, Result};

/// Ten years.
const MAX_MINUTES: f64 = 5_256_000.0;

/// What a run has done, before and after each resumption.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// Its folder.
    pub out: PathBuf,
    /// The games played.
    pub games: u64,
    /// The optimiser's steps.
    pub steps: u64,
    /// The time taken.
    pub seconds: f64,
    /// The boards that self-play ran a net on in a second, search included and cache hits left out.
    pub evaluations_per_second: f64,
    /// The best net's rating.
    #[serde(flatten)]
    pub gain: Gain,
    /// The workers that it last ran on.
    pub workers: usize,
    /// The last round that was saved, if it was stopped short of its goal.
    #[serde(skip)]
    pub stopped_after: Option<u64>,
}

/// Learns by self-play. Every worker of the team makes the same call.
pub fn train(options: &TrainOptions, observer: &mut dyn Observer) -> Result<Summary> {
    let team = &options.compute.team;
    agree(team, check(options))?;
    let mut run = Run::begin(options)?;
    // A lost round is played again as it was, for the goal that it had. A new goal counts from its end.
    let mut is_behind = run.damage.is_some();
    match &run.damage {
        Some(damage) => observer.observe(Event::Notice(damage)),
        None => run.aim(options)?,
    }
    let device = run.describe_device();
    observer.observe(Event::Started {
        run: &run.path(),
        settings: &run.config.settings,
        device: &device,
        done: &run.done(),
    });
    let mut must_play = options.minutes.is_some_and(|minutes| minutes > 0.0);
    let mut stopped_after = None;
    loop {
        match run.next_games(!is_behind && std::mem::take(&mut must_play)) {
            Some(games) => match run.play_round(games, observer) {
                Ok(()) => observer.observe(Event::Round(&run.done())),
                Err(Error::Interrupted) => stopped_after = Some(run.done().round),
                Err(failure) => return Err(failure),
            },
            None if is_behind => {}
            None => break,
        }
        if stopped_after.is_some() {
            break;
        } else if std::mem::take(&mut is_behind) {
            run.aim(options)?;
        }
    }
    let ref done @ Round { games, steps, seconds, .. } = run.done();
    Ok(Summary {
        out: run.path(),
        games,
        steps,
        seconds,
        evaluations_per_second: done.evaluations_per_second(),
        gain: Ladder::after(&run.rounds).gain(),
        workers: team.size(),
        stopped_after,
    })
}

fn check(options: &TrainOptions) -> Result<()> {
    check_range("--minutes", options.minutes.unwrap_or(0.0), 0.0..=MAX_MINUTES)?;
    options.compute.check()?;
    match &options.origin {
        Origin::Fresh(settings, _) => settings.check(),
        Origin::Resumed(_) => Ok(()),
    }
}
