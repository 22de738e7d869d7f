//! `bench` and `info`.

use crate::support::{Place, assert_mentions, messages, number};

#[test]
fn bench_figures_agree_with_each_other_and_with_the_model() {
    let place = Place::new();
    let (result, said) =
        place.run("bench --model convnet -b 4 --image-size 8 --steps 3 --device cpu --profile");
    assert_mentions(&said, &["conv4", "GFLOP/s", "kind of work"]);
    let seconds = number(&result["step_seconds"]);
    assert!((number(&result["samples_per_second"]) * seconds - 4.0).abs() < 1e-6);

    // Three passes for each layer, but the first needs no gradient for its input.
    let first = 64 * 9 * 32;
    let others = 64 * 9 * 32 * 32 + 16 * 9 * 32 * 64 + 16 * 9 * 64 * 64 + 256 * 10;
    let flops = f64::from(4 * 2 * (2 * first + 3 * others));
    assert!((number(&result["gflops"]) * 1e9 * seconds / flops - 1.0).abs() < 1e-6, "{result}");
    let layers = result["profile"]["layers"].as_array().unwrap();
    let profiled =
        layers.iter().map(|it| number(&it["forward_flops"]) + number(&it["backward_flops"]));
    assert_eq!(profiled.sum::<f64>(), flops);
    assert!(number(&result["peak_gflops"]) > 0.0);
    assert!((1e6..3e8).contains(&number(&result["peak_memory_bytes"])), "{result}");
    assert!(!place.path("runs").exists());
}

#[test]
fn simulated_threads_are_called_so_and_do_the_same_work() {
    let place = Place::new();
    let line = "bench -m convnet -b 16 --image-size 12 --steps 2";
    let [(real, of_real), (simulated, of_simulated)] = ["--threads", "--simulate-threads"]
        .map(|flag| place.run(&format!("{line} --profile {flag} 16")));
    assert!(of_real.contains(", threads 16") && of_simulated.contains(", simulated threads 16"));
    let flops = |it: &serde_json::Value| number(&it["gflops"]) * number(&it["step_seconds"]);
    assert!((flops(&real) / flops(&simulated) - 1.0).abs() < 1e-6);
    assert_eq!(
        (&real["simulated_threads"], &simulated["simulated_threads"]),
        (&().into(), &16.into())
    );
    assert!(simulated["peak_memory_bytes"].is_null());
    place.refuses(&format!("{line} --simulate-threads 2 --workers 2"), 2, &["--workers"]);
    place.refuses(&format!("{line} --simulate-threads 0"), 2, &["1 to 1024"]);
}

#[test]
fn bf16_says_where_it_brings_no_speed() {
    let place = Place::new();
    let (info, _) = place.run("info");
    let line = "bench -b 1 --image-size 4 --steps 1 --precision bf16";
    assert_eq!(info["fast_bf16"], !place.run(line).1.contains("brings no speed"));
    let output = place.command(line).env("SHARDWISE_ISA", "portable").output().unwrap();
    assert_mentions(&messages(&output), &["brings no speed"]);
}

#[test]
fn bench_comm_starts_its_workers_and_prints_one_result() {
    let place = Place::new();
    let (result, _) = place.run("bench-comm --bytes 4096 --workers 3");
    assert_eq!((&result["workers"], &result["transport"]), (&3.into(), &"shm".into()));
    assert!(number(&result["seconds"]) > 0.0);
    place.refuses("bench-comm --bytes 6", 2, &["multiple of 4"]);
    place.refuses("bench-comm --bytes 8 --transport mpi", 2, &["mpirun"]);
}
