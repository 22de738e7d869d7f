//! Arranges the many flags that `train`, `bench` and `plan` share, for each one's help.

use clap::Command;

const SECTIONS: &[(&str, &[&str])] = &[
    (
        "Model and data",
        &["model", "dataset", "init", "image_size", "augment", "seq_len", "no_shuffle"],
    ),
    ("Fine-tuning", &["freeze", "lora"]),
    ("The loss", &["label_smoothing", "class_weights"]),
    ("Tables", &["target", "task", "inputs", "ignore"]),
    ("Steps", &["epochs", "steps", "batch_size", "accumulate", "dropout", "seed"]),
    ("Validation", &["val_dataset", "val_fraction", "eval_every", "keep", "patience"]),
    ("The run", &["out", "resume", "checkpoint_every", "print_freq", "profile"]),
    (
        "Optimiser",
        &["optimizer", "lr", "wd", "momentum", "nesterov", "betas", "clip", "schedule", "warmup"],
    ),
    ("Hardware", &["device", "precision", "threads", "simulate_threads", "loaders", "memory"]),
    ("Workers", &["workers", "strategy", "transport", "timeout", "restarts"]),
    ("Less traffic, for another result", &["compress", "sync_every", "local_batch_norm"]),
];

/// They are accepted, so that a line of `train` can be timed as it is, and have no effect.
const ONLY_FOR_A_RUN: &[&str] = &[
    "epochs",
    "augment",
    "no_shuffle",
    "checkpoint_every",
    "print_freq",
    "loaders",
    "val_dataset",
    "val_fraction",
    "eval_every",
    "keep",
    "patience",
];

pub fn train(mut command: Command) -> Command {
    for &(heading, flags) in SECTIONS {
        for (place, &flag) in flags.iter().enumerate() {
            if command.get_arguments().any(|it| it.get_id() == flag) {
                command = command.mut_arg(flag, |it| it.help_heading(heading).display_order(place));
            }
        }
    }
    command
}

pub fn bench(command: Command) -> Command {
    let command = command.mut_arg("steps", |it| it.help("The steps to time [default: 10]"));
    train(hide(hide(command, ONLY_FOR_A_RUN), &["out"]))
}

pub fn plan(command: Command) -> Command {
    let command = command
        .mut_arg("out", |it| it.value_name("FILE").help("Write the strategy to this file"))
        .mut_arg("strategy", |it| it.help("Explain this strategy, and search for none"))
        .mut_arg("workers", |it| it.help("The workers to plan for [default: the cluster's, or 2]"));
    train(hide(hide(command, ONLY_FOR_A_RUN), &["steps", "profile"]))
}

fn hide(command: Command, flags: &[&str]) -> Command {
    flags.iter().fold(command, |command, flag| command.mut_arg(flag, |it| it.hide(true)))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use crate::cli::args::Cli;

    #[test]
    fn every_flag_of_train_has_a_heading() {
        let mut cli = Cli::command();
        cli.build();
        let flags = cli.find_subcommand("train").unwrap().get_arguments();
        let loose = flags.filter(|it| it.get_help_heading().is_none());
        let mut loose: Vec<_> = loose.map(|it| it.get_id().as_str()).collect();
        loose.sort_unstable();
        assert_eq!(loose, ["help", "json"]);
    }
}
