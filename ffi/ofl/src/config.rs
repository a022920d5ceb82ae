//! ofl's configs, and the engine's that they stand for.

use std::ffi::{CStr, c_char, c_int};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use spinlane::Idle;
use spinlane::rpc::{Backend, ClientConfig, MAX_INFLIGHT, ServerConfig};

use crate::failure::{EINVAL, Failure, Result};

const BACKENDS: [Backend; 2] = [Backend::Tcp, Backend::Rdma];
/// What `spin_us` is when the user has not given it: 0 from C, and this from every `ofl.py`.
const PYTHONS_DEFAULT_SPIN_US: i64 = 200_000;
/// Long enough for calls that follow each other at once, and too short to show as load.
const TCP_SPIN_US: i64 = 200;

#[repr(C)]
pub struct ofl_client_config {
    backend: c_int,
    server_ip: *const c_char,
    server_port: u16,
    local_ip: *const c_char,
    rdma_device: *const c_char,
    rdma_port: c_int,
    gid_index: c_int,
    service: *const c_char,
    max_req_bytes: u32,
    max_resp_bytes: u32,
    max_inflight: u32,
    connect_timeout_ms: i64,
}

#[repr(C)]
pub struct ofl_server_config {
    bind_ip: *const c_char,
    port: u16,
    backends: c_int,
    rdma_device: *const c_char,
    rdma_port: c_int,
    gid_index: c_int,
    service: *const c_char,
    max_req_bytes: u32,
    max_resp_bytes: u32,
    max_inflight: u32,
    max_conns: u32,
    spin_us: i64,
}

fn or_default<T: Default + PartialEq>(value: T, default: T) -> T {
    if value == T::default() { default } else { value }
}

/// Null reads as empty.
///
/// # Safety
/// `start` is null or a C string.
unsafe fn text(start: *const c_char, name: &str) -> Result<String> {
    // SAFETY: the caller vouches for the string.
    let text = if start.is_null() { c"" } else { unsafe { CStr::from_ptr(start) } };
    text.to_str().map(String::from).map_err(|_| Failure::Text(EINVAL, format!("{name} is not UTF-8")))
}

/// # Safety
/// As for `text`.
unsafe fn address(start: *const c_char, name: &str) -> Result<IpAddr> {
    // SAFETY: the caller vouches for the string.
    let text = unsafe { text(start, name) }?;
    text.trim().parse().map_err(|_| Failure::Text(EINVAL, format!("{name} is {text:?}, but must be an IP address")))
}

/// The URL's options that select the GID.
///
/// # Safety
/// As for `text`.
unsafe fn gid_options(backend: Backend, device: *const c_char, port: c_int, index: c_int) -> Result<String> {
    if backend != Backend::Rdma {
        return Ok(String::new());
    }
    // SAFETY: the caller vouches for the string.
    let device = unsafe { text(device, "rdma_device") }?;
    if device.contains('&') {
        return Err(Failure::invalid("rdma_device is no device's name"));
    }
    Ok(format!("dev={device}&dev_port={}&gid={}", or_default(port, 1), index.max(-1)))
}

/// On a machine of one core, spinning only keeps a local peer from running. The CPU mask says nothing
/// of that, since callers pin their threads.
pub(crate) fn spin_for(spin: Duration) -> Idle {
    // SAFETY: `sysconf` takes no pointers.
    let has_spare_core = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } > 1;
    Idle::SpinThenPark(if has_spare_core { spin } else { Duration::ZERO })
}

impl ofl_client_config {
    /// Returns the config, and how to describe the client.
    ///
    /// # Safety
    /// Each string is null or a C string.
    pub(crate) unsafe fn read(&self) -> Result<(ClientConfig, String)> {
        let backend = BACKENDS.into_iter().find(|backend| backend.code() as c_int == self.backend);
        let backend = backend.ok_or(Failure::invalid("backend is neither OFL_BACKEND_TCP nor OFL_BACKEND_RDMA"))?;
        // SAFETY: the caller vouches for the strings.
        let (server, local, service, gid) = unsafe {
            let gid = gid_options(backend, self.rdma_device, self.rdma_port, self.gid_index)?;
            (
                address(self.server_ip, "server_ip")?,
                address(self.local_ip, "local_ip")?,
                text(self.service, "service")?,
                gid,
            )
        };
        let url = format!("{backend}://{}?bind={local}", SocketAddr::new(server, self.server_port));
        let config = ClientConfig::new(format!("{url}&{gid}"), &service)
            .max_request_bytes(self.max_req_bytes as usize)
            .max_reply_bytes(self.max_resp_bytes as usize)
            .max_inflight(or_default(self.max_inflight, 1) as usize)
            // Every range is in a registered region.
            .stage_replies(false);
        Ok((
            config,
            format!("{url} service={service:?} max_req={} max_resp={}", self.max_req_bytes, self.max_resp_bytes),
        ))
    }

    pub(crate) fn connect_timeout(&self) -> Duration {
        Duration::from_millis(or_default(self.connect_timeout_ms.max(0), 5000) as u64)
    }
}

impl ofl_server_config {
    /// Returns the config, and how to describe the server after its URLs.
    ///
    /// # Safety
    /// Each string is null or a C string.
    pub(crate) unsafe fn read(&self) -> Result<(ServerConfig, String)> {
        // SAFETY: the caller vouches for the strings.
        let (local, service) = unsafe { (address(self.bind_ip, "bind_ip")?, text(self.service, "service")?) };
        if local.is_unspecified() || self.port == 0 {
            return Err(Failure::invalid(
                "a server needs one address of this host as bind_ip, not 0.0.0.0, and a port",
            ));
        }
        let url = |backend| {
            // SAFETY: as above.
            let gid = unsafe { gid_options(backend, self.rdma_device, self.rdma_port, self.gid_index) }?;
            Ok(format!("{backend}://{}?{gid}", SocketAddr::new(local, self.port)))
        };
        let offered = BACKENDS.into_iter().filter(|backend| self.backends & 1 << backend.code() != 0);
        let urls = offered.map(url).collect::<Result<Vec<_>>>()?;
        let (first, others) = urls.split_first().ok_or(Failure::invalid("backends has the bit of no backend"))?;
        let max_inflight = MAX_INFLIGHT.min(or_default(self.max_inflight, 2) as usize);
        let spin = |spin_us: i64| spin_for(Duration::from_micros(spin_us.max(0) as u64));
        let config = others
            .iter()
            .fold(ServerConfig::new(first, &service), ServerConfig::also_at)
            .max_request_bytes(self.max_req_bytes as usize)
            .max_reply_bytes(self.max_resp_bytes as usize)
            .max_inflight(max_inflight)
            .max_connections(or_default(self.max_conns, 8).min(1 << 16) as usize)
            .require_rdma(false)
            .thread_per_connection()
            .idle(spin(or_default(self.spin_us, 2_000_000)))
            .tcp_idle(spin(if matches!(self.spin_us, 0 | PYTHONS_DEFAULT_SPIN_US) {
                TCP_SPIN_US
            } else {
                self.spin_us
            }));
        let limits = format!("max_req={} max_resp={} inflight={max_inflight}", self.max_req_bytes, self.max_resp_bytes);
        Ok((config, format!("service={service:?} {limits}")))
    }
}
