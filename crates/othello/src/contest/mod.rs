//! Matches and leagues. A match is a league of two.

mod archive;
mod options;
mod referee;
mod standings;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use self::archive::Archive;
pub use self::options::{Colours, ContestOptions, Entrant};
use self::referee::{Finished, Seat};
pub use self::standings::{LeagueResult, MatchResult, Rating, Standings};
use crate::openings::{self, Scales};
use crate::players::{Chance, GtpEngine, NboardEngine, NetPlayer, Player, Process, Spec};
use crate::rules::Game;
use crate::thinker::{Thinker, Thinkers};
use crate::{Error, Event, Observer, Result, Score};

const POLL: Duration = Duration::from_millis(100);

/// A game to be played.
#[derive(Clone, Copy)]
struct Pairing {
    /// Black and White, as indices of entrants.
    players: [usize; 2],
    opening: usize,
}

struct Contest<'a> {
    options: &'a ContestOptions,
    names: Vec<String>,
    nets: Vec<Option<Thinker>>,
    openings: Vec<Game>,
    pairings: Vec<Pairing>,
    next: AtomicUsize,
    stop: AtomicBool,
}

/// Lets every player play every other. If one fails, the rest is called off, and the standings say why.
pub fn contest(options: &ContestOptions, observer: &mut dyn Observer) -> Result<Standings> {
    let contest = Contest::new(options, observer)?;
    let mut archive = Archive::open(options.out.as_deref())?;
    let count = options.entrants.len();
    let (mut table, mut distinct) = (vec![vec![Score::default(); count]; count], HashSet::new());
    let (mut played, mut fault) = (0, None);

    let (sender, ended) = mpsc::channel();
    thread::scope(|scope| {
        for sender in vec![sender; contest.at_once()] {
            scope.spawn(|| contest.play_some(sender));
        }
        loop {
            match ended.recv_timeout(POLL) {
                Ok(Ok((players @ [black, white], Finished { record, lead }))) => {
                    if let Err(cause) = archive.add(&record) {
                        fault.get_or_insert(cause.to_string());
                    }
                    table[black][white].add(lead);
                    table[white][black].add(-lead);
                    distinct.insert((
                        players,
                        record.game.positions()[0],
                        record.game.moves().to_vec(),
                    ));
                    played += 1;
                    let [first, second] = [black.min(white), black.max(white)];
                    let (names, score) =
                        ([&*contest.names[first], &*contest.names[second]], table[first][second]);
                    observer.observe(Event::Game {
                        played,
                        total: contest.pairings.len(),
                        names,
                        score,
                    });
                }
                Ok(Err(cause)) => drop(fault.get_or_insert(cause)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if observer.should_stop() {
                fault.get_or_insert("interrupted".into());
            }
            contest.stop.store(fault.is_some(), Ordering::Relaxed);
        }
    });

    let fault = match fault {
        Some(fault) if played == 0 => return Err(Error::Failed(fault)),
        Some(fault) => Some(match archive.keep() {
            Ok(path) => format!("{fault}\nThe games that had ended are in {}.", path.display()),
            Err(cause) => format!("{fault}\nThe games that had ended are lost: {cause}"),
        }),
        None => None,
    };
    let starting = options.entrants.iter().map(|it| it.elo).collect();
    Ok(Standings { names: contest.names, starting, table, distinct_games: distinct.len(), fault })
}

impl<'a> Contest<'a> {
    fn new(options: &'a ContestOptions, observer: &mut dyn Observer) -> Result<Self> {
        options.check()?;
        let (mut thinkers, mut nets) =
            (Thinkers::new(&options.compute)?, Vec::<Option<Thinker>>::new());
        for entrant in &options.entrants {
            // Two of one net share its weights, its batches and its cache.
            let twin = options.entrants[..nets.len()].iter().position(|it| it.spec == entrant.spec);
            nets.push(match twin {
                Some(twin) => nets[twin].as_ref().map(|it| it.twin(1, None)),
                None => entrant.spec.model()?.map(|it| thinkers.start(it)).transpose()?,
            });
        }

        let uses = if options.colours == Colours::Alternate { 2 } else { 1 };
        let (wanted, moves) = (options.games.div_ceil(uses), options.opening_moves);
        let mut scales = options.balanced.then(Scales::default);
        let mut is_fit = |game: &Game| {
            scales.as_mut().is_none_or(|it| !observer.should_stop() && it.is_even(game))
        };
        let openings = match &options.openings {
            Some(path) => {
                let has_gtp = options.entrants.iter().any(|it| matches!(it.spec, Spec::Gtp(_)));
                let all = openings::from_file(path, moves, has_gtp)?;
                all.into_iter().filter(&mut is_fit).take(wanted).collect()
            }
            None => {
                let mut rng = fastrand::Rng::with_seed(options.seed);
                openings::random(options.size, moves, wanted, &mut rng, &mut is_fit)
            }
        };
        if observer.should_stop() {
            return Err(Error::Failed("interrupted".into()));
        } else if openings.is_empty() {
            let cause =
                "no opening is fit to play; give other --opening-moves, or leave out --balanced";
            return Err(Error::Failed(cause.into()));
        }
        let (count, mut pairings) = (options.entrants.len(), Vec::new());
        for (first, second) in (0..count).flat_map(|a| (a + 1..count).map(move |b| (a, b))) {
            pairings.extend((0..options.games).map(|game| {
                let first_is_white = options.colours == Colours::White || game % uses == 1;
                let players = if first_is_white { [second, first] } else { [first, second] };
                Pairing { players, opening: game / uses % openings.len() }
            }));
        }
        let (next, stop) = Default::default();
        Ok(Self { options, names: options.names(), nets, openings, pairings, next, stop })
    }

    /// The games that are played at once.
    fn at_once(&self) -> usize {
        self.options.parallel().min(self.pairings.len())
    }

    /// Plays games until there are none left. Programs stay running from one game of theirs to the next.
    fn play_some(&self, ended: Sender<Result<([usize; 2], Finished), String>>) {
        let mut seated: Vec<(usize, Box<dyn Player>)> = Vec::new();
        let mut play_next = || {
            let number = self.next.fetch_add(1, Ordering::Relaxed);
            let Some(&Pairing { players, opening }) = self.pairings.get(number) else {
                return Ok(None);
            };
            // Nets and chance start anew, so that a game does not depend on which thread plays it.
            seated.retain(|(it, _)| {
                players.contains(it) && self.options.entrants[*it].spec.is_a_program()
            });
            for index in players {
                if seated.iter().all(|it| it.0 != index) {
                    let player = self
                        .summon(index, number)
                        .map_err(|cause| format!("{} {cause}", self.names[index]))?;
                    seated.push((index, player));
                }
            }
            seated.sort_by_key(|it| it.0 != players[0]);
            let both: &mut [_; 2] = (&mut seated[..]).try_into().expect("two are seated");
            let seats = both.each_mut().map(|(index, player)| {
                let Entrant { elo, minutes, .. } = self.options.entrants[*index];
                let time = minutes.map(|it| Duration::from_secs_f64(60.0 * it));
                Seat { name: &self.names[*index], player: &mut **player, elo, time }
            });
            Ok(referee::play(&self.openings[opening], seats, &self.stop)?.map(|it| (players, it)))
        };
        while let Some(result) = play_next().transpose() {
            let has_failed = result.is_err();
            if ended.send(result).is_err() || has_failed {
                break;
            }
        }
    }

    fn summon(&self, index: usize, game: usize) -> Result<Box<dyn Player>, String> {
        let entrant = &self.options.entrants[index];
        let start =
            |command| Process::start(command, entrant.directory.as_deref(), self.options.timeout);
        Ok(match (&entrant.spec, &self.nets[index]) {
            (_, Some(thinker)) => {
                let threads = (self.options.compute.threads() / self.at_once()).max(1);
                Box::new(NetPlayer(thinker.twin(threads, None), entrant.strength))
            }
            (Spec::Gtp(command), _) => Box::new(GtpEngine::new(start(command)?, &self.stop)?),
            (Spec::Nboard(depth, command), _) => {
                Box::new(NboardEngine::new(start(command)?, *depth, &self.stop)?)
            }
            _ => Box::new(Chance(fastrand::Rng::with_seed(
                self.options.seed ^ ((game as u64 + 1) << 16 | index as u64),
            ))),
        })
    }
}
