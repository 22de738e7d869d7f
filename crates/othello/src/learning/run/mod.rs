//! A run in progress: how it begins, how long its rounds are, and what it saves.

mod round;

use std::path::{Path, PathBuf};

use super::config::Config;
use super::ladder::Ladder;
use super::recipe::Recipe;
use super::replay::Replay;
use super::report;
use super::settings::{Goal, Origin, Round, TrainOptions};
use super::store::{Loaded, RunState, SavedNets, Store};
use super::trainer::Trainer;
use crate::compute::Compute;
use crate::library::{Engine, Team, agree, decide};
use crate::model::{Architecture, Model};
use crate::resnet::Server;
use crate::{Error, Result};

/// With fewer games in a round, its trial would promote by luck.
const FEWEST_GAMES: usize = 64;

pub(super) struct Run {
    pub config: Config,
    pub rounds: Vec<Round>,
    /// Why the newest checkpoint was passed over, if it was.
    pub damage: Option<String>,
    /// The goal that was last set.
    last_goal: Goal,
    /// Only a ResNet needs one.
    server: Option<Server>,
    compute: Compute,
    /// Only worker 0 has the files.
    store: Option<Store>,
    trainer: Trainer,
    best: Model,
    saved: SavedNets,
    replay: Replay,
    /// The threads of all workers.
    threads: usize,
}

impl Run {
    pub fn begin(options: &TrainOptions) -> Result<Self> {
        let (team, compute) = (&options.compute.team, options.compute.clone());
        // A device that is not there must not leave a folder behind.
        agree(team, Engine::new(compute.engine(1)).map(drop).map_err(Error::from))?;
        let mut store = None;
        let state = decide(team, || {
            let (claimed, state) = claim(options)?;
            store = Some(claimed);
            Ok(state)
        })?;
        let settings = &state.config.settings;
        let server = (settings.net != Architecture::Nnue).then(|| Server::start(&compute));
        let server = agree(team, server.transpose())?;
        let mut trainer = agree(team, Trainer::new(settings, &compute))?;

        let loaded = store.as_mut().map(|store| store.load(&state, &mut trainer)).transpose();
        let Loaded { best, mut saved, samples } = agree(team, loaded)?.unwrap_or_default();
        let RunState { config, rounds, damage, last_goal } = state;
        let best = Model::parse(&from_worker_zero(team, best)?, Path::new("the best net"))?;
        for round in Ladder::after(&rounds).saved {
            let bytes = from_worker_zero(team, saved.remove(&round).unwrap_or_default())?;
            saved.extend((!bytes.is_empty()).then_some((round, bytes)));
        }
        let (recipe, seen) =
            (Recipe::of(config.settings.net), rounds.last().map_or(0, |it| it.samples));
        let replay = Replay::new(recipe, from_worker_zero(team, samples)?, seen);

        let [threads] = totals(team, [compute.threads() as u64])?;
        Ok(Self {
            config,
            rounds,
            damage,
            last_goal,
            server,
            compute,
            store,
            trainer,
            best,
            saved,
            replay,
            threads: threads as usize,
        })
    }

    /// Takes up the goal that `options` ask for, or else the last one.
    pub fn aim(&mut self, options: &TrainOptions) -> Result<()> {
        let goal = Goal::asked(options, &self.done()).unwrap_or(self.last_goal);
        self.config.goal = goal;
        let stored = self.store.as_mut().map_or(Ok(()), |store| store.set_goal(goal));
        let published = stored.and_then(|()| self.publish());
        agree(self.team(), published)
    }

    /// Where worker 0 has its folder now.
    pub fn path(&self) -> PathBuf {
        self.store.as_ref().map(Store::path).unwrap_or_default()
    }

    fn team(&self) -> &Team {
        &self.compute.team
    }

    pub fn done(&self) -> Round {
        self.rounds.last().cloned().unwrap_or_default()
    }

    /// All games of the next round. None once the goal is reached, or the
    /// time left is too short for a round and it is not told that it `must_play`.
    pub fn next_games(&self, must_play: bool) -> Option<usize> {
        self.games_after(&self.rounds, must_play)
    }

    fn games_after(&self, rounds: &[Round], must_play: bool) -> Option<usize> {
        let done = rounds.last().cloned().unwrap_or_default();
        let Goal { seconds, games } = self.learning_goal(rounds);
        // Rounds start short, as early nets improve fast, and each fills a ResNet's batches.
        let least = self.server.as_ref().map_or(0, |_| self.threads * self.compute.batch());
        let least = least.max(FEWEST_GAMES) * 3 / 2;
        let most = self.threads * Recipe::of(self.config.settings.net).games_per_thread;
        let usual = (done.games as usize / 4).min(most).max(least);
        let in_time =
            seconds.map_or(usize::MAX, |it| ((it - done.seconds) * pace(rounds)) as usize);
        let wanted = games.map_or(usize::MAX, |it| it.saturating_sub(done.games) as usize);
        // A short last round would promote by luck and rate by few games, so it joins the one before.
        let left = wanted.min(in_time.max(FEWEST_GAMES));
        let has_time = must_play || in_time >= FEWEST_GAMES.max(usual.min(wanted) / 4);
        (has_time && wanted > 0).then_some(if left < usual * 3 / 2 { left } else { usual })
    }

    /// The goal, less the time that the closing games will take after these `rounds`.
    fn learning_goal(&self, rounds: &[Round]) -> Goal {
        let goal = self.config.goal;
        let Some(seconds) = goal.seconds else { return goal };
        // Without the last round, or a finished run would find that they need no time, and go on.
        let ladder = Ladder::after(&rounds[..rounds.len().saturating_sub(1)]);
        let closing = ladder.closing_games(|it| self.saved.contains_key(it)) as f64 / pace(rounds);
        Goal { seconds: Some(seconds - closing), ..goal }
    }

    fn save(&mut self, samples: &[u8]) -> Result<()> {
        let Self { store: Some(store), config, rounds, trainer, best, saved, .. } = self else {
            return Ok(());
        };
        store.save_round(config, rounds, samples, &trainer.learner, best, saved)?;
        self.publish()
    }

    fn publish(&mut self) -> Result<()> {
        let (device, workers) = (self.describe_device(), self.team().size());
        let Some(store) = &mut self.store else { return Ok(()) };
        let html = report::html(&self.config.settings, &self.rounds, &device, workers);
        store.publish(&self.best, &html)
    }

    pub fn describe_device(&self) -> String {
        format!("{}, {:?}", self.trainer.learner.engine().describe(), self.trainer.precision)
    }
}

/// The games in a second of the last round.
fn pace(rounds: &[Round]) -> f64 {
    match rounds {
        [.., before, last] => (last.games - before.games) as f64 / (last.seconds - before.seconds),
        [only] => only.games as f64 / only.seconds,
        [] => f64::INFINITY,
    }
}

fn totals<const N: usize>(team: &Team, mut counts: [u64; N]) -> Result<[u64; N]> {
    team.sum(&mut counts)?;
    Ok(counts)
}

/// The others give no bytes.
fn from_worker_zero(team: &Team, bytes: Vec<u8>) -> Result<Vec<u8>> {
    Ok(if team.size() == 1 { bytes } else { team.gather(&bytes)?.swap_remove(0) })
}

fn claim(options: &TrainOptions) -> Result<(Store, RunState)> {
    match &options.origin {
        Origin::Fresh(settings, out) => {
            let goal = Goal::asked(options, &Round::default()).unwrap_or(Goal::DEFAULT);
            Store::create(out.as_deref(), Config::new(settings.clone(), goal))
        }
        Origin::Resumed(run) => Store::open(run),
    }
}
