//! The sockets of a daemon that serves several devices, and finding the one for a device.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::client::gpu_of;
use super::connection::{CancelCheck, DaemonConnection};
use super::wire;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Device;
use crate::net::socket_path;

/// The first device's socket is `path` itself, and the others' are `path.1`, `path.2` and so on.
pub fn numbered_socket(path: &Path, position: usize) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    if position > 0 {
        name.push(format!(".{position}"));
    }
    name.into()
}

/// The first of the numbered sockets whose memory lies on `device`. GPUs are compared by UUID, since the daemon
/// may number them otherwise. A timeout waits for the first socket, which a daemon opens last.
pub fn find_socket(
    path: &Path,
    device: Device,
    timeout: Option<Duration>,
    must_cancel: fn() -> bool,
) -> Result<PathBuf> {
    let wanted = device.context()?.map(|context| context.uuid);
    let must_cancel = || Some(CancelCheck(Arc::new(must_cancel)));
    let has_device = |mut connection: DaemonConnection| {
        let store_device = connection.call(&wire::GetRuntimeStateRequest {})?.spinlane_site;
        Ok::<_, Error>(store_device.is_some() && gpu_of(store_device) == wanted)
    };
    if has_device(DaemonConnection::open_when_listening(&socket_path(path)?, timeout, must_cancel())?)? {
        return Ok(path.into());
    }
    for socket in (1..).map(|position| numbered_socket(path, position)).take_while(|socket| socket.exists()) {
        match DaemonConnection::open(&socket_path(&socket)?, timeout, must_cancel()).and_then(has_device) {
            Ok(true) => return Ok(socket),
            // A daemon that was killed leaves its sockets.
            Err(error) if error.kind() != ErrorKind::Unreachable => return Err(error),
            _ => {}
        }
    }
    let cure = if wanted.is_some() { "--device all" } else { "--device cpu" };
    Err(Error::invalid(format!("the store at {path:?} has no memory on {device}; start it with `{cure}`")))
}
