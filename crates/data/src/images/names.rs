//! What the name of a folder, a file or an array says about its part of a data set.

use crate::role::Role;

/// Words that fit any images, and so tell nothing of a class.
const GENERIC_WORDS: [&str; 22] = [
    "set", "sets", "data", "dataset", "image", "images", "img", "imgs", "photos", "pictures",
    "pics", "files", "samples", "folder", "dir", "split", "part", "fold", "shard", "batch", "jpg",
    "png",
];

/// A name, taken apart into words. Digits and punctuation only part them.
pub(super) struct Name {
    /// The least that a word gives, because `train_val` is a training part.
    pub role: Option<Role>,
    /// The other words, in lower case.
    pub words: Vec<String>,
}

impl Name {
    pub fn new(name: &str) -> Self {
        let (mut spaced, mut after_lower) = (String::new(), false);
        for letter in name.chars() {
            if !letter.is_alphabetic() || (after_lower && letter.is_uppercase()) {
                spaced.push(' ');
            }
            spaced.extend(letter.to_lowercase().filter(|it| it.is_alphabetic()));
            after_lower = letter.is_lowercase();
        }
        let spaced = spaced.replace("hold out", "holdout").replace("held out", "heldout");
        let all = || spaced.split_whitespace().flat_map(parted).filter(|it| !it.is_empty());
        let words = all().filter(|it| Role::of_word(it).is_none()).map(String::from).collect();
        Self { role: all().filter_map(Role::of_word).min(), words }
    }

    /// The words that could be those of a class.
    pub fn subject(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).filter(|it| !GENERIC_WORDS.contains(it)).collect()
    }

    /// The role, if the name says nothing else: as `test_images` does, and `test_tube` does not.
    pub fn plain_role(&self) -> Option<Role> {
        self.role.filter(|_| self.subject().is_empty())
    }

    /// Whether it is such as `images` or `data_2`.
    pub fn is_generic(&self) -> bool {
        self.role.is_none() && !self.words.is_empty() && self.subject().is_empty()
    }

    pub fn has_any(&self, words: &[&str]) -> bool {
        self.words.iter().any(|it| words.contains(&it.as_str()))
    }
}

/// The halves of a word such as `testset` or `xtrain`.
fn parted(word: &str) -> [&str; 2] {
    let mut others = GENERIC_WORDS.iter().chain(&["x", "y", "label", "labels"]);
    let halves = others.find_map(|&other| {
        let role = word.strip_suffix(other).or_else(|| word.strip_prefix(other))?;
        Role::of_word(role).map(|_| [role, other])
    });
    halves.unwrap_or([word, ""])
}
