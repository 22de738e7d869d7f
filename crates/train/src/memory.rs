//! How much memory the process may take, and how much it has taken.

use std::fs;
use std::path::Path;

use sysinfo::{MemoryRefreshKind, System};

use crate::task::Model;
use crate::{Error, Learner, Result};

/// Code, stacks, plans and the buffers of files.
const PROCESS_BYTES: u64 = 48 << 20;

/// The memory that is free for this process: the machine's, or less under a cgroup's limit.
pub(crate) fn available_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free_in_cgroup = free_in_cgroups(&membership, Path::new("/sys/fs/cgroup"));
    system.available_memory().min(free_in_cgroup.unwrap_or(u64::MAX))
}

/// The least room under any limit from this process's cgroup up to the root. Slurm and systemd
/// set theirs on the way. Cached files do not count as taken, as the kernel drops them at need.
fn free_in_cgroups(membership: &str, mount: &Path) -> Option<u64> {
    let free_in = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, taken) = match controllers {
            "" => (mount.to_owned(), "memory.max", "anon "),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let levels = Path::new(group.trim_start_matches('/')).ancestors().map(|it| root.join(it));
        let free = levels.filter_map(|level| {
            let taken = number_after(taken, &level.join("memory.stat")).unwrap_or(0);
            Some(number_after("", &level.join(limit))?.saturating_sub(taken))
        });
        free.min()
    };
    membership.lines().filter_map(free_in).min()
}

fn number_after(prefix: &str, file: &Path) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(prefix))?.split_whitespace().next()?.parse().ok()
}

/// The largest resident size that this process has had.
#[cfg(target_os = "linux")]
pub(crate) fn peak_bytes() -> Option<u64> {
    // `getrusage` would start from the peak of the process that launched this one.
    Some(number_after("VmHWM:", Path::new("/proc/self/status"))? * 1024)
}

/// The largest resident size that this process has had.
#[cfg(all(unix, not(target_os = "linux")))]
pub(crate) fn peak_bytes() -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    Some(getrusage(UsageWho::RUSAGE_SELF).ok()?.max_rss() as u64 * unit)
}

#[cfg(not(unix))]
pub(crate) fn peak_bytes() -> Option<u64> {
    None
}

/// What the plan of `learner` may take, where so many workers share the machine. Some is left for
/// batches and for the kernels' scratch memory.
pub(crate) fn room_for_plan(learner: &Learner, on_machine: usize) -> u64 {
    let free = learner
        .engine()
        .free_device_bytes()
        .unwrap_or_else(|| available_bytes() / on_machine as u64);
    free.saturating_sub(PROCESS_BYTES) / 10 * 9
}

/// The memory that a job takes on one worker's device, or an error with the largest batch size that fits.
/// The host holds `buffers` batches, and `engine_bytes` is what the engine needs for a batch size.
pub(crate) fn check_job(
    model: &Model,
    learner: &mut Learner,
    (batch_size, buffers): (usize, usize),
    engine_bytes: impl Fn(&mut Learner, usize) -> Result<usize>,
) -> Result<u64> {
    let (workers, neighbours) = (learner.team().size(), learner.team().on_machine() as u64);
    let batches = |size: usize, count: usize| {
        model.batch_bytes(size.div_ceil(workers)).saturating_mul(count as u64)
    };
    let available_bytes = || available_bytes() / neighbours;
    let free_on_gpu = learner.engine().free_device_bytes();
    let available = free_on_gpu.unwrap_or_else(available_bytes);
    // A GPU holds the batch that it is being sent.
    let beside_engine = if free_on_gpu.is_some() { 1 } else { buffers };
    let needed = check_batch(batch_size, (available, free_on_gpu.is_some()), |size| {
        match batches(size, beside_engine) {
            // Such a batch may be too large even to plan.
            outside if outside > available => Ok(outside),
            outside => Ok(outside + engine_bytes(learner, size)? as u64),
        }
    })?;
    if free_on_gpu.is_some() {
        check_batch(batch_size, (available_bytes(), false), |size| Ok(batches(size, buffers + 1)))?;
    }
    Ok(needed)
}

fn check_batch(
    batch_size: usize,
    (available, on_gpu): (u64, bool),
    mut bytes_for: impl FnMut(usize) -> Result<u64>,
) -> Result<u64> {
    let needed = bytes_for(batch_size)?.saturating_add(PROCESS_BYTES);
    if needed <= available {
        return Ok(needed);
    }
    // The advice must still hold a moment later, when other programs have grown a little.
    let budget = available / 10 * 9;
    let (mut fits, mut too_large) = (0, batch_size);
    while too_large - fits > 1 {
        let middle = fits.midpoint(too_large);
        if bytes_for(middle)?.saturating_add(PROCESS_BYTES) <= budget {
            fits = middle;
        } else {
            too_large = middle;
        }
    }
    Err(Error::OutOfMemory {
        batch_size,
        needed,
        available,
        fits: (fits > 0).then_some(fits),
        on_gpu,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advises_the_largest_batch_that_fits_with_room_to_spare() {
        let advice = |batch_size, mebibytes: u64| match check_batch(
            batch_size,
            (mebibytes << 20, false),
            |size| Ok((size as u64 * 10) << 20),
        ) {
            Err(Error::OutOfMemory { fits, .. }) => Err(fits),
            other => Ok(other.unwrap() >> 20),
        };
        assert_eq!(advice(95, 1000), Ok(998));
        assert_eq!(advice(96, 1000), Err(Some(85)));
        assert_eq!(advice(96, 50), Err(None));
    }

    #[test]
    fn finds_the_tightest_limit_of_either_cgroup_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.stat", "anon_thp 7\nanon 100\nfile 800\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 1\ntotal_rss 20\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let free = |membership| free_in_cgroups(membership, mount.path());
        assert_eq!(free("0::/job/step\n"), Some(900));
        assert_eq!(free("5:cpu:/\n4:memory:/docker/unseen\n0::/\n"), Some(480));
        assert_eq!(free("0::/\n"), None);
    }
}
