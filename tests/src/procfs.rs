//! What a process has, as `/proc` tells it.

use std::fs;

/// The lines of a process's memory map that contain `name`, such as `memfd:spinlane-pool`.
pub fn mappings(process_id: u32, name: &str) -> Vec<String> {
    let maps = fs::read_to_string(format!("/proc/{process_id}/maps")).expect("read the memory map");
    maps.lines().filter(|line| line.contains(name)).map(String::from).collect()
}

/// What this process's descriptors refer to, sorted.
pub fn descriptors() -> Vec<String> {
    let entries = fs::read_dir("/proc/self/fd").expect("list the descriptors");
    let targets = entries.flatten().flat_map(|entry| fs::read_link(entry.path()));
    let mut targets: Vec<_> = targets.map(|target| target.display().to_string()).collect();
    // That one is the listing itself.
    targets.retain(|target| !target.ends_with("/fd"));
    targets.sort();
    targets
}

/// The ids and names of this process's threads.
pub fn threads() -> Vec<(i32, String)> {
    let describe = |entry: fs::DirEntry| {
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        Some((entry.file_name().to_str()?.parse().ok()?, name.trim_end().to_owned()))
    };
    fs::read_dir("/proc/self/task").expect("list the threads").flatten().filter_map(describe).collect()
}

/// The id of this process's worker thread, if it has one.
pub fn worker_thread() -> Option<i32> {
    let is_worker = |name: &str| name.strip_prefix("spinlane-").is_some_and(|core| core.parse::<usize>().is_ok());
    threads().into_iter().find(|(_, name)| is_worker(name)).map(|(id, _)| id)
}

/// How many descriptors a process has.
pub fn descriptor_count(process_id: u32) -> usize {
    fs::read_dir(format!("/proc/{process_id}/fd")).expect("list the descriptors").count()
}

/// The id of a child of the process's first thread.
pub fn child_of(process_id: u32) -> Option<i32> {
    let children = fs::read_to_string(format!("/proc/{process_id}/task/{process_id}/children")).ok()?;
    children.split_whitespace().next()?.parse().ok()
}

/// A field of the status of a thread or a process, such as `State`. It has none once it is gone.
pub fn try_status(thread_id: i32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{thread_id}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// The same for one that must exist.
pub fn status(thread_id: i32, field: &str) -> String {
    try_status(thread_id, field).expect("a live thread, and a field that the kernel has")
}

/// Whether a mask of signals in its status, such as `SigBlk`, has this one.
pub fn has_signal(thread_id: i32, mask: &str, signal: i32) -> bool {
    u64::from_str_radix(&status(thread_id, mask), 16).expect("a mask") >> (signal - 1) & 1 == 1
}

/// Whether a process has exited, whether or not it has been waited for.
pub fn has_ended(process_id: i32) -> bool {
    try_status(process_id, "State").is_none_or(|state| state.starts_with('Z'))
}
