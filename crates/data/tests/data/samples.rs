//! Conversations and documents in a `.jsonl`, and their rows.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use shardwise_data::text::{IGNORED, PackedLoader, Packing, Samples, Tokenizer};
use shardwise_data::unseen::Divisible;
use shardwise_data::{LoaderOptions, Split};

/// It ends a turn, and its token follows the 256 bytes.
const END: &str = "<end>";
const TURNS: &str = "{% for it in messages %}[{{ it.role }}]{{ it.content.strip() }}<end>.{% endfor %}\
    {% if add_generation_prompt %}[assistant]{% endif %}";

fn tokenizer(template: Option<&str>) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), &Tokenizer::bytes().files()[0].1).unwrap();
    let config = json!({ "eos_token": END, "chat_template": template });
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Tokenizer::open(folder.path()).unwrap().unwrap()
}

fn open(text: &str, tokenizer: &Tokenizer) -> Result<Samples, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let end = tokenizer.end_of_text();
    Samples::open_jsonl(file.path(), tokenizer, 257, end).map_err(|error| error.to_string())
}

/// Each piece of the rows: its inputs, and its targets with `_` for one that does not count.
fn pieces(packing: &Packing, tokenizer: &Tokenizer) -> Vec<[String; 2]> {
    let mut loader =
        PackedLoader::new(packing, &LoaderOptions::validation(usize::MAX >> 8)).unwrap();
    let (batch, mut pieces) = (loader.next_batch().unwrap(), Vec::<[String; 2]>::new());
    for ((&token, &position), &target) in
        batch.tokens.iter().zip(&batch.positions).zip(&batch.targets)
    {
        if token != 0 {
            pieces.extend((position == 0).then(Default::default));
            let [inputs, targets] = pieces.last_mut().unwrap();
            assert_eq!(tokenizer.encode(inputs).unwrap().len(), position as usize);
            *inputs += &tokenizer.decode(&[token]).unwrap();
            *targets +=
                &if target == IGNORED { "_".into() } else { tokenizer.decode(&[target]).unwrap() };
        }
    }
    pieces.sort();
    pieces
}

/// The runs of tokens that count in the one sample of `line`.
fn scored(line: &Value, template: &str) -> Vec<String> {
    let tokenizer = tokenizer(Some(template));
    let packing = Packing::new(open(&line.to_string(), &tokenizer).unwrap(), 500).unwrap();
    let [_, targets] = pieces(&packing, &tokenizer).remove(0);
    targets.split('_').filter(|it| !it.is_empty()).map(String::from).collect()
}

fn chat(turns: &[[&str; 2]]) -> Value {
    json!({ "messages": Vec::from_iter(turns.iter().map(|[role, content]| json!({ "role": role, "content": content }))) })
}

#[test]
fn only_replies_count_each_with_the_token_that_ends_it() {
    let turns = [
        ["system", "be kind"],
        ["user", "ok"],
        ["assistant", " ok "],
        ["user", "and?"],
        ["assistant", "a<end>b"],
    ];
    let expected = ["ok<end>", "a<end>b<end>"];
    assert_eq!(scored(&chat(&turns), TURNS), expected);
    let marked = TURNS
        .replace("{{ it.content", "{%- generation %}{{ it.content")
        .replace("<end>", "<end>{% endgeneration -%}");
    assert_eq!(scored(&chat(&turns), &marked), expected);

    // The system message moves to the last turn of the user, and the assistant has no header.
    let moving = "{% for it in messages[1:] %}{% if it.role == 'user' %}(\
        {% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ it.content }})\
        {% else %}{{ it.content | trim }}<end>{% endif %}{% endfor %}";
    assert_eq!(scored(&chat(&turns), moving), expected);
    // Only the last reply has a thought, which the model then has to write.
    let thinking =
        TURNS.replace("}}]", "}}]{% if loop.last and it.role == 'assistant' %}hm {% endif %}");
    assert_eq!(scored(&chat(&turns), &thinking), ["ok<end>", "hm a<end>b<end>"]);

    let mut muted = chat(&turns);
    muted["messages"][2]["weight"] = 0.into();
    assert_eq!(scored(&muted, TURNS), expected[1..]);
    let [prompt, completion] = [&turns[..4], &turns[4..]].map(|it| chat(it)["messages"].take());
    assert_eq!(
        scored(&json!({ "prompt": prompt, "completion": completion }), TURNS),
        expected[1..]
    );
    assert_eq!(scored(&json!({ "prompt": "1+1=", "completion": "2" }), TURNS), ["2<end>"]);
    assert_eq!(scored(&json!({ "text": "abc", "id": 1 }), TURNS), ["bc<end>"]);
}

