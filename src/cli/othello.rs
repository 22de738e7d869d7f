//! Runs the Othello commands, and shows their progress and results.

use std::error::Error;
use std::io;

use crate::jobs::Team;
use shardwise_learner::units::{count, duration, percent, shell_word};
use shardwise_othello::{
    self as othello, Compute, ContestOptions, Elo, Event, Games, LeagueResult, MatchResult,
    Observer, Origin, Rating, Score, ServeOptions, Site, Solutions, Standings, Summary,
    TrainOptions,
};

use crate::cli::args::othello::{LearnFlags, OthelloCommand};
use crate::cli::console::Console;
use crate::cli::{print, signals, supervisor};

pub fn run(
    command: OthelloCommand,
    json: bool,
    team: &Team,
    console: &mut Console,
) -> Result<(), Box<dyn Error>> {
    match command {
        OthelloCommand::Train(flags) => {
            let summary = othello::train(&train_options(flags, team)?, console)?;
            match summary.stopped_after {
                None => print(&summary, json, show_summary, console),
                Some(_) if team.rank() > 0 => Err(crate::Error::Interrupted.into()),
                Some(round) => Err(format!(
                    "interrupted\nThe run is kept as of round {round}. You can go on with:\n  \
                     shardwise othello train --resume {}",
                    shell_word(&summary.out)
                )
                .into()),
            }
        }
        OthelloCommand::Match { first, second, flags } => {
            let standings = contest(&flags.options(vec![first, second])?, console)?;
            print(&standings.of_match(), json, show_match, console)?;
            standings.fault.map_or(Ok(()), |fault| Err(fault.into()))
        }
        OthelloCommand::League { players, flags } => {
            let standings = contest(&flags.options(players)?, console)?;
            print(&standings.of_league(), json, show_league, console)?;
            standings.fault.map_or(Ok(()), |fault| Err(fault.into()))
        }
        OthelloCommand::Solve { file, threads } => {
            print(&othello::solve(&file, threads)?, json, show_solutions, console)
        }
        OthelloCommand::Replay { file, out } => {
            print(&othello::replay(&file, out.as_deref())?, json, show_games, console)
        }
        OthelloCommand::Gtp(flags) => {
            Ok(othello::gtp(&flags.into(), io::stdin().lock(), io::stdout())?)
        }
        OthelloCommand::Nboard(flags) => {
            Ok(othello::nboard(&flags.into(), io::stdin(), io::stdout())?)
        }
        OthelloCommand::Serve { port, host, max_seconds: seconds, max_games: games, engine } => {
            let site =
                Site::open(ServeOptions { engine: engine.into(), host, port, seconds, games })?;
            let url = format!("http://{}/", site.address);
            console.say(format_args!("play at {url}"));
            print(&serde_json::json!({ "url": url }), json, |_| String::new(), console)?;
            site.run()
        }
    }
}

fn contest(options: &ContestOptions, console: &mut Console) -> crate::Result<Standings> {
    console.catch_interrupts();
    let standings = othello::contest(options, console)?;
    let (distinct, games) = (standings.distinct_games, standings.games());
    if distinct < games {
        console.say(format_args!(
            "note: only {distinct} of the {games} games differ, and only those narrow the interval; use more openings"
        ));
    }
    Ok(standings)
}

fn train_options(flags: LearnFlags, team: &Team) -> crate::Result<TrainOptions> {
    let LearnFlags { minutes, games, resume, compute, settings, .. } = flags;
    let compute = Compute { team: team.clone(), ..compute.into() };
    let origin = match (supervisor::restarted_run(), resume) {
        // The run has stored its goal, which the flags would move further away.
        (Some(run), _) => {
            return Ok(TrainOptions {
                origin: Origin::Resumed(run),
                minutes: None,
                games: None,
                compute,
            });
        }
        (None, Some(run)) => Origin::Resumed(run),
        (None, None) => Origin::Fresh(settings.settings()?, settings.out),
    };
    Ok(TrainOptions { origin, minutes, games, compute })
}

