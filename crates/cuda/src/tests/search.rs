//! Which copies of NVIDIA's libraries are taken.

use std::fs;

use super::mocks::{self, Machine};
use crate::gpu::libraries::Part::{self, *};

/// Prints each library's version and environment, and every one that is in the process.
fn report() {
    for part in [Nvrtc, CublasLt, Cudnn, Nccl] {
        match part.load() {
            Ok(found) => {
                let wheel = found.wheel.as_ref().map(|it| it.display().to_string());
                println!("{part:?} {} {}", found.release, wheel.as_deref().unwrap_or("system"));
            }
            Err(cause) => println!("{cause}"),
        }
    }
    println!("{}", fs::read_to_string("/proc/self/maps").unwrap());
}

#[track_caller]
fn assert_has(machine: &Machine, lines: &[&str]) -> String {
    let report = machine.run_this_test();
    lines.iter().for_each(|line| assert!(report.contains(line), "{line:?} is not in:\n{report}"));
    report
}

fn machine_with(libraries: &[(&str, Part, usize, usize)]) -> Machine {
    let machine = Machine::new();
    for &(place, part, release, cuda) in libraries {
        machine.install(place, part, release, cuda);
    }
    machine
}

#[test]
#[ignore = "needs a C++ compiler"]
fn an_old_library_gives_way_to_a_whole_newer_set() {
    if mocks::is_child() {
        return report();
    }
    let machine = machine_with(&[
        ("system", Driver, 130_000, 13),
        ("system", Nvrtc, 130_000, 13),
        ("system", CublasLt, 130_000, 13),
        ("system", Cudnn, 90_100, 13),
        ("system", Nccl, 22_100, 13),
        ("other", Nvrtc, 120_800, 12),
        ("other", CublasLt, 120_800, 12),
        ("other", Cudnn, 91_000, 12),
        ("other", Nccl, 22_700, 12),
    ]);
    let chosen =
        ["Nvrtc 120800 other", "CublasLt 120800 other", "Cudnn 91000 other", "Nccl 22700 other"];
    let report = assert_has(&machine, &chosen);
    assert!(!report.contains("system/libcudnn") && !report.contains("system/libnvrtc"), "{report}");

    machine.install("system", Cudnn, 90_500, 13);
    machine.install("system", Nccl, 21_800, 13);
    assert_has(&machine, &["Nvrtc 130000 system", "Cudnn 90500 system", "Nccl 22700 other"]);

    // A driver for CUDA 12 cannot run the system's set.
    machine.install("system", Driver, 120_800, 12);
    assert_has(&machine, &chosen);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn libraries_are_mixed_only_if_they_are_for_one_cuda() {
    if mocks::is_child() {
        return report();
    }
    let machine = machine_with(&[
        ("system", Driver, 130_000, 13),
        ("system", Nvrtc, 120_600, 12),
        ("system", CublasLt, 120_600, 12),
        ("system", Cudnn, 90_100, 12),
        ("active", Cudnn, 91_200, 13),
    ]);
    let refusal = [
        "no usable cuDNN for CUDA 12, as libcudnn.so.9 is too old, at 9.1, and active/",
        "libcudnn.so.9 is for CUDA 13",
        "nvidia-cudnn-cu12",
    ];
    assert_has(&machine, &refusal);

    machine.install("other", Cudnn, 91_000, 12);
    assert_has(&machine, &["Nvrtc 120600 system", "CublasLt 120600 system", "Cudnn 91000 other"]);
}
