//! From flags to calls of the library.

use super::{Eval, Generate, GenerateFlags, InferenceFlags, Predict, Train};
use crate::Result;
use crate::cli::supervisor;
use crate::jobs::{
    self, Chat, Evaluation, GenerateOptions, Generation, InferenceOptions, Monitor, Predictions,
    ResumeOptions, Summary, Team,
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
        (options.all_probabilities, options.out) = (self.probabilities, self.out);
        jobs::predict(self.run, &self.files, &options, monitor)
    }
}

impl Generate {
    pub fn run(self, monitor: &mut dyn Monitor) -> Result<Generation> {
        jobs::generate(self.run, &self.prompt.unwrap_or_default(), &self.flags.into(), monitor)
    }

    pub fn is_conversation(&self) -> bool {
        self.flags.chat && self.prompt.is_none()
    }

    /// What a terminal shows before the text.
    pub fn opening(&self) -> String {
        self.prompt.clone().filter(|_| !self.flags.chat).unwrap_or_default()
    }

    pub fn chat(self, monitor: &mut dyn Monitor) -> Result<Chat> {
        Chat::open(self.run, &self.flags.into(), monitor)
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
        options.chat = flags.chat;
        options.system = flags.system;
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
