//! How much host memory can still be had. Asking Linux for more brings the OOM killer, not an error.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// Where a version of cgroups keeps a group's memory figures.
struct CgroupVersion {
    /// What comes before our group's path in `/proc/self/cgroup`.
    membership: &'static str,
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    page_cache: [&'static str; 2],
}

static CGROUP_VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        membership: ":memory:/",
        root: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
    CgroupVersion {
        membership: "0::/",
        root: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
];

pub(crate) struct HostLimits {
    /// Our cgroup and those above it.
    cgroups: Vec<(PathBuf, &'static CgroupVersion)>,
}

impl HostLimits {
    pub(crate) fn new() -> Self {
        let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let of_version = |version: &'static CgroupVersion| {
            let path =
                membership.lines().find_map(|line| line.split_once(version.membership)).map_or("", |(_, path)| path);
            let can_limit = |folder: &&Path| folder.starts_with(version.root) && folder.join(version.limit).exists();
            let own = Path::new(version.root).join(path);
            Vec::from_iter(own.ancestors().filter(can_limit).map(|folder| (folder.into(), version)))
        };
        Self { cgroups: CGROUP_VERSIONS.iter().flat_map(of_version).collect() }
    }

    pub(crate) fn total_bytes(&self) -> usize {
        let limits = self.cgroups.iter().filter_map(|(cgroup, version)| number_in(cgroup, version.limit));
        limits.fold(machine_bytes("MemTotal:"), usize::min)
    }

    pub(crate) fn available_bytes(&self) -> usize {
        let available = self.cgroups.iter().filter_map(|(cgroup, version)| available_in(cgroup, version));
        available.fold(machine_bytes("MemAvailable:"), usize::min)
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

fn available_in(cgroup: &Path, version: &CgroupVersion) -> Option<usize> {
    let (limit, used) = (number_in(cgroup, version.limit)?, number_in(cgroup, version.usage)?);
    let statistics = read_to_string(cgroup.join("memory.stat")).ok()?;
    let page_cache = field(&statistics, version.page_cache[0])? + field(&statistics, version.page_cache[1])?;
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
        let folder = tempfile::tempdir().unwrap();
        let cgroup = folder.path();
        let write = |file: &str, text: &str| std::fs::write(cgroup.join(file), text).unwrap();
        write("memory.max", "1000\n");
        write("memory.current", "900\n");
        write("memory.stat", "file 800\nshmem 500\ninactive_file 200\nactive_file 100\n");
        let limits = HostLimits { cgroups: vec![(cgroup.into(), &CGROUP_VERSIONS[1])] };
        assert_eq!((limits.total_bytes(), limits.available_bytes()), (1000, 400));
        write("memory.max", "max\n");
        assert!((1 << 20..limits.total_bytes()).contains(&limits.available_bytes()));

        write("memory.limit_in_bytes", "2000\n");
        write("memory.usage_in_bytes", "900\n");
        write("memory.stat", "inactive_file 1\nactive_file 1\ntotal_inactive_file 200\ntotal_active_file 100\n");
        let limits = HostLimits { cgroups: vec![(cgroup.into(), &CGROUP_VERSIONS[0])] };
        assert_eq!((limits.total_bytes(), limits.available_bytes()), (2000, 1400));
    }
}
