//! `--device`, without a GPU.

use shardwise::Device;
use shardwise::jobs::{self, Event, Monitor, TrainOptions};

use crate::support::{CLASSES, Place, assert_mentions, messages, number};
use crate::workers::{ROUNDING, assert_trains_alike};

#[test]
fn a_gpu_that_is_missing_is_explained_before_any_folder_is_made() {
    let place = Place::new();
    for line in [
        "train -d data -o run --device cuda",
        "bench --device cuda",
        "check --device cuda",
        "train -d data -o run --device cuda --workers 2",
    ] {
        let output = place.command(line).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{}", messages(&output));
        assert_mentions(&messages(&output), &["NVIDIA"]);
    }
    assert!(!place.path("run").exists());
    place.refuses("train --device tpu", 2, &["cpu, cuda]"]);
    for line in ["train -d data --workers 2", "bench-comm --bytes 8"] {
        place.refuses(&format!("{line} --transport nccl"), 2, &["--device cuda"]);
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn batches_that_are_sent_ahead_train_as_on_the_cpu_and_the_run_resumes_there() {
    const RUN: &str = "train -d data -b 20 --steps 5 -p 1 --momentum 0.9 --checkpoint-every 2";
    let place = Place::new();
    let (on_cpu, _) = place.run(&format!("{RUN} -o cpu"));
    let (on_gpu, said) = place.run(&format!("{RUN} -o gpu --device cuda-stand-in"));
    assert_mentions(&said, &["device    cuda"]);
    assert_eq!(on_gpu["device"], "cuda-stand-in");
    let agrees = |summary: &serde_json::Value| {
        let close = |key| (number(&summary[key]) / number(&on_cpu[key]) - 1.0).abs() < 1e-2;
        assert!(close("train_loss") && close("val_loss"), "{summary} is not {on_cpu}");
    };
    agrees(&on_gpu);

    let mut options = TrainOptions::default();
    (options.dataset, options.out) = (Some(place.path("data")), Some(place.path("moved")));
    (options.batch_size, options.steps, options.momentum) = (Some(20), Some(5), Some(0.9));
    options.device = Device::CudaStandIn;
    assert!(jobs::train(&options, &mut StopAfter(2)).is_err());
    let (moved, said) = place.run("train --resume moved --device cpu");
    assert_mentions(&said, &["began on cuda-stand-in", "from step 2"]);
    assert_eq!(moved["device"], "cpu");
    agrees(&moved);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn workers_on_gpus_train_as_one_does_and_compress_as_on_the_cpu() {
    const RUN: &str = "train -d data -b 11 --steps 5 --momentum 0.9 --lr 0.002 --threads 1";
    let place = Place::new();
    assert_trains_alike(&place, &format!("{RUN} --device cuda-stand-in"), &["--workers 3"]);
    for (index, compression) in ["bf16", "topk:0.2"].into_iter().enumerate() {
        for device in ["cpu", "cuda-stand-in"] {
            let flags = format!("--workers 2 --compress {compression} --device {device}");
            place.run(&format!("{RUN} {flags} -o {device}{index}"));
        }
        let distance = place.distance(&format!("cpu{index}"), &format!("cuda-stand-in{index}"));
        assert!(distance < 10.0 * ROUNDING, "{compression}: {distance}");
    }
}

/// The stand-in refuses workers that do not capture and launch their graphs together.
#[test]
#[ignore = "needs a C++ compiler"]
fn workers_on_gpus_capture_together_when_their_batches_are_uneven() {
    let place = Place::new();
    place.add_images("more/train", CLASSES, 0..87);
    place.add_images("more/val", CLASSES, 87..89);
    for flags in [
        // The last batch leaves one worker its share, and so its plan, but not the other.
        "-d data --workers 2 -b 23 --local-batch-norm",
        // The second part of a batch makes worker 0's arena grow, and no other's.
        "-d more --image-size 28 --workers 4 -b 256 --accumulate 2 --precision bf16",
    ] {
        let line = format!("train --steps 3 --momentum 0.9 --lr 0.002 --threads 1 {flags}");
        let loss =
            |device| number(&place.run(&format!("{line} --device {device}")).0["train_loss"]);
        let (on_gpus, on_cpu) = (loss("cuda-stand-in"), loss("cpu"));
        assert!((on_gpus / on_cpu - 1.0).abs() < 0.05, "{flags}: {on_gpus} for {on_cpu}");
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn whole_models_pass_check_on_the_stand_in() {
    for model in ["convnet", "resnet18", "gpt2-tiny"] {
        let (report, _) = Place::new().run(&format!("check --device cuda-stand-in --only {model}"));
        assert_eq!(report["failed"], 0, "{report}");
    }
}

#[test]
fn a_batch_too_large_for_a_gpu_is_refused_with_one_that_fits() {
    let line = "bench -m resnet50 -b 512 --device cuda-stand-in";
    let said = Place::new().refuses(line, 1, &["GPU", "512"]);
    let advised = said.rsplit(|it: char| !it.is_ascii_digit()).find_map(|it| it.parse().ok());
    // The stand-in has 4 GiB, and an image takes about 100 MB, of which recomputing saves about half.
    assert!(advised.is_some_and(|size: usize| (48..96).contains(&size)), "{said}");
}

#[test]
fn check_prints_a_table_and_goes_on_past_a_failure() {
    let place = Place::new();
    let table = place.command("check --only pools").output().unwrap();
    assert!(table.status.success(), "{}", messages(&table));
    assert_mentions(
        &String::from_utf8_lossy(&table.stdout),
        &["max pools", "bf16", "6 of 6 passed"],
    );
    place.refuses("check --only nothing", 2, &["`nothing`", "layer norm"]);

    // With no compiler to be found, every case fails on the stand-in.
    let mut broken = place.command("check --only pools --device cuda-stand-in --json");
    let broken =
        broken.env("PATH", "").env("XDG_CACHE_HOME", place.path("cache")).output().unwrap();
    assert_eq!(broken.status.code(), Some(1));
    let report: serde_json::Value = serde_json::from_slice(&broken.stdout).unwrap();
    assert_eq!(report["failed"], 6);
    assert_mentions(report["checks"][5]["failure"].as_str().unwrap(), &["C++ compiler"]);
}

/// Lets so many more batches through.
struct StopAfter(u32);

impl Monitor for StopAfter {
    fn observe(&mut self, event: Event<'_>) {
        self.0 -= u32::from(matches!(event, Event::Step { .. }));
    }

    fn should_stop(&mut self) -> bool {
        self.0 == 0
    }
}
