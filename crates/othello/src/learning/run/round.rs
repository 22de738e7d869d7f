//! One round: practice, training, the trial and the league's games. The last has the closing games too.

use std::path::Path;
use std::time::Instant;

use super::{Run, totals};
use crate::learning::ladder::{Ladder, Rated, games_of};
use crate::learning::recipe::Recipe;
use crate::learning::selfplay::{Fixture, Harvest, Purpose, SelfPlay};
use crate::learning::settings::Round;
use crate::library::{agree, decide};
use crate::model::Model;
use crate::rules::{Colour, Game};
use crate::{Error, Event, Observer, Result, Score, openings};

/// One in so many of a round's games is of its trial. The league has half as many.
const PER_TRIAL_GAME: usize = 6;

/// What the parts of a round share.
struct Playing<'a> {
    round: Round,
    /// This worker's own, and one that all have alike.
    rng: fastrand::Rng,
    common_rng: fastrand::Rng,
    /// What it has given to learn from.
    samples: Vec<u8>,
    observer: &'a mut dyn Observer,
}

impl Run {
    /// Plays, trains, holds the trial, plays the league's games and saves. It fails with
    /// [`Error::Interrupted`] if it is stopped, which leaves the files as they were.
    pub fn play_round(&mut self, games: usize, observer: &mut dyn Observer) -> Result<()> {
        let (began, round) = (Instant::now(), self.done());
        let seconds_before = round.seconds;
        let rng = |worker: u64| {
            let place = ((round.round << 32) ^ worker).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            fastrand::Rng::with_seed(self.config.settings.seed ^ place)
        };
        let (rng, common_rng) = (rng(self.team().rank() as u64), rng(u32::MAX.into()));
        let progress = self.learning_goal(&self.rounds).progress(&round);
        let now = &mut Playing { round, rng, common_rng, samples: Vec::new(), observer };

        // Each opening is played with both colours, so that a lopsided one favours neither net.
        let trial_pairs = games / PER_TRIAL_GAME / 2;
        let league_pairs = trial_pairs.div_ceil(2);
        let (own_games, seen) = (games - 2 * (trial_pairs + league_pairs), now.round.samples);
        self.practise(own_games, now)?;
        if self.replay.len() == 0 {
            let cause = "the games have given nothing to learn from";
            return agree(self.team(), Err(Error::Failed(cause.into())));
        }
        let fresh = (now.round.samples - seen) as usize * (own_games + 2 * trial_pairs) / own_games;
        let should_stop = || now.observer.should_stop();
        let candidate = self.trainer.train(
            &self.replay,
            (fresh, progress),
            &self.compute.team,
            &mut now.rng,
            should_stop,
        )?;
        (now.round.policy_loss, now.round.value_loss) =
            (candidate.policy_loss, candidate.value_loss);
        (now.round.round, now.round.steps) = (now.round.round + 1, self.trainer.learner.steps());

        self.hold_trial(candidate.model, trial_pairs, now)?;
        self.play_league(league_pairs, now)?;
        // Every worker must plan the next round by the same clock.
        let clock =
            |run: &Self| decide(run.team(), || Ok(seconds_before + began.elapsed().as_secs_f64()));
        now.round.seconds = clock(self)?;
        if self.games_after(&self.rounds_with(&now.round), false).is_none() {
            self.play_closing_games(now)?;
            now.round.seconds = clock(self)?;
        }
        now.round.elo = Ladder::after(&self.rounds_with(&now.round)).gain().elo.elo;
        self.rounds.push(decide(self.team(), || Ok(now.round.clone()))?);
        let saved = self.save(&now.samples);
        agree(self.team(), saved)
    }

    /// The best net plays itself, from random openings of any length.
    fn practise(&mut self, games: usize, now: &mut Playing<'_>) -> Result<()> {
        let (size, team) = (self.config.settings.size, self.team());
        let longest = Recipe::of(self.config.settings.net).longest_opening * size.side() / 8;
        let starts = std::iter::repeat_with(|| {
            let length = now.rng.usize(..=longest);
            Game::random(size, length, &mut now.rng).now()
        });
        let own = (team.rank()..games).step_by(team.size()).len();
        let fixture = |start| Fixture { start, first: Colour::Black };
        let fixtures: Vec<_> =
            starts.filter(|it| !it.board.is_over()).take(own).map(fixture).collect();
        let best = self.best.clone();
        self.play([&best, &best], Purpose::Practice, &fixtures, now).map(drop)
    }

    /// `candidate` replaces the best net if it beats it.
    fn hold_trial(&mut self, candidate: Model, pairs: usize, now: &mut Playing<'_>) -> Result<()> {
        let openings = self.openings(Purpose::Trial, pairs, &mut now.common_rng);
        let (fixtures, best) =
            (self.fixtures(openings.iter().cycle().take(pairs)), self.best.clone());
        let trial = self.play([&candidate, &best], Purpose::Trial, &fixtures, now)?;
        // On a small board the search hides all faults of a net, and no trial is ever won.
        let playoff = (trial.wins == trial.losses)
            .then(|| self.play([&candidate, &best], Purpose::Playoff, &fixtures, now))
            .transpose()?;
        let decisive = playoff.unwrap_or(trial);
        (now.round.trial, now.round.playoff) = (trial, playoff);
        now.round.promoted = decisive.wins > decisive.losses;
        if now.round.promoted {
            self.best = candidate;
        }
        Ok(())
    }

