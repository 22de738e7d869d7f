//! A run in progress, and its rounds.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::episode::Fixture;
use super::replay::Replay;
use super::report;
use super::sample::Sample;
use super::selfplay::{Harvest, SelfPlay};
use super::settings::{Goal, Origin, Round, TrainOptions};
use super::store::{Config, Store};
use super::trainer::Trainer;
use crate::library::{Folder, Team, agree, decide};
use crate::net::{Compute, Model, Server};
use crate::rules::{Colour, Game};
use crate::{Error, Observer, Result, Score};

/// A round's games of self-play, for each game of its trial.
const GAMES_PER_TRIAL_GAME: usize = 4;
/// With fewer games in a round, its trial would promote by luck.
const FEWEST_GAMES: usize = 64;

pub(super) struct Run {
    pub path: PathBuf,
    pub config: Config,
    pub rounds: Vec<Round>,
    pub server: Server,
    compute: Compute,
    /// Only worker 0 has the files.
    store: Option<Store>,
    trainer: Trainer,
    best: Arc<Model>,
    replay: Replay,
    /// The games that the workers play at once.
    in_flight: usize,
}

impl Run {
    pub fn begin(options: &TrainOptions) -> Result<Self> {
        let (team, compute) = (&options.compute.team, options.compute.clone());
        let server = agree(team, Server::start(&compute))?;
        let mut store = None;
        let (config, rounds) = decide(team, || {
            let (claimed, config, rounds) = claim(options)?;
            store = Some(claimed);
            Ok((config, rounds))
        })?;
        let mut trainer = agree(team, Trainer::new(&config.settings, &compute, server.precision))?;

        let done: Round = rounds.last().copied().unwrap_or_default();
        let load = |store: &Store| {
            if rounds.is_empty() {
                store.begin(&*trainer.model()?)?;
            } else {
                store.load_learner(&mut trainer.learner, done.steps)?;
            }
            let best = Model::open(store.0.path())?;
            if best.shape != config.settings.net {
                return Err(Error::file(
                    &store.0.path().join(Model::FILE),
                    "it is not of the size that config.json gives",
                ));
            }
            Ok((best.tensors.concat(), store.samples(&rounds)?))
        };
        let (weights, samples) =
            agree(team, store.as_ref().map(load).transpose())?.unwrap_or_default();
        let (best, mut replay) =
            (trainer.model_of(&team.gather(&weights)?.concat()), Replay::default());
        replay.extend(&team.gather(&samples)?.concat(), Replay::window(done.samples));

        let [in_flight] = totals(team, [(compute.threads() * compute.batch()) as u64])?;
        let path = store.as_ref().map(|it| it.0.path().into()).unwrap_or_default();
        let in_flight = in_flight as usize;
        let run =
            Self { path, config, rounds, server, compute, store, trainer, best, replay, in_flight };
        agree(team, run.write_report())?;
        Ok(run)
    }

    fn team(&self) -> &Team {
        &self.compute.team
    }

    pub fn done(&self) -> Round {
        self.rounds.last().copied().unwrap_or_default()
    }

    /// The games of the next round, its trial's too. None once the goal is reached, or the
    /// time left is too short for a round and it is not told that it `must_play`.
    pub fn next_games(&self, must_play: bool) -> Option<usize> {
        let (done, Goal { seconds, games }) = (self.done(), self.config.goal);
        // Rounds start short, as early nets improve fast, and each fills the batches.
        let waves = (done.games as usize / (8 * self.in_flight)).clamp(1, 4);
        let usual = (waves * self.in_flight).max(FEWEST_GAMES) * (GAMES_PER_TRIAL_GAME + 1)
            / GAMES_PER_TRIAL_GAME;
        let pace = match self.rounds[..] {
            [.., before, last] => {
                (last.games - before.games) as f64 / (last.seconds - before.seconds)
            }
            [only] => only.games as f64 / only.seconds,
            [] => f64::INFINITY,
        };
        let in_time = seconds.map_or(usize::MAX, |it| ((it - done.seconds) * pace) as usize);
        let wanted = games.map_or(usize::MAX, |it| it.saturating_sub(done.games) as usize);
        let in_time = in_time.max(if must_play { FEWEST_GAMES } else { 0 });
        (in_time >= FEWEST_GAMES && wanted > 0).then(|| usual.min(in_time).min(wanted))
    }

    /// Plays, trains, holds the trial and saves. False if it was stopped, which leaves the files as
    /// they were.
    pub fn play_round(&mut self, games: usize, observer: &mut dyn Observer) -> Result<bool> {
        let (began, mut round) = (Instant::now(), self.done());
        let place = (round.round << 32) ^ self.team().rank() as u64;
        let mut rng = fastrand::Rng::with_seed(
            self.config.settings.seed ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15),
        );
        let progress = self.config.goal.progress(&round);

        let pairs = games / (2 * (GAMES_PER_TRIAL_GAME + 1));
        let fixtures = self.fixtures(&self.best, games - 2 * pairs, &[Colour::Black], &mut rng);
        let Some(own) = self.play(&fixtures, &mut round, &mut rng, observer)? else {
            return Ok(false);
        };
        if self.replay.len() == 0 {
            return agree(
                self.team(),
                Err(Error::Failed("the games have given nothing to learn from".into())),
            );
        }
        let fresh = (own.samples.len() * games / (games - 2 * pairs), progress);
        let trained = self
            .trainer
            .train(&self.replay, fresh, &self.compute.team, &mut rng, || observer.should_stop());
        let Some(candidate) = trained? else { return Ok(false) };

