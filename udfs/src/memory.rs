//! How much memory there is.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use sysinfo::{MemoryRefreshKind, System};

/// The memory of this machine, or of its container, Slurm job or systemd unit if that has less.
pub fn machine_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        // A platform that does not tell has no limit.
        let machine = usize::try_from(system.total_memory()).ok().filter(|&bytes| bytes > 0);
        machine
            .into_iter()
            .chain(cgroup_limit(Path::new("/sys/fs/cgroup"), &groups))
            .min()
            .unwrap_or(usize::MAX)
    });
    *BYTES
}

/// The least limit of a process's control groups and of those above them. sysinfo reads only the topmost.
///
/// `groups` has a line `number:controllers:path` for each hierarchy. That of version 2 lists no controllers.
fn cgroup_limit(mount: &Path, groups: &str) -> Option<usize> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (folder, file) = match controllers {
            "" => ("", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => ("memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group: &Path| {
            fs::read_to_string(mount.join(folder).join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit).min()
    });
    limits.min()
}

/// The size of a context's memory pool, or of the machine's memory if the pool has no limit.
pub fn pool_size(runtime: &RuntimeEnv) -> usize {
    match runtime.memory_pool.memory_limit() {
        MemoryLimit::Finite(limit) => limit,
        _ => machine_memory(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_of_a_nested_group_is_the_least_above_it() {
        let mount = tempfile::TempDir::new().unwrap();
        let files = [
            ("slurm/memory.max", "max\n"),
            ("slurm/job/memory.max", "4096\n"),
            ("slurm/job/step/memory.max", "8192\n"),
            ("memory/unit/memory.limit_in_bytes", "2048\n"),
        ];
        for (file, limit) in files.map(|(file, limit)| (mount.path().join(file), limit)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(cgroup_limit(mount.path(), "0::/slurm/job/step\n"), Some(4096));
        assert_eq!(cgroup_limit(mount.path(), "5:cpu:/slurm\n4:blkio,memory:/unit/inner\n"), Some(2048));
        assert_eq!(cgroup_limit(mount.path(), "0::/slurm\n"), None);
    }
}
