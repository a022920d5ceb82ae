//! How an endpoint uses NIXL.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use super::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Locality;
use crate::sys::nixl::has_gpu_direct;

pub(crate) fn lacks_nixl() -> Error {
    Error::fixed(ErrorKind::Unavailable, "the endpoint has no NIXL; open it with a NIXL configuration")
}

/// How an endpoint reaches other hosts.
#[derive(Clone)]
#[must_use]
pub struct NixlConfig {
    pub(super) backend: String,
    pub(super) parameters: Vec<(String, String)>,
    token: Option<Token>,
    pub(super) advertised_host: Option<String>,
    pub(super) peer_timeout: Duration,
    pub(super) gpu_direct: Option<bool>,
    pub(super) threads: usize,
}

impl Default for NixlConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl NixlConfig {
    /// UCX with its defaults, and the token in `SPINLANE_TOKEN` if that is set when the endpoint opens.
    pub fn new() -> Self {
        Self {
            backend: "UCX".into(),
            parameters: Vec::new(),
            token: None,
            advertised_host: None,
            peer_timeout: Duration::from_secs(5),
            gpu_direct: None,
            threads: 0,
        }
    }

    /// The NIXL backend, which must support reads and notifications.
    pub fn backend(self, backend: impl Into<String>) -> Self {
        Self { backend: backend.into(), ..self }
    }

    /// Sets one of the backend's parameters.
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.push((name.into(), value.into()));
        self
    }

    /// A secret that this endpoint and a listener, its own or a peer's, must both know before
    /// metadata changes hands. It is never sent, and it encrypts nothing. Spaces and line ends around it are
    /// no part of it. An empty one means none, whatever `SPINLANE_TOKEN` says.
    pub fn token(self, token: impl Into<Vec<u8>>) -> Self {
        Self { token: Some(Token::new(token.into())), ..self }
    }

    /// Reads the [`token`](Self::token) from a file, which must not be empty or have over 4,096 bytes.
    #[doc(hidden)]
    pub fn token_file(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { token: Some(Token::from_file(path.as_ref())?), ..self })
    }

    /// The `HOST` or `HOST:PORT` at which peers reach the listener, where that is not what it
    /// binds. For a listener on every interface, the default is the address of the interface that
    /// has the default route, or else of another that is up.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertised_host: Some(host.into()), ..self }
    }

    /// How long a peer may be silent before it counts as gone: 5 s unless set, and at least 1 s.
    /// A peer is heard from whether or not its lane is polled.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout, ..self }
    }

    /// Whether NIXL reads and writes GPU memory itself, rather than pinned staging buffers. Unless
    /// set, it does where the host has GPUDirect RDMA; elsewhere that is many times slower. With a
    /// peer that lacks it, it does so only for a call that insists.
    pub fn gpu_direct(self, gpu_direct: bool) -> Self {
        Self { gpu_direct: Some(gpu_direct), ..self }
    }

    /// How many threads make the endpoint's large reads, beside the lane: none unless set, and at
    /// most 16. They pay where the CPU moves the bytes, as over TCP or between the processes of
    /// one host. Each has a UCX agent of its own, with which all memory is registered too.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    pub(super) fn token_or_default(&self) -> Result<Token> {
        self.token.clone().map_or_else(Token::from_environment, Ok)
    }

    pub(crate) fn uses_gpu_direct(&self, locality: Locality) -> bool {
        locality.gpu.is_some() && self.offers_gpu_direct(locality)
    }

    /// What peers are told. An endpoint without a GPU may still read their GPU memory.
    pub(super) fn offers_gpu_direct(&self, locality: Locality) -> bool {
        let gpu = locality.gpu.map(|gpu| gpu.abilities);
        self.gpu_direct.unwrap_or_else(|| has_gpu_direct(gpu, &self.backend, &self.parameters))
    }

    /// A read over a cut link ends only when its socket does, so that gets the peers' timeout too.
    pub(super) fn all_parameters(&self) -> Vec<(String, String)> {
        const SOCKET_TIMEOUT: &str = "UCX_TCP_USER_TIMEOUT";
        let is_wanted = self.backend.trim().eq_ignore_ascii_case("UCX")
            && self.parameters.iter().all(|(name, _)| name != SOCKET_TIMEOUT);
        let timeout = format!("{}ms", self.peer_timeout.as_millis().min(i32::MAX as u128));
        self.parameters.iter().cloned().chain(is_wanted.then(|| (SOCKET_TIMEOUT.into(), timeout))).collect()
    }
}

/// Leaves out the token.
impl fmt::Debug for NixlConfig {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("NixlConfig")
            .field("backend", &self.backend)
            .field("parameters", &self.parameters)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}
