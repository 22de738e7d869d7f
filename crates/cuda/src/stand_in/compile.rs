//! Compiles kernels for the host with `$CXX`, or else `c++`, and loads them.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use libloading::Library;

use crate::launch::Launch;
use crate::source::{HEADERS, HEADERS_HASH, Source};
use crate::{CudaError, Result, Schedule, cache};

const SHIM_HEADER: &str = include_str!("../../kernels/stand_in.h");
const SHIM: &str = include_str!("../../kernels/stand_in.cpp");
const COMMON_FLAGS: &str = "-std=c++17 -shared -fPIC -fno-strict-aliasing";
/// A GPU faults on an access that is not aligned, so the host must too. The shim brings the libraries.
const KERNEL_FLAGS: &str = "-include stand_in.h -fsanitize=alignment \
    -fsanitize-undefined-trap-on-error -nostdlib -fno-exceptions -fno-asynchronous-unwind-tables \
    -fvisibility-inlines-hidden -pipe";

/// Takes the arguments, the grid's three sizes, the threads and the shared bytes. 0 is success.
pub(super) type Entry = unsafe extern "C" fn(*const u64, u32, u32, u32, u32, u32) -> i32;

/// The entry of each launch that is a kernel.
pub(super) fn entries(schedule: &Schedule) -> Result<Vec<Option<Entry>>> {
    static LOADED: Mutex<BTreeMap<Source, Entry>> = Mutex::new(BTreeMap::new());
    let loaded = || LOADED.lock().expect("no holder panics");
    let mut sources = Source::all_in(schedule);
    sources.retain(|source| !loaded().contains_key(source));
    if !sources.is_empty() {
        let new = load(sources.iter()).map_err(|cause| CudaError::Compile(cause.to_string()))?;
        loaded().extend(sources.into_iter().zip(new));
    }
    let entry = |launch: &Launch| match launch {
        Launch::Kernel(kernel) => Some(loaded()[&Source::of(kernel)]),
        _ => None,
    };
    Ok(schedule.launches.iter().map(entry).collect())
}

/// Those that the cache lacks are compiled together, and the cache names their library for each.
fn load<'a>(
    sources: impl Iterator<Item = &'a Source> + Clone,
) -> Result<Vec<Entry>, Box<dyn Error>> {
    let version = cache::hash([SHIM_HEADER, SHIM, COMMON_FLAGS, KERNEL_FLAGS].concat());
    let shim = cache::path(&version)?;
    if !shim.exists() {
        build(SHIM, "-O2", None, &shim)?;
    }
    let key = |text: &str| format!("host {version} {} {text}", *HEADERS_HASH);
    let library_of = |source: &Source| {
        let file = PathBuf::from(String::from_utf8(cache::get(&key(&source.text))?).ok()?);
        file.exists().then_some(file)
    };
    let missing: Vec<_> = sources.clone().filter(|source| library_of(source).is_none()).collect();
    if !missing.is_empty() {
        let text: String = missing.iter().map(|source| &source.text[..]).collect();
        let library = cache::path(&format!("library of {}", key(&text)))?;
        // On a test's small tensors, only attention runs for longer than optimising it takes.
        let level = u8::from(text.contains("attention"));
        build(&text, &format!("-O{level} {KERNEL_FLAGS}"), Some(&shim), &library)?;
        let name = library.to_string_lossy();
        missing.iter().for_each(|source| cache::put(&key(&source.text), name.as_bytes()));
    }
    // SAFETY: the library is this module's own, it is never unloaded, and `KERNEL` gives the type.
    let entry = |source: &Source| unsafe {
        let library = Library::new(library_of(source).ok_or("the cache cannot be written")?)?;
        Ok(*Box::leak(Box::new(library)).get::<Entry>(&source.entry[..])?)
    };
    sources.map(entry).collect()
}

fn build(
    text: &str,
    flags: &str,
    linked: Option<&Path>,
    library: &Path,
) -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir_in(library.parent().expect("an entry is in a folder"))?;
    for (name, text) in HEADERS.iter().chain(&[("stand_in.h", SHIM_HEADER), ("unit.cpp", text)]) {
        fs::write(folder.path().join(name), text)?;
    }
    // As in a makefile, the variable may hold several words, such as `ccache g++`.
    let mut compiler = Command::new("sh");
    compiler.args(["-c", r#"exec ${CXX:-c++} "$@""#, "the stand-in's compiler"]);
    compiler.current_dir(&folder).args(COMMON_FLAGS.split(' ').chain(flags.split(' ')));
    let done = compiler.args(["unit.cpp", "-o", "unit.so"]).args(linked).output();
    let done = done.map_err(|cause| format!("the stand-in needs a C++ compiler: {cause}"))?;
    if !done.status.success() {
        return Err(String::from_utf8_lossy(&done.stderr).into());
    }
    Ok(fs::rename(folder.path().join("unit.so"), library)?)
}
