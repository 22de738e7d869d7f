//! How many threads are worth starting.

use std::num::NonZero;

/// The physical cores that this process may use, within its container's quota. A second thread on a
/// core would only share its multipliers, and halve the cache that blocks are sized for.
pub fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    physical_cores().map_or(allowed, |physical| physical.clamp(1, allowed))
}

#[cfg(target_os = "linux")]
fn physical_cores() -> Option<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let allowed = sched_getaffinity(None).ok()?;
    count_cores((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)), "/sys/devices/system/cpu")
}

#[cfg(not(target_os = "linux"))]
fn physical_cores() -> Option<usize> {
    sysinfo::System::physical_core_count()
}

/// Logical CPUs are on one core if they have the same list of siblings.
#[cfg(target_os = "linux")]
fn count_cores(cpus: impl Iterator<Item = usize>, root: &str) -> Option<usize> {
    let siblings =
        |cpu| std::fs::read(format!("{root}/cpu{cpu}/topology/thread_siblings_list")).ok();
    Some(cpus.map(siblings).collect::<Option<std::collections::HashSet<_>>>()?.len())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;

    #[test]
    fn siblings_count_once_and_only_where_they_are_allowed() {
        let root = tempfile::tempdir().unwrap();
        // Two cores of two threads, and two of one, as on Intel's laptops.
        for (cpu, siblings) in ["0-1", "0-1", "2-3", "2-3", "4", "5"].into_iter().enumerate() {
            let folder = root.path().join(format!("cpu{cpu}/topology"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("thread_siblings_list"), siblings).unwrap();
        }
        let count = |cpus: &[usize]| {
            super::count_cores(cpus.iter().copied(), root.path().to_str().unwrap())
        };
        assert_eq!(count(&[0, 1, 2, 3, 4, 5]), Some(4));
        assert_eq!([count(&[0, 1]), count(&[1, 2])], [Some(1), Some(2)]);
        assert_eq!(count(&[0, 6]), None);
    }
}
