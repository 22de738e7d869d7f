//! A run in progress, and its rounds.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::config::Config;
use super::episode::Fixture;
use super::gain::Gain;
use super::replay::Replay;
use super::report;
use super::sample::Sample;
use super::selfplay::{Harvest, SelfPlay};
use super::settings::{Goal, Origin, Round, TrainOptions};
use super::store::{RunState, Store};
use super::trainer::Trainer;
use crate::library::{Team, agree, decide};
use crate::net::{Compute, Model, Server};
use crate::rules::{Colour, Game};
use crate::{Error, Observer, Result, Score};

/// A round's games of self-play, for each game of its trial.
const GAMES_PER_TRIAL_GAME: usize = 4;
/// The same with all its games: as many as the trial has are rated.
const ALL_PER_TRIAL_GAME: usize = GAMES_PER_TRIAL_GAME + 2;
/// With fewer games in a round, its trial would promote by luck.
const FEWEST_GAMES: usize = 64;

pub(super) struct Run {
    pub config: Config,
    pub rounds: Vec<Round>,
    /// Why the newest checkpoint was passed over, if it was.
    pub damage: Option<String>,
    /// The goal that was last set.
    last_goal: Goal,
    server: Server,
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
        let state = decide(team, || {
            let (claimed, state) = claim(options)?;
            store = Some(claimed);
            Ok(state)
        })?;
        let settings = &state.config.settings;
        let mut trainer = agree(team, Trainer::new(settings, &compute, server.precision))?;

        let loaded = store.as_mut().map(|store| store.load(&state, &mut trainer)).transpose();
        let (weights, samples) = agree(team, loaded)?
            .map(|(best, samples)| (best.tensors.concat(), samples))
            .unwrap_or_default();
        let RunState { config, rounds, damage, last_goal } = state;
        let done: Round = rounds.last().copied().unwrap_or_default();
        let (best, mut replay) =
            (trainer.model_of(&team.gather(&weights)?.concat()), Replay::default());
        replay.extend(&team.gather(&samples)?.concat(), Replay::window(done.samples));

        let [in_flight] = totals(team, [(compute.threads() * compute.batch()) as u64])?;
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
            replay,
            in_flight: in_flight as usize,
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
        self.rounds.last().copied().unwrap_or_default()
    }

    /// The games of the next round, its trial's too. None once the goal is reached, or the
    /// time left is too short for a round and it is not told that it `must_play`.
    pub fn next_games(&self, must_play: bool) -> Option<usize> {
        let (done, Goal { seconds, games }) = (self.done(), self.config.goal);
        // Rounds start short, as early nets improve fast, and each fills the batches.
        let waves = (done.games as usize / (8 * self.in_flight)).clamp(1, 4);
        let usual =
            (waves * self.in_flight).max(FEWEST_GAMES) * ALL_PER_TRIAL_GAME / GAMES_PER_TRIAL_GAME;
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

        let pairs = games / (2 * ALL_PER_TRIAL_GAME);
        let own_games = games - 4 * pairs;
        let fixtures = self.fixtures(&self.best, own_games, &[Colour::Black], &mut rng);
        let Some(own) = self.play(&fixtures, &mut round, &mut rng, observer)? else {
            return Ok(false);
        };
        if self.replay.len() == 0 {
            return agree(
                self.team(),
                Err(Error::Failed("the games have given nothing to learn from".into())),
            );
        }
        let fresh = (own.samples.len() * games / own_games, progress);
        let trained = self
            .trainer
            .train(&self.replay, fresh, &self.compute.team, &mut rng, || observer.should_stop());
        let Some(candidate) = trained? else { return Ok(false) };

        // Each opening is played with both colours, so that a lopsided one favours neither net.
        let mut draw =
            || self.fixtures(&candidate.model, pairs, &[Colour::Black, Colour::White], &mut rng);
        let fixtures = draw();
        let rated = draw().into_iter().map(|it| Fixture { is_rated: true, ..it });
        let both: Vec<_> = fixtures.iter().cloned().chain(rated).collect();
        let Some(trial) = self.play(&both, &mut round, &mut rng, observer)? else {
            return Ok(false);
        };
        (round.trial, round.rated, round.playoff) = (trial.score, Some(trial.rated), None);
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
        }
        [round.policy_loss, round.value_loss] = candidate.losses;
        (round.round, round.steps) = (round.round + 1, self.trainer.learner.steps());
        round.elo = Gain::of(&[&self.rounds[..], &[round]].concat()).elo.elo;
        round.seconds += began.elapsed().as_secs_f64();
        // Every worker must plan the next round by the same clock.
        self.rounds.push(decide(self.team(), || Ok(round))?);
        let saved = self.save(&[own.samples, trial.samples].concat());
        agree(self.team(), saved).map(|()| true)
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
                is_rated: false,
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
        let Harvest { samples, score, rated } = agree(self.team(), played)?;
        if stopping > 0 {
            return Ok(None);
        }
        let samples = self.team().gather(&samples)?.concat();
        let (score, rated) = (total_score(self.team(), score)?, total_score(self.team(), rated)?);
        let [evaluations] = totals(self.team(), [self.server.computed() - computed])?;
        round.games += score.games() + rated.games();
        round.samples += samples.len() as u64;
        round.evaluations += evaluations;
        round.play_seconds += began.elapsed().as_secs_f64();
        self.replay.extend(&samples, Replay::window(round.samples));
        round.buffered = self.replay.len();
        Ok(Some(Harvest { samples, score, rated }))
    }

    fn save(&mut self, samples: &[Sample]) -> Result<()> {
        let Self { store: Some(store), config, rounds, trainer, best, .. } = self else {
            return Ok(());
        };
        store.save_round(config, rounds, samples, &trainer.learner, best)?;
        self.publish()
    }

    fn publish(&mut self) -> Result<()> {
        let (device, workers) = (self.describe_device(), self.team().size());
        let Some(store) = &mut self.store else { return Ok(()) };
        let html = report::html(&self.config.settings, &self.rounds, &device, workers);
        store.publish(&self.best, &html)
    }

    pub fn describe_device(&self) -> String {
        format!("{}, {:?}", self.trainer.learner.engine().describe(), self.server.precision)
    }
}

fn totals<const N: usize>(team: &Team, mut counts: [u64; N]) -> Result<[u64; N]> {
    team.sum(&mut counts)?;
    Ok(counts)
}

fn total_score(team: &Team, own: Score) -> Result<Score> {
    let [wins, draws, losses] = totals(team, [own.wins, own.draws, own.losses])?;
    Ok(Score { wins, draws, losses })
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
