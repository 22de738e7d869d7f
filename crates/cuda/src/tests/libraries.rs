//! NVIDIA's own libraries judge the kernels and the symbols. Neither needs a GPU.

use std::collections::BTreeSet;
use std::fs;

use super::graphs::{A100, H100, all};
use super::transfers::{COMPRESSIONS, schedule};
use crate::gpu::libraries::Part;
use crate::gpu::nvrtc::compile;
use crate::source::{HEADERS, Source, compile_all};

fn words(text: &str) -> BTreeSet<&str> {
    text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_').collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_ampere_and_hopper() {
    let mut compiled = String::new();
    for target in [H100, A100] {
        let sums = COMPRESSIONS.map(|compression| schedule(target, compression, 1000));
        let schedules = all(target).map(|it| it.schedule).chain(sums);
        let sources: BTreeSet<_> = schedules.flat_map(|it| Source::all_in(&it)).collect();
        // Kernels that share a header share a unit too, as reading it takes half of the time.
        let mut texts: Vec<_> = sources.into_iter().map(|source| source.text).collect();
        if !compiled.is_empty() {
            // Only attention's code depends on the GPU. Of the rest, the second takes what is new to it, and
            // every eighth instance.
            let mut turns = (0..8).cycle();
            texts.retain(|text| {
                turns.next() == Some(0) || text.contains("attention") || !compiled.contains(text)
            });
        }
        let alike = texts.chunk_by(|a, b| a.lines().next() == b.lines().next());
        let units: Vec<_> = alike.flat_map(|it| it.chunks(16)).map(<[_]>::concat).collect();
        compiled.extend(texts);
        let codes = compile_all(units, |unit| compile(&unit, target.capability));
        assert!(
            codes
                .unwrap_or_else(|cause| panic!("{cause}"))
                .iter()
                .all(|code| code.starts_with(b"\x7fELF"))
        );
    }

    // Each struct of the kernels that the lowering names was among them.
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/lower")).unwrap();
    let lowering: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let compiled = words(&compiled);
    for (_, header) in HEADERS {
        for after in header.split("struct ").skip(1) {
            let name: String = after.chars().take_while(char::is_ascii_alphanumeric).collect();
            let is_named = [format!("\"{name}<"), format!("\"{name}\"")]
                .iter()
                .any(|it| lowering.contains(it));
            assert!(
                name.is_empty() || !is_named || compiled.contains(&name[..]),
                "{name} was never compiled"
            );
        }
    }
}

#[test]
#[ignore = "needs NVIDIA's wheels"]
fn every_foreign_function_exists() {
    // Loading looks each one up.
    let [nvrtc, ..] =
        [Part::Nvrtc, Part::CublasLt, Part::Cudnn, Part::Nccl].map(|part| part.load().unwrap());
    // No wheel has the driver, but the header that declares its functions is beside NVRTC.
    let header =
        nvrtc.wheel.as_ref().expect("NVRTC is from a wheel").with_file_name("../include/cuda.h");
    let header = fs::read_to_string(header).unwrap();
    let declared = words(&header);
    assert!(!declared.contains("cuMemAlloc_v9"));
    for function in Part::Driver.functions() {
        assert!(declared.contains(function), "{function}");
    }
}
