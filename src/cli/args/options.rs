//! From flags to the library's options.

use crate::jobs::{GenerateOptions, InferenceOptions, ResumeOptions, TrainOptions};

use super::{GenerateFlags, InferenceFlags, TrainFlags};

impl From<TrainFlags> for TrainOptions {
    fn from(flags: TrainFlags) -> Self {
        let (mut options, settings) = (Self::default(), flags.settings);
        options.dataset = flags.dataset;
        options.checkpoint_every = flags.checkpoint_every;
        options.loaders = flags.loaders;
        options.profile = flags.profile;
        options.strategy = flags.strategy;
        options.device = flags.device.unwrap_or_default();
        options.model = settings.model;
        options.init = settings.init;
        options.out = settings.out;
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
        options.seed = settings.seed.unwrap_or_default();
        options.no_shuffle = settings.no_shuffle;
        options.print_freq = settings.print_freq;
        options.precision = settings.precision.unwrap_or_default();
        options.threads = settings.threads;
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
        options.checkpoint_every = flags.checkpoint_every;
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
