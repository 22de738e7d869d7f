//! Text, token files and tokenizers.

use std::path::Path;

use serde_json::json;
use shardwise_data::text::{Corpus, Loader, Tokenizer};
use shardwise_data::{LoaderOptions, Position, Split};

use crate::support::write;

fn token_file(width: usize, tokens: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let body: Vec<_> =
        tokens.into_iter().flat_map(|it| it.to_le_bytes()[..width].to_vec()).collect();
    let [magic, version] = if width == 2 { [20_240_520, 1] } else { [20_240_801, 7] };
    let mut file = [magic, version, (body.len() / width) as u32].map(u32::to_le_bytes).concat();
    file.resize(1024, 0);
    [file, body].concat()
}

fn part(corpus: &Corpus, split: Split) -> Vec<i32> {
    let mut tokens = vec![0; corpus.tokens(split)];
    corpus.read(split, 0, &mut tokens).unwrap();
    tokens
}

fn both_parts(corpus: &Corpus) -> Vec<i32> {
    [part(corpus, Split::Train), part(corpus, Split::Validation)].concat()
}

/// GPT-2's two files, for a vocabulary that spells `hi` and ` hi` as one token each.
fn small_tokenizer(folder: &Path) -> Tokenizer {
    let vocabulary =
        json!({ "h": 0, "i": 1, "Ġ": 2, "Ċ": 3, "hi": 4, "Ġhi": 5, "<|endoftext|>": 6 });
    write(folder.join("vocab.json"), vocabulary.to_string());
    write(folder.join("merges.txt"), "#version: 0.2\nh i\nĠ hi\n");
    Tokenizer::open(folder).unwrap().unwrap()
}

#[test]
fn unshuffled_batches_follow_each_other_across_shards_and_the_end_is_held_out() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("a.bin"), token_file(2, 0..13));
    write(folder.path().join("b.bin"), token_file(2, []));
    write(folder.path().join("c.bin"), token_file(4, 13..40));
    write(folder.path().join("source.txt"), "what the tokens were made from");
    let corpus = Corpus::open(folder.path(), 40, None).unwrap();
    assert_eq!(part(&corpus, Split::Validation), [36, 37, 38, 39]);

    let mut options = LoaderOptions::train(3, 0);
    options.shuffle = false;
    let mut loader = Loader::new(&corpus, 5, &options).unwrap();
    for tokens in [0..15, 15..30, 30..35, 0..15] {
        let batch = loader.next_batch().unwrap().unwrap();
        assert_eq!(batch.tokens, Vec::from_iter(tokens.clone()));
        assert_eq!(batch.targets, Vec::from_iter(tokens.map(|token| token + 1)));
    }
}

#[test]
fn shuffled_windows_depend_only_on_their_position_and_each_epoch_cuts_anew() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("tokens.bin"), token_file(2, 0..1000));
    let corpus = Corpus::open(folder.path(), 1000, None).unwrap();
    let starts = |epoch, threads, skipped| {
        let mut options = LoaderOptions::train(56, 3);
        (options.start, options.threads) = (Position { epoch, batch: 0 }, threads);
        let mut loader = Loader::new(&corpus, 16, &options).unwrap();
        (0..skipped).for_each(|_| drop(loader.next_batch()));
        Vec::from_iter(loader.next_batch().unwrap().unwrap().tokens.iter().copied().step_by(16))
    };
    assert_eq!(starts(2, 0, 0), starts(0, 3, 2));
    let shifts = (0..6).map(|epoch| {
        let mut starts = starts(epoch, 0, 0);
        assert!(!starts.is_sorted());
        starts.sort_unstable();
        assert!(starts[..55].windows(2).all(|pair| pair[1] - pair[0] == 16));
        assert!(starts[55] + 16 < 900, "a window reaches into the held-out part");
        starts[0]
    });
    assert!(shifts.collect::<std::collections::HashSet<_>>().len() > 2);
}

#[test]
fn a_folder_has_a_validation_part_where_names_say_so() {
    for (names, validation) in [
        (&["web_train_1.bin", "web_val_0.bin"][..], Some(1)),
        (&["test/a.bin", "train/a.bin", "valid/a.bin"], Some(2)),
        (&["train.bin", "test.bin"], Some(1)),
        (&["holdout.bin", "train.bin", "val.bin"], Some(2)),
        (&["The test.bin", "The train.bin", "The voyage.bin"], None),
        (&["training.bin", "contest.bin"], None),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for (number, name) in names.iter().enumerate() {
            write(folder.path().join(name), token_file(2, [number as u32; 20]));
        }
        let corpus = Corpus::open(folder.path(), 9, None).unwrap();
        assert_eq!(corpus.is_held_out(), validation.is_none(), "{names:?}");
        if let Some(number) = validation {
            assert_eq!(part(&corpus, Split::Validation), [number; 20]);
            assert_eq!(corpus.tokens(Split::Train), 20);
        }
    }
}

