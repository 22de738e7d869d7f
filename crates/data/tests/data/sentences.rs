//! Tables of texts, and their batches.

use std::fs;
use std::sync::Arc;

use shardwise_data::tables::Choices;
use shardwise_data::text::{GroupedLoader, Samples, TextColumns, TextTable, Tokenizer};
use shardwise_data::unseen::Divisible;
use shardwise_data::{LoaderOptions, Share, Split};

const ROWS: [[&str; 2]; 6] = [
    ["a fine, warm film; go", "good"],
    ["#1 on my list of bores", "bad"],
    ["he said \"never again\" twice", "bad"],
    ["10 out of 10", "good"],
    ["dull | long | loud", "bad"],
    ["what a cast it has", "good"],
];

fn with_file<T>(name: &str, text: &str, read: impl FnOnce(&std::path::Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), text).unwrap();
    read(&folder.path().join(name))
}

fn texts_of(samples: &Samples) -> Vec<String> {
    let text = |at| Tokenizer::bytes().decode(samples.tokens(Split::Validation, at)).unwrap();
    (0..samples.len(Split::Validation)).map(text).collect()
}

/// Each text with its class, and the notes.
fn read(text: &str, choices: &Choices) -> Result<(Vec<[String; 2]>, String), String> {
    let open = |path: &_| {
        let mut table = TextTable::open(path, choices, None)?;
        let classes = table.classes()?;
        let samples = table.samples(&Tokenizer::bytes(), 100, &classes)?;
        let class = |at| classes[samples.label(Split::Validation, at) as usize].clone();
        let rows = texts_of(&samples).into_iter().enumerate().map(|(at, text)| [text, class(at)]);
        Ok((rows.collect(), samples.notes().join("\n")))
    };
    with_file("table.csv", text, open).map_err(|error: shardwise_data::Error| error.to_string())
}

