//! How much host memory can still be had. Asking Linux for more brings the OOM killer, not an error.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

const CGROUPS: &str = "/sys/fs/cgroup";

pub(crate) struct HostLimits {
    /// Our cgroup (version 2) and those above it.
    cgroups: Vec<PathBuf>,
}

impl HostLimits {
    pub(crate) fn new() -> Self {
        let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = Path::new(CGROUPS).join(membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
        let can_limit = |folder: &&Path| folder.starts_with(CGROUPS) && folder.join("memory.max").exists();
        Self { cgroups: own.ancestors().filter(can_limit).map(PathBuf::from).collect() }
    }

    pub(crate) fn total_bytes(&self) -> usize {
        let limits = self.cgroups.iter().filter_map(|cgroup| number_in(cgroup, "memory.max"));
        limits.fold(machine_bytes("MemTotal:"), usize::min)
    }

    pub(crate) fn available_bytes(&self) -> usize {
        self.cgroups.iter().filter_map(|cgroup| available_in(cgroup)).fold(machine_bytes("MemAvailable:"), usize::min)
    }
}

/// How many more bytes of host memory this process can have, within the machine and its cgroups.
pub fn available_host_bytes() -> usize {
    HostLimits::new().available_bytes()
}

/// With no `/proc` there is no known limit.
fn machine_bytes(name: &str) -> usize {
    let kibibytes = read_to_string("/proc/meminfo").ok().and_then(|table| field(&table, name));
    kibibytes.map_or(usize::MAX, |kibibytes| kibibytes.saturating_mul(1024))
}

fn available_in(cgroup: &Path) -> Option<usize> {
    let (limit, used) = (number_in(cgroup, "memory.max")?, number_in(cgroup, "memory.current")?);
    let statistics = read_to_string(cgroup.join("memory.stat")).ok()?;
    let page_cache = field(&statistics, "active_file")? + field(&statistics, "inactive_file")?;
    Some(limit.saturating_sub(used.saturating_sub(page_cache)))
}

fn number_in(cgroup: &Path, file: &str) -> Option<usize> {
    read_to_string(cgroup.join(file)).ok()?.trim().parse().ok()
}

fn field(table: &str, name: &str) -> Option<usize> {
    table.split_ascii_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroups_limit_counts_and_its_page_cache_does_not() {
        let cgroup = std::env::temp_dir().join(format!("spinlane-headroom-{}", std::process::id()));
        std::fs::create_dir_all(&cgroup).unwrap();
        let write = |file: &str, text: &str| std::fs::write(cgroup.join(file), text).unwrap();
        write("memory.max", "1000\n");
        write("memory.current", "900\n");
        write("memory.stat", "file 800\nshmem 500\ninactive_file 200\nactive_file 100\n");
        let limits = HostLimits { cgroups: vec![cgroup.clone()] };
        assert_eq!((limits.total_bytes(), limits.available_bytes()), (1000, 400));
        write("memory.max", "max\n");
        assert!((1 << 20..limits.total_bytes()).contains(&limits.available_bytes()));
        std::fs::remove_dir_all(cgroup).unwrap();
    }
}
