//! The text that a compiler is given for a kernel.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::{LazyLock, Mutex};
use std::thread;

use crate::launch::{Kernel, Launch};
use crate::{Result, Schedule, cache};

macro_rules! headers {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../kernels/", $name)))),*]
    };
}

/// The name and the text of each header.
pub(crate) const HEADERS: &[(&str, &str)] = &headers![
    "attention.cuh",
    "attention_cached.cuh",
    "attention_cores.cuh",
    "attention_gradient.cuh",
    "attention_tensor_cores.cuh",
    "compress_narrow.cuh",
    "compress_sparse.cuh",
    "epilogue.cuh",
    "fold.cuh",
    "formula.cuh",
    "functions.cuh",
    "heads.cuh",
    "layer_norm.cuh",
    "pool.cuh",
    "prelude.cuh",
    "reduce.cuh",
    "rows.cuh",
    "scan.cuh",
    "scatter_add.cuh",
    "softmax_loss.cuh",
    "stages.cuh",
    "sums.cuh",
    "tensor_core.cuh",
    "tensor_core_stand_in.cuh",
    "update.cuh"
];

/// Changes with any header.
pub(crate) static HEADERS_HASH: LazyLock<String> =
    LazyLock::new(|| cache::hash(HEADERS.iter().map(|(_, text)| *text).collect::<String>()));

/// One instance of a kernel's template. Sizes are arguments, so few are needed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Source {
    pub text: String,
    /// Starts with the template's name, for profilers.
    pub entry: String,
}

impl Source {
    pub fn of(kernel: &Kernel) -> Self {
        let (ty, words) = (&kernel.instance.ty, kernel.instance.words.len());
        let template: String = ty.chars().take_while(char::is_ascii_alphanumeric).collect();
        let entry = format!("{template}_{}", &cache::hash(ty)[..16]);
        Self {
            text: format!("#include \"{}\"\nKERNEL({entry}, {words}, {ty})\n", kernel.header),
            entry,
        }
    }

    /// Each that `schedule` needs.
    pub fn all_in(schedule: &Schedule) -> BTreeSet<Self> {
        let kernels = schedule.launches.iter().filter_map(|launch| match launch {
            Launch::Kernel(kernel) => Some(Self::of(kernel)),
            _ => None,
        });
        kernels.collect()
    }
}

/// Applies `compile` to each of `jobs`, on all cores and in any order.
pub(crate) fn compile_all<J: Send, T: Send>(
    jobs: Vec<J>,
    compile: impl Fn(J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(jobs.len());
    let jobs = Mutex::new(jobs);
    let next = || jobs.lock().expect("popping does not panic").pop();
    let work = || std::iter::from_fn(next).map(&compile).collect::<Vec<_>>();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|it| it.join().expect("compiling does not panic")).collect()
    })
}
