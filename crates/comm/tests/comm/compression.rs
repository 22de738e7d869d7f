//! 16-bit and sparse sums.

use half::{bf16, f16};
use shardwise_comm::{Bucket, Communicator, Compression, Error, Op};

use crate::{assert_same, cut, naive, naive_sum, on_ranks, values};

fn sum(world: &mut Communicator, data: Vec<f32>, compression: Compression) -> Vec<f32> {
    world.start(Bucket::of(data).compress(compression)).wait().unwrap().tensors.remove(0)
}

pub fn narrow(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    // Scaling by a power of two changes no rounding among normal numbers.
    let as_f16: fn(f32) -> f32 = |x| f16::from_f32(x).to_f32();
    let as_bf16: fn(f32) -> f32 = |x| bf16::from_f32(x).to_f32();
    for (compression, round) in [(Compression::F16, as_f16), (Compression::Bf16, as_bf16)] {
        for lengths in [&[0][..], &[1], &[300, 5, 900], &[350_001]] {
            let len = lengths.iter().sum();
            let of = |rank| values(rank, len).into_iter().map(|x| x + x.signum());
            let tensors = cut(&of(rank).collect::<Vec<_>>(), lengths);
            let got = world.start(Bucket::from_iter(tensors).compress(compression)).wait().unwrap();
            let exact = naive(size, |rank| of(rank).map(round).collect(), |a, b| a + b);
            assert_same(&got.tensors.concat(), &exact.into_iter().map(round).collect::<Vec<_>>());
        }
    }
    for x in [60_000.0, 1e30, 1e-20] {
        let got = sum(world, vec![x; 10], Compression::F16);
        assert!(got.iter().all(|got| (got / (x * size as f32) - 1.0).abs() < 1e-3), "{got:?}");
    }
    let got = sum(world, vec![f32::INFINITY, 1.0, f32::NAN, 0.0], Compression::F16);
    assert!(got[0] == f32::INFINITY && got[1] == size as f32 && got[2].is_nan() && got[3] == 0.0);
}

/// What a rank sends, by sorting.
fn naive_selection(x: &[f32], compression: Compression) -> Vec<f32> {
    let mut order: Vec<_> = (0..x.len()).collect();
    order.sort_by(|&a, &b| x[b].abs().total_cmp(&x[a].abs()));
    match compression {
        Compression::TopK(fraction) => order.truncate((fraction * x.len() as f64).ceil() as usize),
        Compression::Threshold(least) => order.retain(|&i| x[i].abs() >= least),
        _ => unreachable!(),
    }
    let mut sent = vec![0.0; x.len()];
    order.into_iter().for_each(|i| sent[i] = x[i] + 0.0);
    sent
}

pub fn sparse(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    for text in ["topk:0.01", "topk:0.3", "topk:1", "threshold:20", "threshold:1e9"] {
        let compression = text.parse().unwrap();
        for (lengths, accumulate) in [(&[0][..], true), (&[501], false), (&[700, 0, 801], true)] {
            let len = lengths.iter().sum();
            let mut kept = vec![vec![0.0; len]; size];
            for step in 0..3 {
                // Whole numbers tie.
                let gradient = |rank| -> Vec<f32> {
                    let drawn = values(rank + 10 * step, len).into_iter();
                    drawn.map(|x| if step == 0 { x.round() } else { x }).collect()
                };
                let mut bucket = Bucket::from_iter(cut(&gradient(rank), lengths));
                bucket.accumulation = accumulate.then(|| kept[rank].clone());
                let got = world.start(bucket.compress(compression)).wait().unwrap();

                let mut wanted = vec![0.0; len];
                for (rank, kept) in kept.iter_mut().enumerate() {
                    let x: Vec<_> = gradient(rank).iter().zip(&*kept).map(|(g, k)| g + k).collect();
                    for (i, sent) in naive_selection(&x, compression).into_iter().enumerate() {
                        wanted[i] += sent;
                        kept[i] = if accumulate { x[i] - sent } else { 0.0 };
                    }
                }
                assert_same(&got.tensors.concat(), &wanted);
                assert_eq!(got.accumulation.as_ref(), accumulate.then_some(&kept[rank]));
            }
        }
    }
    assert!(sum(world, vec![9.0, f32::NAN, 1.0], Compression::TopK(0.1))[1].is_nan());
}

#[test]
fn sixteen_bits_are_summed_in_f32_and_never_overflow() {
    on_ranks(&[1, 2, 3, 5], narrow);
}

#[test]
fn sparse_sums_match_sorting() {
    on_ranks(&[1, 2, 3], sparse);
}

#[test]
fn an_accumulation_keeps_all_that_rounding_loses() {
    on_ranks(&[3], |world| {
        for compression in [Compression::None, Compression::F16, Compression::Bf16] {
            let tensors = cut(&values(world.rank(), 2000), &[400, 400, 1200]);
            let bucket = Bucket::from_iter(tensors).accumulate(vec![0.5; 2000]);
            let got = world.start(bucket.compress(compression)).wait().unwrap();
            let mut kept = got.accumulation.unwrap();
            world.all_reduce(&mut kept, Op::Sum).unwrap();
            for ((sent, kept), exact) in
                got.tensors.concat().iter().zip(kept).zip(naive_sum(3, 2000))
            {
                assert!((sent + kept - exact - 1.5).abs() < 1e-4, "{compression}");
            }
        }
    });
}

#[test]
fn the_counter_shows_what_compression_saves() {
    on_ranks(&[4], |world| {
        let len = 100_000;
        for (text, bytes) in [("none", 600_000), ("f16", 300_000), ("topk:0.01", 24_000)] {
            let before = world.counters().bytes_sent;
            sum(world, values(world.rank(), len), text.parse().unwrap());
            let sent = world.counters().bytes_sent - before;
            assert!(sent.abs_diff(bytes) < 500, "{text} sent {sent} bytes");
        }
    });
}

#[test]
fn compressions_are_read_and_written_as_text() {
    for text in ["none", "f16", "bf16", "threshold:0.5", "topk:0.01"] {
        assert_eq!(text.parse::<Compression>().unwrap().to_string(), text);
    }
    for text in
        ["", "f8", "topk", "topk:0", "topk:1.5", "topk:nan", "threshold:-1", "threshold:inf"]
    {
        assert!(matches!(text.parse::<Compression>(), Err(Error::Invalid(_))), "{text}");
    }
}
