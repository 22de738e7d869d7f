//! Conversations and documents, as the jobs see them. A sample is a row, into which several are packed.

use std::path::Path;

use shardwise_data::images::Augmentation;
use shardwise_data::spelling::SEQ_LEN;
use shardwise_data::text::{PackedLoader, Packing, Samples, Tokenizer};
use shardwise_data::{LoaderOptions, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::examples::{Examples, LONGEST};
use super::{OF_SAMPLES, TextModel, defaults};
use crate::report::Findings;
use crate::run::Origin;
use crate::task::{
    Batch, Batches, DataSource, Defaults, INPUTS, Model, POSITIONS, Purpose, Reader, Request,
    Score, TARGETS, Task, TaskData, Trained, has_extension, split,
};
use crate::{Error, Event, InferenceOptions, Learner, Monitor, Result, TrainOptions, units};

/// Unless the user says otherwise, a row holds the longest sample, within these bounds. Training keeps the
/// activations of all layers, and scoring those of one.
const SHORTEST_ROW: usize = 512;
const LONGEST_TRAINED_ROW: usize = 2048;
const LONGEST_SCORED_ROW: usize = 8192;

pub(super) fn has_samples(source: &DataSource) -> bool {
    matches!(source, DataSource::Path(path) if has_extension(path, OF_SAMPLES) && path.is_file())
}

pub(super) struct SampleReader {
    model: TextModel,
    tokenizer: Tokenizer,
}

impl SampleReader {
    pub fn new(model: &TextModel, tokenizer: Option<Tokenizer>) -> Result<Self> {
        let cause =
            "the model has no tokenizer to read samples with; put a tokenizer.json in its folder";
        let tokenizer = tokenizer.ok_or_else(|| Error::Usage(cause.into()))?;
        Ok(Self { model: TextModel { is_packed: true, ..model.clone() }, tokenizer })
    }

    /// The tokens of a row for `samples`, up to `most`.
    fn usual_row(&self, samples: &Samples, most: usize) -> usize {
        let tokens =
            |split| (0..samples.len(split)).map(move |it| samples.tokens(split, it).len() - 1);
        let all: usize = tokens(Split::Train).chain(tokens(Split::Validation)).sum();
        let row =
            all.min(SHORTEST_ROW).max(samples.longest().saturating_sub(1)).next_multiple_of(16);
        row.min(most).min(self.model.network.sizes().context)
    }

    pub fn for_training(mut self, request: Request) -> Result<PackedData> {
        let Request { source, options, purpose, splitter, monitor, .. } = request;
        let mut samples = self.open(source, monitor)?;
        if purpose == Purpose::Training {
            splitter.divide(&self, &mut samples, monitor)?;
        }
        let seq_len = options.seq_len.unwrap_or_else(|| {
            Packing::snug_row(&samples, self.usual_row(&samples, LONGEST_TRAINED_ROW))
        });
        let model = &mut self.model;
        model.trained_context = model.trained_context.max(seq_len.min(samples.longest() - 1));
        // A model that has yet to learn to chat may not know this token as an end.
        let end_of_turn =
            self.tokenizer.chat_template().ok().flatten().and_then(|it| it.end_of_turn());
        model
            .end_tokens
            .extend(end_of_turn.map(|it| it as u32).filter(|it| !model.ends().contains(it)));
        let data = self.packed(samples, seq_len, monitor)?;
        data.require(
            if purpose == Purpose::Training { Split::Train } else { Split::Validation },
            source,
        )
    }

    pub fn for_scoring(
        self,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<PackedData> {
        let samples = split::for_scoring(&self, trained, source, options.all, monitor)?;
        // The run's own rows give the run's own figures.
        let is_own = trained.config.iter().any(|it| {
            let own_set = it.validation.as_ref().and_then(|it| it.dataset.as_ref());
            own_set == Some(source) || it.data_fingerprint == samples.fingerprint()
        });
        let usual =
            if is_own { self.model.seq_len } else { self.usual_row(&samples, LONGEST_SCORED_ROW) };
        self.packed(samples, options.seq_len.unwrap_or(usual), monitor)?
            .require(Split::Validation, source)
    }

    pub fn packed(
        self,
        samples: Samples,
        seq_len: usize,
        monitor: &mut dyn Monitor,
    ) -> Result<PackedData> {
        let model = TextModel { seq_len, ..self.model };
        model.check()?;
        let packing = Packing::new(samples, seq_len)?;
        for note in packing.notes(model.network.sizes().context) {
            monitor.observe(Event::Notice(&note));
        }
        Ok(PackedData { model, tokenizer: self.tokenizer, packing, examples: Examples::default() })
    }
}

impl Reader for SampleReader {
    type Data = Samples;
    const UNIT: &'static str = "samples";

    fn open(&self, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Samples> {
        let (DataSource::Path(path), true) = (source, has_samples(source)) else {
            return Err(Error::file(
                Path::new(&source.to_string()),
                "it is no .jsonl file, as the other data is",
            ));
        };
        let (network, tokenizer) = (&self.model.network, &self.tokenizer);
        let end = tokenizer.end_of_text().or(network.end_of_text().map(|it| it as i32));
        let samples = Samples::open_jsonl(path, tokenizer, network.sizes().vocabulary, end)?;
        samples
            .notes()
            .iter()
            .for_each(|note| monitor.observe(Event::Notice(&format!("{source}: {note}"))));
        Ok(samples)
    }

    fn fingerprint(&self, samples: &Samples) -> String {
        samples.fingerprint()
    }
}

pub(super) struct PackedData {
    model: TextModel,
    tokenizer: Tokenizer,
    packing: Packing,
    examples: Examples,
}

impl PackedData {
    /// Refuses rows so short that a part has lost every token that counts.
    fn require(self, split: Split, source: &DataSource) -> Result<Self> {
        let cause = format!(
            "no reply starts within the first {} tokens of its sample; raise {SEQ_LEN}",
            self.model.seq_len
        );
        if self.len(split) > 0 {
            Ok(self)
        } else {
            Err(Error::file(Path::new(&source.to_string()), cause))
        }
    }
}

impl TaskData for PackedData {
    fn model(&self) -> Model {
        Model::Text(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.packing.rows(split)
    }

    fn unpacked_len(&self, split: Split) -> usize {
        self.packing.packed(split)
    }

    fn size(&self, split: Split) -> usize {
        self.packing.tokens(split)
    }

    fn is_held_out(&self) -> bool {
        self.packing.samples().is_held_out()
    }

    fn fingerprint(&self) -> String {
        self.packing.samples().fingerprint()
    }

    fn defaults(&self, origin: Option<&Origin>, _: Option<u64>, _: usize) -> Defaults {
        defaults::of_run(&self.model, origin.is_some())
    }

    fn optimizer(
        &self,
        options: &TrainOptions,
        origin: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        Ok(defaults::optimizer(options, &self.model, origin.is_some(), steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(PackedLoader::new(&self.packing, options)?))
    }

    /// Answers two prompts or continues two documents, unseen ones where there are any.
    fn illustrate(&mut self, learner: &mut Learner, monitor: &mut dyn Monitor) {
        let (samples, length) = (self.packing.samples(), Examples::length(&self.tokenizer));
        let split =
            if samples.len(Split::Validation) > 0 { Split::Validation } else { Split::Train };
        let prompt = |index| {
            let start = samples.tokens(split, index).chunks(length / 6).next();
            samples.prompt(split, index).or(start).filter(|it| it.len() + length <= LONGEST)
        };
        let prompts = (0..samples.len(split)).filter_map(prompt).take(2).map(Vec::from).collect();
        self.examples.write((&self.model, &self.tokenizer), Ok(prompts), learner, monitor);
    }

    fn findings(&self, _: Option<&Score>) -> Findings<'_> {
        let sizes = |split| {
            format!(
                "{}, of {} tokens",
                units::count(self.unpacked_len(split) as u64),
                self.count(split)
            )
        };
        let places = self.len(Split::Train) * self.model.seq_len;
        let mut facts = self.model.facts();
        facts.extend([
            ("Tokens in a row", units::count(self.model.seq_len as u64)),
            ("Padding", units::percent(1.0 - self.size(Split::Train) as f64 / places as f64)),
            ("Training samples", sizes(Split::Train)),
            ("Validation samples", sizes(Split::Validation)),
        ]);
        Findings { facts, samples: &self.examples.0, ..Findings::default() }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        self.model.companions(Some(&self.tokenizer))
    }

    fn describe_parts(&self) -> String {
        let [train, validation] =
            [Split::Train, Split::Validation].map(|it| units::count(self.unpacked_len(it) as u64));
        format!(
            "{train} training and {validation} {} samples",
            if self.is_held_out() { "held-out" } else { "validation" }
        )
    }
}

impl Batches for PackedLoader {
    fn advance(&mut self) -> Result<bool> {
        Ok(self.next_batch().is_some())
    }

    fn current(&self) -> Batch<'_> {
        let batch = self.batch();
        let tensors =
            [(INPUTS, &batch.tokens), (POSITIONS, &batch.positions), (TARGETS, &batch.targets)];
        Batch::new(batch.rows, tensors.map(|(name, it)| (name, Input::I32(it))))
    }
}
