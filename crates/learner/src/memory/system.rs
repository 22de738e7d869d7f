//! How much memory the process may take, and how much it has taken.

use std::fs;
use std::path::Path;

use sysinfo::{MemoryRefreshKind, System};

/// The memory that is free for this process: the machine's, or less under a cgroup's limit.
pub fn available_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    // On macOS, what is "available" includes the pages that other programs are using.
    if cfg!(target_vendor = "apple") {
        return system.total_memory().saturating_sub(system.used_memory());
    }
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
            "" => (mount.to_owned(), "memory.max", ["anon ", "shmem "]),
            "memory" => {
                (mount.join("memory"), "memory.limit_in_bytes", ["total_rss ", "total_shmem "])
            }
            _ => return None,
        };
        let levels = Path::new(group.trim_start_matches('/')).ancestors().map(|it| root.join(it));
        let free = levels.filter_map(|level| {
            let taken = sum_after(taken, &level.join("memory.stat"));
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

fn sum_after(prefixes: [&str; 2], file: &Path) -> u64 {
    prefixes.into_iter().filter_map(|prefix| number_after(prefix, file)).sum()
}

/// What this process holds now, apart from mapped files.
#[cfg(target_os = "linux")]
pub fn held_bytes() -> u64 {
    sum_after(["RssAnon:", "RssShmem:"], Path::new("/proc/self/status")) * 1024
}

/// What this process holds now. Only Linux tells mapped files apart, so here they count too.
#[cfg(not(target_os = "linux"))]
pub fn held_bytes() -> u64 {
    use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate};
    let (mut system, own) = (System::new(), Pid::from_u32(std::process::id()));
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    system.process(own).map_or(0, |it| it.memory())
}

/// The largest resident size that this process has had.
#[cfg(target_os = "linux")]
pub fn peak_bytes() -> Option<u64> {
    // `getrusage` would start from the peak of the process that launched this one.
    Some(number_after("VmHWM:", Path::new("/proc/self/status"))? * 1024)
}

/// The largest resident size that this process has had.
#[cfg(all(unix, not(target_os = "linux")))]
pub fn peak_bytes() -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    Some(getrusage(UsageWho::RUSAGE_SELF).ok()?.max_rss() as u64 * unit)
}

#[cfg(not(unix))]
pub fn peak_bytes() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_tightest_limit_of_either_cgroup_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.stat", "anon_thp 7\nanon 70\nfile 800\nshmem 30\n"),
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