#[test]
fn a_template_gets_messages_as_transformers_hands_them_over() {
    let template = "{{ strftime_now('%d %b %Y') }}{% for it in messages %}[{{ it.role }}]\
        {{ 'call' if 'tool_calls' in it }}{{ it.reasoning_content }}{{ it.content }}<end>{% endfor %}";
    let tokenizer = tokenizer(Some(template));
    let messages = json!([
        { "role": "user", "content": "a", "tool_calls": null },
        { "role": "assistant", "content": "", "reasoning": "hm" },
    ]);
    let samples =
        open(&json!({ "system": "s", "messages": messages }).to_string(), &tokenizer).unwrap();
    let text = tokenizer.decode(samples.tokens(Split::Validation, 0)).unwrap();
    assert_eq!(text, "26 Jul 2024[system]s<end>[user]a<end>[assistant]hm<end>");
    assert_eq!(samples.notes(), ["a reply is empty: line 1"]);
}

#[test]
fn tools_are_written_as_python_writes_json() {
    let tokenizer = tokenizer(Some(&format!("{{{{ tools | tojson }}}}{TURNS}")));
    let line = r#"{"tools":[{"z":"<é>","a":[1,null]}],"messages":[{"role":"user","content":""},{"role":"assistant","content":"x"}]}"#;
    let text =
        tokenizer.decode(open(line, &tokenizer).unwrap().tokens(Split::Validation, 0)).unwrap();
    assert_eq!(text, r#"[{"z": "<é>", "a": [1, null]}][user]<end>.[assistant]x<end>"#);
}

#[test]
fn files_as_people_save_them_give_the_same_samples() {
    let tokenizer = tokenizer(Some(TURNS));
    let lines =
        [chat(&[["user", "a"], ["assistant", "b"]]), chat(&[["user", "c"], ["assistant", "dd"]])];
    let [first, second] = &lines;
    let clean = open(&format!("{first}\n{second}\n"), &tokenizer).unwrap().fingerprint();
    let other_names =
        r#"{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}"#;
    let parts = r#"{"Messages": [{"Role": "User", "content": [{"type": "text", "text": "a"}]}, {"role": "ASSISTANT", "content": "b"}]}"#;
    for text in [
        format!("\u{feff}{first}\r\n\r\n  \r\n{second}"),
        format!("{first:#}\n{second:#}"),
        format!("{:#}", json!(lines)),
        format!("{other_names}\n{second}"),
        format!("{parts}\n{second}"),
    ] {
        assert_eq!(open(&text, &tokenizer).unwrap().fingerprint(), clean, "{text}");
    }
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    let (good, with_template) = (json!({ "text": "fine" }), tokenizer(Some(TURNS)));
    let refusal =
        |bad: &str, tokenizer| open(&format!("{good}\n\n{bad}\n{good}\n"), tokenizer).unwrap_err();
    let deep = format!("{{\"text\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (bad, cause) in [
        (r#"{"text": "open"#, "not JSON"),
        (r#"{"text": "no brace""#, "not JSON"),
        ("17", "no object"),
        (r#"{"question": "a", "answer": "b"}"#, "only `question`, `answer`"),
        (r#"{"prompt": "a"}"#, "only `prompt`"),
        (r#"{"text": 3}"#, "`text` must be text"),
        (r#"{"messages": "hi"}"#, "must be a list"),
        (r#"{"messages": [{"role": "user", "content": "hi"}]}"#, "no message of the assistant"),
        (r#"{"messages": [{"role": "robot", "content": "hi"}]}"#, "message 1: its role is `robot`"),
        (
            r#"{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant"}]}"#,
            "message 2: it has no `content`",
        ),
        (
            r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#,
            "type `image_url`",
        ),
        (r#"{"messages": [{"role": "assistant", "tool_calls": [{}]}]}"#, "template leaves out"),
        (&deep, "recursion limit"),
    ] {
        let error = refusal(bad, &with_template);
        assert!(error.contains("line 3: ") && error.contains(cause), "{error}");
    }
    let line = chat(&[["user", "a"], ["assistant", "b"]]).to_string();
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let templates = [
        (None, "no chat template"),
        (Some("{{ raise_exception('no way') }}"), "no way"),
        (Some("{% if"), "syntax"),
        (Some(endless), "fuel"),
    ];
    for (tokenizer, cause) in &templates.map(|(template, cause)| (tokenizer(template), cause)) {
        let error = refusal(&line, tokenizer);
        assert!(error.contains("line 3: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn rows_are_nearly_full_and_hold_each_sample_once() {
    let tokenizer = tokenizer(None);
    let texts: Vec<_> =
        (0..400u32).map(|it| format!("{it}{}", "x".repeat((it * it % 61) as usize))).collect();
    let lines: Vec<_> = texts.iter().map(|it| json!({ "text": it }).to_string()).collect();
    let packing = Packing::new(open(&lines.join("\n"), &tokenizer).unwrap(), 128).unwrap();
    let expected =
        BTreeMap::from_iter(texts.iter().map(|it| (it.clone(), format!("{}{END}", &it[1..]))));
    assert!(
        pieces(&packing, &tokenizer).into_iter().eq(expected.into_iter().map(<[String; 2]>::from))
    );
    assert!(packing.rows(Split::Validation) <= packing.tokens(Split::Validation).div_ceil(128) + 1);
    assert_eq!(packing.notes(128), [""; 0]);
}

#[test]
fn a_long_document_goes_on_and_any_other_long_sample_is_cut_aloud() {
    let tokenizer = tokenizer(None);
    let lines = [
        json!({ "text": "abcdefg" }),
        json!({ "prompt": "12", "completion": "3456" }),
        json!({ "prompt": "too long", "completion": "!" }),
    ];
    let samples = open(&lines.map(|it| it.to_string()).join("\n"), &tokenizer).unwrap();
    let packing = Packing::new(samples, 4).unwrap();
    assert_eq!(
        pieces(&packing, &tokenizer),
        [["1234", "_345"], ["abcd", "bcde"], ["efg", "fg<end>"]]
    );
    assert_eq!(packing.packed(Split::Validation), 2);
    assert_eq!(
        packing.notes(64),
        [
            "cut to their first 4 tokens: line 2; --seq-len 9 would hold the longest",
            "left out for having no reply in their first 4 tokens: line 3; --seq-len 9 would hold the longest"
        ]
    );
}

#[test]
fn copies_of_a_sample_are_never_in_both_parts() {
    let tokenizer = tokenizer(None);
    let lines: Vec<_> =
        (0..120).map(|it| json!({ "text": format!("text {}", it % 40) }).to_string()).collect();
    let mut samples = open(&lines.join("\n"), &tokenizer).unwrap();
    let record = samples.divide(Some(0.1), &Default::default()).unwrap();
    let texts = |split| Vec::from_iter((0..samples.len(split)).map(|it| samples.tokens(split, it)));
    assert_eq!(texts(Split::Validation).len(), 12);
    assert!(texts(Split::Validation).iter().all(|it| !texts(Split::Train).contains(it)));

    let mut other = open(&lines[..40].join("\n"), &tokenizer).unwrap();
    other.drop_trained(&record.ledger, false).unwrap();
    assert_eq!(other.len(Split::Validation), 4);
}

#[test]
fn a_row_is_shortened_only_for_samples_that_would_leave_much_of_it_empty() {
    let tokenizer = tokenizer(None);
    let row_for = |length: fn(usize) -> usize| {
        let line = |it: usize| json!({ "text": format!("{it:x>0$}", length(it)) }).to_string();
        let samples = open(&Vec::from_iter((0..200).map(line)).join("\n"), &tokenizer).unwrap();
        Packing::snug_row(&samples, 512)
    };
    assert_eq!(row_for(|_| 260), 288);
    assert_eq!(row_for(|_| 180), 400);
    assert_eq!(row_for(|it| 10 + it), 512);
    assert_eq!(row_for(|it| if it % 20 == 0 { 700 } else { 260 }), 512);
}
