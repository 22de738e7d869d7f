//! `--device`, without a GPU.

use shardwise::Device;
use shardwise::jobs::{self, Event, Monitor, TrainOptions};

use crate::support::{Place, assert_mentions, messages, number};

#[test]
fn a_gpu_that_is_missing_is_explained_before_any_folder_is_made() {
    let place = Place::new();
    for line in ["train -d data -o run --device cuda", "bench --device cuda"] {
        let output = place.command(line).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{}", messages(&output));
        assert_mentions(&messages(&output), &["NVIDIA"]);
    }
    assert!(!place.path("run").exists());
    place.refuses("train --device tpu", 2, &["cpu, cuda]"]);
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
