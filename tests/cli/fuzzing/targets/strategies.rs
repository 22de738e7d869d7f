//! Strategies, in TOML and in both of FlexFlow's layouts.

use shardwise_jobs::fuzzing::strategy;

use super::{Target, texts};

pub const STRATEGY: Target = Target { name: "strategy", seeds, read: |bytes, _| strategy(bytes) };

fn seeds() -> Vec<Vec<u8>> {
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    let op = |name: &str, lists: &[&[u8]]| {
        let lists = (2..).zip(lists).flat_map(|(tag, list)| field(tag, list));
        field(1, &[field(1, name.as_bytes()), lists.collect()].concat())
    };
    let mut seeds = texts(&[
        include_str!("../../../../examples/strategies/resnet18.toml"),
        "version = 1\r\n[layers.fc]\r\nsplit = { C = 2, n = 2 }\r\nworkers = [3, 2, 1, 0]\r\n",
        "version = 1\nlayers = { '*' = { split = { n = 4 } }, conv1 = { workers = [1] } }\n",
    ]);
    let older = [op("conv2", &[&[2, 1, 1, 1], &[1, 0]]), op("linear1", &[&[2, 1], &[0, 1]])];
    let newer = [op("pool1", &[&[0], &[1, 2, 1, 1], &[0, 1]]), op("softmax", &[&[0], &[1], &[0]])];
    seeds.extend([older.concat(), newer.concat()]);
    seeds
}