fn lines(row: impl Fn(usize, &str, &str) -> String) -> String {
    ROWS.iter().enumerate().map(|(at, [text, class])| row(at, text, class) + "\n").collect()
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

#[test]
fn tables_as_people_save_them_give_the_same_rows() {
    let csv = lines(|_, text, class| format!("{},{class}", quoted(text)));
    for text in [
        csv.clone(),
        format!("text,label\n{csv}"),
        format!("Opinion,Verdict\n{csv}"),
        format!("What did you think of the film?,Would you go again?\n{csv}"),
        format!("text,label\n{csv}text,label\n"),
        format!("0,1\n{csv}"),
        lines(|at, text, class| format!("{text}\t{class}\t1{at} March 2024")),
        format!(
            "text,label,author\n{}",
            lines(|at, text, class| format!("{},{class},Mr J. {at} Smith", quoted(text)))
        ),
        format!("\u{feff}TEXT,Label\r\n,\r\n{}", csv.replace('\n', "\r\n\r\n")),
        format!("Film reviews\n\nReview,Sentiment\n{csv}"),
        format!("Film reviews, March\nReview,Sentiment\n{csv}"),
        lines(|_, text, class| format!("{text}\t{class}")),
        lines(|_, text, class| format!("{class}\t{text}")),
        format!("Text;Klasse;\n{}", lines(|_, text, class| format!("{};{class};", quoted(text)))),
        format!(
            ",label,text,day\n{}",
            lines(|at, text, class| format!("{at},{class},{},2024-01-0{at}", quoted(text)))
        ),
    ] {
        assert_eq!(read(&text, &Choices::default()).unwrap().0, ROWS, "{text}");
    }
}

#[test]
fn quotes_span_lines_only_where_they_are_quotes() {
    let first = |text: &str| {
        read(text, &Choices::default()).map(|it| (it.0.len(), it.0[0][0].clone())).unwrap()
    };
    assert_eq!(
        first("\"one, two\n\nand three\",a\nfour or five or six,b\n"),
        (2, "one, two\n\nand three".into())
    );
    assert_eq!(
        first("\"it opens here\ta\nin the very middle\tb\nand closes here\"\ta\n"),
        (3, "\"it opens here".into())
    );
    assert_eq!(
        first("Title\n\"it opens here\ta\nin the very middle\tb\nand closes here\"\ta\n"),
        (3, "\"it opens here".into())
    );
    assert_eq!(
        first("\"great\" is not the word\ta\nnor is it fine\tb\n"),
        (2, "\"great\" is not the word".into())
    );
}

#[test]
fn what_is_left_out_or_cut_is_said_and_what_is_ambiguous_is_refused() {
    let tsv = lines(|_, text, class| format!("{text}\t{class}"));
    let (rows, notes) = read(
        &format!("{tsv}no class here\tNA\n\tgood\n{}\tbad\n", "long ".repeat(30)),
        &Choices::default(),
    )
    .unwrap();
    assert_eq!((rows.len(), rows[6][0].len()), (7, 100));
    assert_eq!(
        notes,
        "left out for having no class: line 7\nleft out for having no text: line 8\ncut to their first 100 tokens: line 9"
    );

    let two_classes = format!(
        "review\tverdict\tpart\n{}",
        lines(|at, text, class| format!("{text}\t{class}\t{}", at / 5))
    );
    assert_eq!(
        read(&two_classes, &Choices::default()).unwrap().1,
        "column `part` is taken for the class, and not `verdict`; in training, --target chooses\nthe only one of its class: line 7"
    );

    let two_texts = format!(
        "title\tbody\tlabel\n{}",
        lines(|_, text, class| format!("all about {class} ones\t{text}\t{class}"))
    );
    for (text, cause) in [
        (format!("{tsv}one\ttoo\tmany\n"), "line 7 has 3 cells"),
        (
            format!(
                "{}\"never closed,good\n",
                lines(|_, text, class| format!("{},{class}", quoted(text)))
            ),
            "line 7: a cell starts with a quote",
        ),
        (two_texts.clone(), "any of `title`, `body` could be the text"),
        (lines(|_, text, _| format!("{text}\tsame")), "only one class"),
        (lines(|at, _, class| format!("2024-01-0{at}\t{class}")), "no column of texts"),
        ("only words\nand more\n".replace(' ', "_"), "a column of texts and one of classes"),
        ("text,label\n".into(), "no rows"),
        (",\n\n".into(), "a column of texts and one of classes"),
    ] {
        let error = read(&text, &Choices::default()).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let mut choices = Choices::default();
    choices.inputs = vec!["Body".into()];
    assert_eq!(read(&two_texts, &choices).unwrap().0, ROWS);
}

#[test]
fn labels_find_a_models_classes_by_name_or_by_number() {
    let labels = |labels: [&str; 3]| {
        let text = labels.map(|it| format!("a text of some words\t{it}\n")).concat();
        let table = with_file("table.tsv", &format!("text\tlabel\n{text}"), |it| {
            TextTable::open(it, &Choices::default(), None)
        });
        let samples =
            table.unwrap().samples(&Tokenizer::bytes(), 100, &["YES".into(), "NO".into()]);
        samples
            .map(|it| [0, 1, 2].map(|at| it.label(Split::Validation, at)))
            .map_err(|it| it.to_string())
    };
    assert_eq!(labels(["no", "Yes", "NO"]), Ok([1, 0, 1]));
    assert_eq!(labels(["1", "0E+00", "1.0"]), Ok([1, 0, 1]));
    assert!(labels(["1", "2", "1"]).unwrap_err().contains("line 3: the model has no class `2`"));
}

#[test]
fn texts_to_predict_need_no_class() {
    let plain = lines(|_, text, _| text.into());
    for (name, text) in [
        ("lines.txt", plain.clone()),
        ("bare.csv", plain),
        (
            "column.csv",
            format!(
                "text\n{}",
                lines(|_, text, _| if text.contains([',', '"']) {
                    quoted(text)
                } else {
                    text.into()
                })
            ),
        ),
        ("numbered.tsv", lines(|at, text, class| format!("{at}\t{text}\t{class}"))),
    ] {
        let table = with_file(name, &text, |it| TextTable::open_texts(it, None)).unwrap();
        assert_eq!(
            texts_of(&table.samples(&Tokenizer::bytes(), 100, &[]).unwrap()),
            ROWS.map(|it| it[0]),
            "{name}"
        );
    }
}

#[test]
fn no_part_of_a_text_to_predict_is_lost() {
    let texts = |text: &str, own| {
        let table = with_file("texts.csv", text, |it| TextTable::open_texts(it, own)).unwrap();
        texts_of(&table.samples(&Tokenizer::bytes(), 100, &[]).unwrap())
    };
    for text in
        ["Bad, really bad and too long\nGood, and far too short", "Great film\nok\nok\nbad\nbad"]
    {
        assert_eq!(texts(text, None).join("\n"), text);
    }
    assert_eq!(texts("review_text\nfine", None), ["fine"]);

    let own = TextColumns { text: "1".into(), target: "3".into() };
    let table = lines(|at, text, class| format!("short{at}\t{text}\t{class}"));
    assert_eq!(texts(&table, Some(&own))[0], "short0");
    assert_eq!(texts(&lines(|at, text, _| format!("id{at}\t{text}")), Some(&own))[0], ROWS[0][0]);
}

#[test]
fn an_epoch_has_each_text_once_with_little_padding_however_it_is_shared() {
    let text: String = (0..1003)
        .map(|it| format!("{it} is {}\t{}\n", "so ".repeat(1 + it * it % 29), it % 2))
        .collect();
    let table =
        with_file("table.tsv", &text, |it| TextTable::open(it, &Choices::default(), None)).unwrap();
    let mut samples = table.samples(&Tokenizer::bytes(), 100, &["0".into(), "1".into()]).unwrap();
    samples.divide(Some(0.0), &Default::default()).unwrap();
    let samples = Arc::new(samples);
    let batches = |share| {
        let mut options = LoaderOptions::train(8, 5);
        (options.share, options.epochs) = (share, Some(2));
        let mut loader = GroupedLoader::new(&samples, &options).unwrap();
        Vec::from_iter(std::iter::from_fn(|| loader.next_batch().cloned()))
    };
    let (whole, shares) =
        (batches(Share::WHOLE), [0, 1, 2].map(|rank| batches(Share { rank, workers: 3 })));
    for (at, batch) in whole.iter().enumerate() {
        assert_eq!(shares.each_ref().map(|it| &it[at].tokens[..]).concat(), batch.tokens);
        for ((row, positions), &index) in batch
            .tokens
            .chunks(batch.length)
            .zip(batch.positions.chunks(batch.length))
            .zip(&batch.indices)
        {
            assert_eq!(
                row[..positions.partition_point(|&it| it >= 0)],
                *samples.tokens(Split::Train, index)
            );
        }
    }
    let (first, second) = whole.split_at(whole.len() / 2);
    assert_ne!(first, second);
    let mut indices: Vec<_> = second.iter().flat_map(|it| it.indices.clone()).collect();
    indices.sort_unstable();
    assert!(indices.into_iter().eq(0..1003));
    let positions: Vec<_> = whole.iter().flat_map(|it| &it.positions).collect();
    assert!(10 * positions.iter().filter(|it| ***it < 0).count() < positions.len());
}
