//! How messages name an option.
//!
//! One option is `--batch-size` in a shell and `batch_size` in Python. So a message holds an
//! [`OptionName`], and the front end that runs the job chooses a [`Spelling`], as it would a locale.

use std::cell::Cell;
use std::fmt;

/// The way in which a caller writes options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spelling {
    /// `--batch-size 32`
    #[default]
    Flags,
    /// `batch_size=32`
    Keywords,
}

thread_local! {
    static CURRENT: Cell<Spelling> = const { Cell::new(Spelling::Flags) };
}

impl Spelling {
    /// That of the messages which this thread makes.
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Does `work`, whose errors and notices on this thread are spelt in this way.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Spelling);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        work()
    }
}

/// An option, by its keyword. `{}` names it, and `{:#}` writes what comes before its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionName<'a>(pub &'a str);

impl fmt::Display for OptionName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (Spelling::current(), f.alternate()) {
            (Spelling::Flags, false) => write!(f, "--{}", self.0.replace('_', "-")),
            (Spelling::Flags, true) => write!(f, "--{} ", self.0.replace('_', "-")),
            (Spelling::Keywords, false) => write!(f, "`{}`", self.0),
            (Spelling::Keywords, true) => write!(f, "{}=", self.0),
        }
    }
}

/// A constant for each option that messages name, so that a format string can capture it.
macro_rules! names {
    ($($constant:ident = $keyword:ident)*) => {$(
        #[doc(hidden)]
        pub const $constant: OptionName<'static> = OptionName(stringify!($keyword));
    )*};
}

names! {
    ACCUMULATE = accumulate ALL = all AUGMENT = augment BATCH_SIZE = batch_size BETAS = betas
    CHAT = chat CLASS_WEIGHTS = class_weights FREEZE = freeze LABEL_SMOOTHING = label_smoothing
    LORA = lora SYSTEM = system
    CHECKPOINT_EVERY = checkpoint_every CLIP = clip DATASET = dataset DEVICE = device
    DROPOUT = dropout EPOCHS = epochs EVAL_EVERY = eval_every IGNORE = ignore
    IMAGE_SIZE = image_size INIT = init INPUTS = inputs LOADERS = loaders
    LOCAL_BATCH_NORM = local_batch_norm LR = lr MAX_TOKENS = max_tokens MODEL = model
    MEMORY = memory
    MOMENTUM = momentum NESTEROV = nesterov OPTIMIZER = optimizer OUT = out PATIENCE = patience
    PRINT_FREQ = print_freq PROFILE = profile RESUME = resume SCHEDULE = schedule SEQ_LEN = seq_len
    STEPS = steps SYNC_EVERY = sync_every TARGET = target TASK = task TEMPERATURE = temperature
    THREADS = threads TIMEOUT = timeout TOP_K = top_k TOP_P = top_p TRANSPORT = transport
    VAL_DATASET = val_dataset VAL_FRACTION = val_fraction WARMUP = warmup WD = wd WORKERS = workers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spelling_lasts_as_long_as_its_work() {
        let advice = || format!("lower {BATCH_SIZE}, or give {TASK:#}regress");
        assert_eq!(Spelling::Keywords.during(advice), "lower `batch_size`, or give task=regress");
        assert_eq!(advice(), "lower --batch-size, or give --task regress");
    }
}
