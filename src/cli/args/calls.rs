//! From flags to calls of the library, for the command line and for a host alike.

use super::{Eval, Generate, GenerateFlags, InferenceFlags, Predict, Train, TrainFlags};
use crate::Result;
use crate::cli::supervisor;
use crate::jobs::{
    self, Evaluation, GenerateOptions, Generation, InferenceOptions, Monitor, Predictions,
    ResumeOptions, Summary, Team, TrainOptions,
};

impl Train {
    pub fn run(self, team: &Team, monitor: &mut dyn Monitor) -> Result<Summary> {
        // A fault may have come before the run had its config.
        let restarted = supervisor::restarted_run();
        let begun = restarted.clone().filter(|run| run.join("config.json").exists());
        if let Some(run) = self.resume.or(begun) {
            let mut options = ResumeOptions::from(self.flags);
            options.team = team.clone();
            // A new search could choose otherwise, and so round otherwise.
            options.strategy.take_if(|_| restarted.is_some());
            return jobs::resume(run, &options, monitor);
        }
        let mut options = self.flags.options(team);
        options.out = restarted.or(options.out);
        jobs::train(&options, monitor)
    }
}

impl Eval {
    pub fn run(self, team: &Team, monitor: &mut dyn Monitor) -> Result<Evaluation> {
        let mut options = InferenceOptions::from(self.flags);
        (options.team, options.all) = (team.clone(), self.all);
        jobs::evaluate(self.run, self.dataset.as_deref(), &options, monitor)
    }
}

impl Predict {
    pub fn run(self, monitor: &mut dyn Monitor) -> Result<Predictions> {
        let mut options = InferenceOptions::from(self.flags);
        options.all_probabilities = self.probabilities;
        jobs::predict(self.run, &self.files, &options, monitor)
    }
}

impl Generate {
    pub fn run(self, monitor: &mut dyn Monitor) -> Result<Generation> {
        jobs::generate(self.run, &self.prompt, &self.flags.into(), monitor)
    }
}

impl TrainFlags {
    pub fn options(self, team: &Team) -> TrainOptions {
        let (mut options, settings) = (TrainOptions::default(), self.settings);
        options.team = team.clone();
        options.dataset = self.dataset;
        options.val_dataset = self.val_dataset;
        options.val_fraction = settings.val_fraction;
        options.checkpoint_every = self.checkpoint_every;
        options.threads = self.threads;
        options.loaders = self.loaders;
        options.profile = self.profile;
        options.strategy = self.strategy;
        options.device = self.device.unwrap_or_default();
        options.model = settings.model;
        options.init = settings.init;
        options.out = settings.out;
        options.eval_every = settings.eval_every;
        options.keep = settings.keep;
        options.patience = settings.patience;
        options.epochs = settings.epochs;
        options.steps = settings.steps;
        options.batch_size = settings.batch_size;
        options.accumulate = settings.accumulate;
        options.optimizer = settings.optimizer;
        options.learning_rate = settings.lr;
        options.weight_decay = settings.wd;
        options.momentum = settings.momentum;
        options.nesterov = settings.nesterov;
        options.betas = settings.betas;
        options.clip = settings.clip;
        options.schedule = settings.schedule;
        options.warmup = settings.warmup;
        options.dropout = settings.dropout;
        options.augment = settings.augment;
        options.image_size = settings.image_size;
        options.seq_len = settings.seq_len;
        options.target = settings.target;
        options.task = settings.task;
        options.inputs = settings.inputs;
        options.ignore = settings.ignore;
        options.seed = settings.seed.unwrap_or_default();
        options.no_shuffle = settings.no_shuffle;
        options.print_freq = settings.print_freq;
        options.precision = settings.precision.unwrap_or_default();
        options.compress = settings.compress.unwrap_or_default();
        options.sync_every = settings.sync_every;
        options.local_batch_norm = settings.local_batch_norm;
        options
    }
}

impl From<TrainFlags> for ResumeOptions {
    fn from(flags: TrainFlags) -> Self {
        let mut options = Self::default();
        options.dataset = flags.dataset;
        options.val_dataset = flags.val_dataset;
        options.checkpoint_every = flags.checkpoint_every;
        options.threads = flags.threads;
        options.loaders = flags.loaders;
        options.profile = flags.profile;
        options.strategy = flags.strategy;
        options.device = flags.device;
        options
    }
}

impl From<InferenceFlags> for InferenceOptions {
    fn from(flags: InferenceFlags) -> Self {
        let mut options = Self::default();
        options.batch_size = flags.batch_size;
        options.precision = flags.precision;
        options.seq_len = flags.seq_len;
        options.device = flags.device.unwrap_or_default();
        options.threads = flags.threads;
        options
    }
}

impl From<GenerateFlags> for GenerateOptions {
    fn from(flags: GenerateFlags) -> Self {
        let mut options = Self::default();
        options.max_tokens = flags.max_tokens;
        options.temperature = flags.temperature;
        options.top_k = flags.top_k;
        options.top_p = flags.top_p;
        options.seed = flags.seed;
        options.precision = flags.precision.unwrap_or_default();
        options.threads = flags.threads;
        options.device = flags.device.unwrap_or_default();
        options
    }
}