#[test]
fn bad_files_are_refused_with_their_name_and_the_cause() {
    let good = token_file(2, 0..50);
    let with = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    for (name, bytes, cause) in [
        ("a.bin", with(0, 0), "magic number is 20240384"),
        ("a.bin", with(4, 2), "version 2"),
        ("a.bin", good[..2].into(), "within its header"),
        ("a.bin", good[..500].into(), "within its header"),
        ("a.bin", good[..1101].into(), "38 of the 50 tokens"),
        ("a.bin", [&good[..], &[0]].concat(), "1 stray bytes"),
        ("a.bin", with(1024 + 2 * 48 + 1, 1), "token 304 at position 48"),
        ("tokens", token_file(4, [1, u32::MAX]), "token 4294967295 at position 1"),
        ("a.bin", token_file(2, []), "no tokens"),
        ("a.txt", Vec::new(), "empty"),
        ("a.txt", b"one\ncaf\xe9\n".into(), "line 2 is not valid UTF-8"),
        ("a.txt", b"h\0i\0".into(), "zero byte"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path().join(name), bytes);
        let opened = Corpus::open(folder.path().join(name), 256, Some(&Tokenizer::bytes()));
        let message = opened.unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(cause), "{message}");
    }
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    const TEXT: &str = "Größe\n\n日本 🙂\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{TEXT}").encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("text");
    for bytes in [
        TEXT.into(),
        format!("\u{feff}{TEXT}").into(),
        TEXT.replace('\n', "\r\n").into(),
        TEXT.replace('\n', "\r").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        write(&path, bytes);
        let corpus = Corpus::open(&path, 256, Some(&Tokenizer::bytes())).unwrap();
        assert_eq!(both_parts(&corpus), Vec::from_iter(TEXT.bytes().map(i32::from)));
    }
}

#[test]
fn a_folder_of_texts_is_joined_by_end_of_text_and_names_what_it_leaves_out() {
    let folder = tempfile::tempdir().unwrap();
    let (tokenizer, texts) = (small_tokenizer(folder.path()), folder.path().join("texts"));
    write(texts.join("a.txt"), "hi hi\n");
    write(texts.join("b/long.md"), "hi  hi\n\nih ".repeat(9000));
    write(texts.join("cover.png"), b"\x89PNG\0");
    write(texts.join(".hidden"), "h");
    let corpus = Corpus::open(&texts, 7, Some(&tokenizer)).unwrap();
    let long = tokenizer.encode(&"hi  hi\n\nih ".repeat(9000)).unwrap();
    assert_eq!(long[..8], [4, 2, 5, 3, 3, 1, 0, 5]);
    assert!(both_parts(&corpus) == [&[4, 5, 3, 6], &long[..]].concat());
    assert_eq!(
        Vec::from_iter(corpus.skipped().iter().map(|it| &it.path)),
        [&texts.join("cover.png")]
    );
    assert!(Corpus::open(&texts, 7, None).unwrap_err().to_string().contains("no tokenizer"));
}

#[test]
fn a_tokenizer_comes_back_from_its_files() {
    let folder = tempfile::tempdir().unwrap();
    for tokenizer in [small_tokenizer(folder.path()), Tokenizer::bytes()] {
        // As Notepad may save them.
        for (name, text) in tokenizer.files() {
            write(folder.path().join(name), format!("\u{feff}{text}\r\n"));
        }
        let reopened = Tokenizer::open(folder.path()).unwrap().unwrap();
        let text = "hi hi<|endoftext|>";
        assert_eq!(reopened.encode(text).unwrap(), tokenizer.encode(text).unwrap());
        assert_eq!(reopened.decode(&reopened.encode(text).unwrap()).unwrap(), text);
    }
    write(folder.path().join("tokenizer.json"), "{");
    assert!(Tokenizer::open(folder.path()).unwrap_err().to_string().contains("tokenizer.json"));
}

#[test]
fn a_stream_gives_whole_characters() {
    let tokenizer = Tokenizer::bytes();
    let every_byte = String::from_iter(('\0'..'\u{800}').chain(['日', '🙂']));
    assert_eq!(tokenizer.decode(&tokenizer.encode(&every_byte).unwrap()).unwrap(), every_byte);

    let mut stream = tokenizer.stream();
    let bytes = b"a\xc3\xa9\xf0\x9f\x99\x82\xffb\xe6\x97";
    let pieces = bytes.map(|byte| stream.push(byte.into()).unwrap());
    assert_eq!(pieces, ["a", "", "é", "", "", "", "🙂", "", "\u{fffd}b", "", ""]);
    assert_eq!(stream.finish().unwrap(), "\u{fffd}");
}
