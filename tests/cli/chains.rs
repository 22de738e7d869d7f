//! Chains of runs, whose data changes at random between them, never validate on a trained sample.
//!
//! Each sample has a number that only the test knows, and that follows it through every change.

use std::collections::{BTreeSet, HashMap};
use std::fs;

use fastrand::Rng;
use image::{DynamicImage, GrayImage, Luma};
use shardwise::data::Split;
use shardwise::data::images::Dataset;
use shardwise::data::text::{Corpus, Tokenizer};
use shardwise::data::unseen::{Divisible, Record};

use crate::support::{Place, number};

type Numbers = BTreeSet<u64>;

/// A way to save samples, and to see which of them a run had in each part.
trait Kind {
    const MODEL: &str;
    /// Saves `samples` in this order and in some spelling, and returns the data's name.
    fn save(&mut self, place: &Place, name: &str, samples: &[u64], random: &mut Rng) -> String;
    fn parts(&self, place: &Place, run: &str, data: &str) -> [Numbers; 2];
}

fn check_chains<K: Kind + Default>(chains: u64) {
    for chain in 0..chains {
        let (place, mut kind, mut random) = (Place::new(), K::default(), Rng::with_seed(chain));
        let (mut samples, mut next) = (Vec::from_iter(0..120), 120);
        let (mut trained, mut model, mut validations) = (Numbers::new(), K::MODEL.to_string(), 0);
        for link in 0..5 {
            let data = kind.save(&place, &format!("data-{link}"), &samples, &mut random);
            let (run, seed, workers) = (format!("run-{link}"), random.u64(..), random.u8(1..=2));
            let fraction = ["", "", "--val-fraction 0.3"][random.usize(..3)];
            let flags =
                format!("--seed {seed} --workers {workers} {fraction} --threads 1 --steps 2");
            let (summary, _) = place.run(&format!("train -m {model} -d {data} {flags} -o {run}"));
            let [train, validation] = kind.parts(&place, &run, &data);
            trained.extend(train);
            let leaked: Vec<_> = validation.intersection(&trained).collect();
            assert!(leaked.is_empty(), "chain {chain}, run {link} validates on {leaked:?}");
            if summary["val_samples"] != 0 {
                let loss = number(&place.run(&format!("eval {run}")).0["loss"]);
                assert!((loss - number(&summary["val_loss"])).abs() < 1e-5, "{loss} {summary}");
                validations += validation.len();
            }

            model = run;
            if random.bool() {
                samples.retain(|_| random.u8(..5) > 0);
            }
            if random.bool() {
                let (at, new) = (random.usize(..=samples.len()), random.u64(1..40));
                samples.splice(at..at, next..next + new);
                next += new;
            }
            if random.u8(..4) == 0 {
                // Some come back that had gone, and others get a copy.
                samples.extend((0..10).map(|_| random.u64(..next)));
            }
            if random.bool() {
                random.shuffle(&mut samples);
            }
        }
        assert!(validations >= 30, "chain {chain} validated on only {validations} samples");
    }
}

fn divided<D: Divisible>(place: &Place, run: &str, mut data: D) -> D {
    assert!(data.divide_as(&Record::open(&place.path(run).join("split.bin")).unwrap().division));
    data
}

/// The samples in the order of their rows.
#[derive(Default)]
struct Rows(Vec<u64>);

impl Kind for Rows {
    const MODEL: &str = "mlp";

    fn save(&mut self, place: &Place, name: &str, samples: &[u64], random: &mut Rng) -> String {
        let (digits, separator) = ([17, 6, 3][random.usize(..3)], [",", ";"][random.usize(..2)]);
        let mut columns = Vec::from_iter(0..8);
        random.shuffle(&mut columns);
        let mut rows =
            vec![columns.iter().map(|it| format!("x{it}")).chain(["y".into()]).collect()];
        for &sample in samples {
            let mut own = Rng::with_seed(sample);
            let values = [(); 8].map(|()| own.f64() * 4.0);
            let cells = columns.iter().map(|&it| format!("{:.digits$}", values[it]));
            rows.push(Vec::from_iter(cells.chain([["a", "b"][own.usize(..2)].into()])));
        }
        let text: String = rows.iter().map(|row| row.join(separator) + "\n").collect();
        fs::write(place.path(&format!("{name}.csv")), text).unwrap();
        self.0 = samples.into();
        format!("{name}.csv")
    }

