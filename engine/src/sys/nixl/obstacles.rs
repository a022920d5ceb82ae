//! What on this host keeps UCX from working. NIXL's C API says only that a call has failed.

use std::path::Path;

use rustix::fs::{Access, access, statvfs};

use super::ucx::UcxSettings;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::check_spare_descriptors;

/// UCX takes about half of this for each agent.
const SHARED_MEMORY_BYTES: u64 = 8 << 20;
/// UCX aborts if it cannot start its thread, which is among the first things that take descriptors.
const DESCRIPTORS_TO_START: usize = 16;
/// UCX opens a socket to choose its protocol for each kind of transfer. If that fails, it remembers for good that
/// there is none. So a new connection and a first read start only with some descriptors to spare.
const DESCRIPTORS_TO_CHOOSE_PROTOCOLS: usize = 8;
/// What a call that failed for want of descriptors may have given back since.
const DESCRIPTORS_GIVEN_BACK: usize = 64;

/// Names the entries of `NET_DEVICES` that are no device of this host.
pub(super) fn missing_devices(settings: &UcxSettings) -> Option<String> {
    let list =
        settings.get("NET_DEVICES").filter(|list| !list.eq_ignore_ascii_case("all") && !list.starts_with('^'))?;
    let exists = |name: &str| match name.split_once(':') {
        Some((device, port)) => Path::new("/sys/class/infiniband").join(device).join("ports").join(port).exists(),
        None => FOLDERS.iter().any(|folder| Path::new(folder).join(name).exists()),
    };
    const FOLDERS: [&str; 2] = ["/sys/class/net", "/sys/class/infiniband"];
    // UCX alone knows what a range stands for.
    let missing: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.contains('[') && !exists(name)).collect();
    let entries = FOLDERS.iter().flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
    let mut present: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    present.sort();
    let present = present.join(", ");
    (!missing.is_empty())
        .then(|| format!("UCX_NET_DEVICES names {missing:?}, but this host's network devices are: {present}"))
}

/// UCX does not start if its transport through `/dev/shm` is allowed and cannot work.
pub(super) fn unusable_shared_memory(settings: &UcxSettings) -> Option<String> {
    if !settings.allows_transport(&["posix", "mm", "sm", "shm"]) || settings.get("POSIX_DIR").is_some() {
        return None;
    }
    match access("/dev/shm", Access::WRITE_OK).and_then(|()| statvfs("/dev/shm")) {
        Err(cause) => Some(format!("UCX cannot write to /dev/shm: {cause}")),
        // A file system without a limit reports no blocks.
        Ok(space) if space.f_blocks > 0 && space.f_bavail * space.f_frsize < SHARED_MEMORY_BYTES => {
            Some(format!("/dev/shm has only {} bytes free for UCX", space.f_bavail * space.f_frsize))
        }
        Ok(_) => None,
    }
}

pub(super) fn check_descriptors_to_start() -> Result<()> {
    fewer_descriptors_than(DESCRIPTORS_TO_START)
        .map_or(Ok(()), |cause| Err(Error::new(ErrorKind::System, format!("NIXL cannot start: {cause}"))))
}

pub(super) fn check_descriptors_to_choose_protocols() -> Result<()> {
    fewer_descriptors_than(DESCRIPTORS_TO_CHOOSE_PROTOCOLS)
        .map_or(Ok(()), |cause| Err(Error::new(ErrorKind::System, format!("NIXL cannot reach the peer: {cause}"))))
}

/// Names a shortage of descriptors, if that may be why a call has just failed.
pub(super) fn lack_of_descriptors() -> Option<String> {
    fewer_descriptors_than(DESCRIPTORS_GIVEN_BACK)
}

fn fewer_descriptors_than(count: usize) -> Option<String> {
    let spare = check_spare_descriptors(count);
    spare.err().map(|cause| format!("the process is short of descriptors ({cause}); raise the limit with `ulimit -n`"))
}