fn show_summary(summary: &Summary) -> String {
    format!(
        "{} games and {} steps in {}, at {} evaluations/s in self-play\nthe best net is in {}, and has {} over {}\n",
        count(summary.games),
        count(summary.steps),
        duration(summary.seconds),
        count(summary.evaluations_per_second as u64),
        summary.out.display(),
        show_elo(summary.gain.elo),
        summary.gain.baseline(),
    )
}

fn show_rating(Rating { score, elo, .. }: &Rating) -> String {
    let share = if score.games() > 0 { percent(score.share()) } else { "no games".into() };
    format!("{} ({share}), {}", show_score(*score), show_elo(*elo))
}

fn show_elo(Elo { elo, elo_low, elo_high }: Elo) -> String {
    format!("Elo {elo:.0} (95%: {elo_low:.0} to {elo_high:.0})")
}

fn show_match(MatchResult { rating, opponent, .. }: &MatchResult) -> String {
    format!("{} against {opponent}\n{}\n", rating.player, show_rating(rating))
}

fn show_league(LeagueResult { ratings, .. }: &LeagueResult) -> String {
    let width = ratings.iter().map(|it| it.player.chars().count()).max().unwrap_or(0);
    ratings.iter().map(|it| format!("{:width$}  {}\n", it.player, show_rating(it))).collect()
}

fn show_solutions(Solutions { positions }: &Solutions) -> String {
    let rows = positions.iter().map(|it| {
        format!(
            "{:4}  {:7}  {:>4}  {:+5}  {:7.3}\n",
            it.line, it.empties, it.r#move, it.score, it.seconds
        )
    });
    format!("line  empties  move  score  seconds\n{}", rows.collect::<String>())
}

fn show_games(Games { games }: &Games) -> String {
    let rows = games.iter().map(|game| {
        let score = game.score.map_or("unfinished".into(), |score| format!("{score:+}"));
        format!("{} against {}: {score}  {}\n", game.black, game.white, game.moves)
    });
    rows.collect()
}

impl Observer for Console {
    fn observe(&mut self, event: Event<'_>) {
        if let Event::Started { .. } = event {
            self.catch_interrupts();
        }
        match event {
            _ if self.rank > 0 => {}
            Event::Started { run, settings, device, done } => {
                supervisor::report(Some(run));
                let (size, net) = (settings.size, settings.net);
                let resumed = if done.round > 0 {
                    format!(", after round {}", done.round)
                } else {
                    String::new()
                };
                self.say(format_args!(
                    "game      Othello on {size}×{size}, {} simulations a move\nnet       {net}\ndevice    {device}\nrun       {}{resumed}",
                    settings.simulations, run.display()
                ));
            }
            Event::Notice(text) => self.say(format_args!("note: {text}")),
            Event::Round(round) => {
                supervisor::report(None);
                self.say(format_args!(
                    "round {}  {}  {} games{}  value loss {:.3}  trial {}  Elo {:.0}",
                    round.round,
                    duration(round.seconds),
                    count(round.games),
                    round
                        .policy_loss
                        .map(|it| format!("  policy loss {it:.3}"))
                        .unwrap_or_default(),
                    round.value_loss,
                    show_score(round.trial)
                        + &round
                            .playoff
                            .map(|it| format!(", playoff {}", show_score(it)))
                            .unwrap_or_default(),
                    round.elo,
                ));
            }
            Event::Game { played, total, names: [first, second], score } => {
                self.count(
                    played as u64,
                    total as u64,
                    format!("{first}  {}  {second}", show_score(score)),
                );
            }
        }
    }

    fn should_stop(&mut self) -> bool {
        signals::interrupted()
    }
}

fn show_score(score: Score) -> String {
    format!("+{} ={} -{}", score.wins, score.draws, score.losses)
}