    fn parts(&self, place: &Place, run: &str, _: &str) -> [Numbers; 2] {
        let held = place.text(&format!("{run}/held_out_lines.txt"));
        let held: Vec<usize> = held.lines().map(|line| line.parse().unwrap()).collect();
        [false, true].map(|wanted| {
            (2..).zip(&self.0).filter(|it| held.contains(&it.0) == wanted).map(|it| *it.1).collect()
        })
    }
}

/// The sample in each file.
#[derive(Default)]
struct Images(HashMap<String, u64>);

impl Kind for Images {
    const MODEL: &str = "convnet";

    fn save(&mut self, place: &Place, name: &str, samples: &[u64], random: &mut Rng) -> String {
        let (extension, is_rgb) = (["png", "bmp"][random.usize(..2)], random.bool());
        for &sample in samples {
            let mut own = Rng::with_seed(sample);
            let image = DynamicImage::from(GrayImage::from_fn(8, 8, |_, _| Luma([own.u8(..)])));
            let file = format!("{}/{}.{extension}", ["a", "b"][own.usize(..2)], random.u64(..));
            let path = place.path(name).join(&file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if is_rgb { image.to_rgb8().save(path) } else { image.save(path) }.unwrap();
            self.0.insert(file, sample);
        }
        name.into()
    }

    fn parts(&self, place: &Place, run: &str, data: &str) -> [Numbers; 2] {
        let data = divided(place, run, Dataset::open(place.path(data), 0).unwrap());
        [Split::Train, Split::Validation]
            .map(|part| (0..data.len(part)).map(|it| self.0[&data.sample_name(part, it)]).collect())
    }
}

/// A sample is a line, which ends with its number.
#[derive(Default)]
struct Lines;

impl Kind for Lines {
    const MODEL: &str = "gpt2-tiny --seq-len 8 -b 2";

    fn save(&mut self, place: &Place, name: &str, samples: &[u64], random: &mut Rng) -> String {
        let line = |&sample: &u64| {
            let mut own = Rng::with_seed(sample);
            let words: String = (0..own.usize(28..60)).map(|_| own.lowercase()).collect();
            format!("<{words} {sample}>")
        };
        let end = ["\n", "\r\n"][random.usize(..2)];
        fs::create_dir(place.path(name)).unwrap();
        for (number, lines) in samples.chunks(random.usize(30..200)).enumerate() {
            let text: String = lines.iter().map(|it| line(it) + end).collect();
            fs::write(place.path(name).join(format!("{number}.txt")), text).unwrap();
        }
        name.into()
    }

    fn parts(&self, place: &Place, run: &str, data: &str) -> [Numbers; 2] {
        let tokenizer = Tokenizer::bytes();
        let corpus = Corpus::open(place.path(data), 256, Some(&tokenizer)).unwrap();
        let corpus = divided(place, run, corpus);
        [Split::Train, Split::Validation].map(|part| {
            let mut tokens = vec![0; corpus.tokens(part)];
            corpus.read(part, 0, &mut tokens).unwrap();
            let text = tokenizer.decode(&tokens).unwrap();
            let whole = text.lines().filter(|it| it.starts_with('<') && it.ends_with('>'));
            whole.map(|it| it[it.rfind(' ').unwrap() + 1..it.len() - 1].parse().unwrap()).collect()
        })
    }
}

#[test]
fn of_rows() {
    check_chains::<Rows>(6);
}

#[test]
fn of_images() {
    check_chains::<Images>(3);
}

#[test]
fn of_lines_of_text() {
    check_chains::<Lines>(2);
}
