//! `--device`, without a GPU.

use crate::support::{Place, assert_mentions, messages};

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