    fn rounds_with(&self, round: &Round) -> Vec<Round> {
        [&self.rounds[..], std::slice::from_ref(round)].concat()
    }

    /// Plays the games that rate the run.
    fn play_league(&mut self, pairs: usize, now: &mut Playing<'_>) -> Result<()> {
        // Whether the best net is saved depends on the games that the round ends with.
        let games = now.round.games + 2 * pairs as u64;
        now.round.league = Some(Vec::new());
        let ladder = Ladder::after(&self.rounds_with(&Round { games, ..now.round.clone() }));
        if ladder.saves_the_best() {
            self.saved.entry(ladder.best).or_insert_with(|| self.best.to_bytes());
        }
        let pairings = ladder.pairings(pairs, self.team().size(), |it| self.saved.contains_key(it));
        self.play_rated(&ladder, pairings, now)?;
        // There may be nobody to play, or on a small board no new opening.
        self.practise((games - now.round.games) as usize, now)
    }

    /// They come on top of the games that the run was asked for.
    fn play_closing_games(&mut self, now: &mut Playing<'_>) -> Result<()> {
        let (ladder, games) = (Ladder::after(&self.rounds_with(&now.round)), now.round.games);
        let pairings = ladder.closing_pairings(|it| self.saved.contains_key(it));
        let count = games_of(&pairings);
        if count > 0 {
            now.observer
                .observe(Event::Notice(&format!("playing {count} closing games to rate the run")));
        }
        self.play_rated(&ladder, pairings, now)?;
        now.round.games = games;
        Ok(())
    }

    /// Has each pair play so many more openings, and adds its score to the round's league.
    fn play_rated(
        &mut self,
        ladder: &Ladder,
        pairings: Vec<([u64; 2], usize)>,
        now: &mut Playing<'_>,
    ) -> Result<()> {
        for (pair @ [net, opponent], count) in pairings {
            let model = |round: u64| match round == ladder.best {
                true => Ok(self.best.clone()),
                false => Model::parse(&self.saved[&round], Path::new("a saved net")),
            };
            let nets = [&model(net)?, &model(opponent)?];
            // Two nets would play an opening as they did before, so they go on down one list.
            let played = ladder.played(pair);
            let seed = self.config.settings.seed ^ net.rotate_left(32) ^ opponent;
            let openings =
                self.openings(Purpose::Rating, played + count, &mut fastrand::Rng::with_seed(seed));
            let fixtures = self.fixtures(openings.iter().skip(played));
            let score = self.play(nets, Purpose::Rating, &fixtures, now)?;
            now.round.league.get_or_insert_default().push(Rated { net, opponent, score });
        }
        Ok(())
    }

    /// Up to `count`, as a match has them. Trials and the league have half of all openings each, or
    /// a rated game could repeat one that has decided a trial.
    fn openings(&self, purpose: Purpose, count: usize, rng: &mut fastrand::Rng) -> Vec<Game> {
        let is_own = |it: &Game| openings::is_in_first_half(it) == (purpose == Purpose::Trial);
        openings::random(self.config.settings.size, None, count, rng, is_own)
    }

    /// This worker's share of `openings`, each with both colours.
    fn fixtures<'a>(&self, openings: impl Iterator<Item = &'a Game>) -> Vec<Fixture> {
        let own = openings.skip(self.team().rank()).step_by(self.team().size());
        let both = |it: &Game| {
            [Colour::Black, Colour::White].map(|first| Fixture { start: it.now(), first })
        };
        own.flat_map(both).collect()
    }

    /// Plays, and adds the games of all workers to the round and to the replay buffer. Gives the first
    /// net's score.
    fn play(
        &mut self,
        nets: [&Model; 2],
        purpose: Purpose,
        fixtures: &[Fixture],
        now: &mut Playing<'_>,
    ) -> Result<Score> {
        let (began, team, mut stopping) = (Instant::now(), &self.compute.team, 0);
        let (settings, compute, server) =
            (&self.config.settings, &self.compute, self.server.as_ref());
        let play = SelfPlay { settings, compute, server, nets, purpose };
        let played = play.play(fixtures, now.rng.u64(..), |is_busy| {
            let busy;
            [busy, stopping] = totals(team, [is_busy.into(), now.observer.should_stop().into()])?;
            Ok(busy > 0 && stopping == 0)
        });
        let Harvest { samples, score, evaluations } = agree(team, played)?;
        if stopping > 0 {
            return Err(Error::Interrupted);
        }
        let [wins, draws, losses, evaluations] =
            totals(team, [score.wins, score.draws, score.losses, evaluations])?;
        let (score, samples) = (Score { wins, draws, losses }, team.gather(&samples)?.concat());
        let round = &mut now.round;
        round.games += if purpose == Purpose::Playoff { 0 } else { score.games() };
        round.samples += (samples.len() / Recipe::of(settings.net).sample_bytes) as u64;
        round.evaluations += evaluations;
        round.play_seconds += began.elapsed().as_secs_f64();
        self.replay.extend(&samples, round.samples);
        round.buffered = self.replay.len();
        now.samples.extend(samples);
        Ok(score)
    }
}