        // Each opening is played with both colours, so that a lopsided one favours neither net.
        let fixtures =
            self.fixtures(&candidate.model, pairs, &[Colour::Black, Colour::White], &mut rng);
        let Some(trial) = self.play(&fixtures, &mut round, &mut rng, observer)? else {
            return Ok(false);
        };
        (round.trial, round.playoff) = (trial.score, None);
        if trial.score.wins == trial.score.losses {
            // On a small board the search hides all faults of a net, and no trial is ever won.
            let fixtures: Vec<_> =
                fixtures.into_iter().map(|it| Fixture { is_playoff: true, ..it }).collect();
            let Some(playoff) = self.play(&fixtures, &mut round.clone(), &mut rng, observer)?
            else {
                return Ok(false);
            };
            round.playoff = Some(playoff.score);
        }
        let decisive = round.playoff.unwrap_or(round.trial);
        round.promoted = decisive.wins > decisive.losses;
        if round.promoted {
            self.best = candidate.model;
            round.elo += trial.score.elo(0.0).elo;
        }
        [round.policy_loss, round.value_loss] = candidate.losses;
        (round.round, round.steps) = (round.round + 1, self.trainer.learner.steps());
        round.seconds += began.elapsed().as_secs_f64();
        // Every worker must plan the next round by the same clock.
        self.rounds.push(decide(self.team(), || Ok(round))?);
        agree(self.team(), self.save(&[own.samples, trial.samples].concat())).map(|()| true)
    }

    /// This worker's share of `openings`, each with `net` as each of `colours` against the best net.
    fn fixtures(
        &self,
        net: &Arc<Model>,
        openings: usize,
        colours: &[Colour],
        rng: &mut fastrand::Rng,
    ) -> Vec<Fixture> {
        let (size, mut fixtures) = (self.config.settings.size, Vec::new());
        let own = (self.team().rank()..openings).step_by(self.team().size()).len();
        while fixtures.len() < own * colours.len() {
            let start = Game::random(size, rng.usize(..=size.side()), rng).now();
            let fixture = |&first| Fixture {
                start,
                first,
                nets: [net.clone(), self.best.clone()],
                is_playoff: false,
            };
            fixtures.extend(colours.iter().filter(|_| !start.board.is_over()).map(fixture));
        }
        fixtures
    }

    /// Plays, adds the games of all workers to the replay buffer and to `round`, and returns them.
    fn play(
        &mut self,
        fixtures: &[Fixture],
        round: &mut Round,
        rng: &mut fastrand::Rng,
        observer: &mut dyn Observer,
    ) -> Result<Option<Harvest>> {
        let (began, computed, mut stopping) = (Instant::now(), self.server.computed(), 0);
        let play = SelfPlay {
            settings: &self.config.settings,
            compute: &self.compute,
            server: &self.server,
        };
        let played = play.play(fixtures, rng.u64(..), |is_busy| {
            let busy;
            [busy, stopping] =
                totals(self.team(), [is_busy.into(), observer.should_stop().into()])?;
            Ok(busy > 0 && stopping == 0)
        });
        let Harvest { samples, score } = agree(self.team(), played)?;
        if stopping > 0 {
            return Ok(None);
        }
        let samples = self.team().gather(&samples)?.concat();
        let [wins, draws, losses, evaluations] = totals(
            self.team(),
            [score.wins, score.draws, score.losses, self.server.computed() - computed],
        )?;
        let score = Score { wins, draws, losses };
        round.games += score.games();
        round.samples += samples.len() as u64;
        round.evaluations += evaluations;
        round.play_seconds += began.elapsed().as_secs_f64();
        self.replay.extend(&samples, Replay::window(round.samples));
        round.buffered = self.replay.len();
        Ok(Some(Harvest { samples, score }))
    }

    fn save(&self, samples: &[Sample]) -> Result<()> {
        if let Some(store) = &self.store {
            store.write_round(&self.rounds, samples, &self.trainer.learner, &self.best)?;
        }
        self.write_report()
    }

    fn write_report(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let html = report::html(
            &self.config.settings,
            &self.rounds,
            &self.describe_device(),
            self.team().size(),
        );
        store.0.write("report.html", |writer| writer.write_all(html.as_bytes()))
    }

    pub fn describe_device(&self) -> String {
        format!("{}, {:?}", self.trainer.learner.engine().describe(), self.server.precision)
    }
}

fn totals<const N: usize>(team: &Team, mut counts: [u64; N]) -> Result<[u64; N]> {
    team.sum(&mut counts)?;
    Ok(counts)
}

/// Takes the run's folder, and writes its goal there.
fn claim(options: &TrainOptions) -> Result<(Store, Config, Vec<Round>)> {
    let (store, mut config) = match &options.origin {
        Origin::Fresh(settings, out) => {
            let config = Config::new(settings.clone(), Goal { seconds: Some(3600.0), games: None });
            (Store(Folder::create(out.as_deref(), "othello")?), config)
        }
        Origin::Resumed(run) => {
            let config = Config::read(run)?;
            (Store(Folder::open(run)?), config)
        }
    };
    let rounds = store.rounds()?;
    if options.minutes.is_some() || options.games.is_some() {
        let done = rounds.last().copied().unwrap_or_default();
        let seconds = options.minutes.map(|minutes| done.seconds + 60.0 * minutes);
        config.goal =
            Goal { seconds, games: options.games.map(|it| it.saturating_add(done.games)) };
    }
    store.write_config(&config)?;
    Ok((store, config, rounds))
}
