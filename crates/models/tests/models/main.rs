//! The models against PyTorch's, whose values `fixtures/record.py` recorded.

mod gpt2;
mod language;
mod pretrained;
mod zoo;

#[track_caller]
fn assert_mentions(error: impl std::fmt::Display, parts: &[&str]) {
    let message = error.to_string();
    for part in parts {
        assert!(message.contains(part), "{message:?} does not mention {part:?}");
    }
}
