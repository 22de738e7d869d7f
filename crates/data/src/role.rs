//! The words that name the parts of a data set, be it of images or of text.

const TRAIN_WORDS: [&str; 3] = ["train", "training", "trainval"];
/// Of several validation parts, the one whose word comes first is used.
const VALIDATION_WORDS: [&[&str]; 5] = [
    &["val", "valid", "validation"],
    &["dev"],
    &["eval", "evaluation"],
    &["test", "testing"],
    &["holdout", "heldout"],
];
const UNLABELLED_WORDS: [&str; 7] =
    ["unlabeled", "unlabelled", "pred", "predict", "prediction", "predictions", "inference"];

/// What a part of a data set is for. Where two roles meet, the greater holds, so that nothing that
/// is marked for validation anywhere is trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Train,
    /// With its place in the order of preference.
    Validation(usize),
    Unlabelled,
}

impl Role {
    pub fn of_word(word: &str) -> Option<Self> {
        match VALIDATION_WORDS.iter().position(|spellings| spellings.contains(&word)) {
            Some(rank) => Some(Self::Validation(rank)),
            None if TRAIN_WORDS.contains(&word) => Some(Self::Train),
            None => UNLABELLED_WORDS.contains(&word).then_some(Self::Unlabelled),
        }
    }

    pub fn is_validation(self) -> bool {
        matches!(self, Self::Validation(_))
    }

    /// Whether it is a part that is kept for the end, where there is another to validate on.
    pub fn is_test(self) -> bool {
        self.is_validation() && Some(self) >= Self::of_word("test")
    }
}
