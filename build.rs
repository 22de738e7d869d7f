//! Packs the binary's relocations. Every start reads them all, and unpacked they are a tenth of a
//! small job's memory.

use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| env::var(name).unwrap_or_default();
    // Some linkers refuse the option, and another sysroot has another C library.
    let is_usual = !variable("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if variable("TARGET").ends_with("linux-gnu") && is_usual && libc_unpacks() == Some(true) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

/// Whether the C library that the linker finds can load them, as glibc can from 2.36.
fn libc_unpacks() -> Option<bool> {
    let linker = env::var_os("RUSTC_LINKER").unwrap_or_else(|| "cc".into());
    let path = Command::new(linker).arg("-print-file-name=libc.so.6").output().ok()?.stdout;
    let libc = fs::read(str::from_utf8(&path).ok()?.trim_end()).ok()?;
    let version = b"GLIBC_ABI_DT_RELR";
    Some(libc.windows(version.len()).any(|it| it == version))
}
