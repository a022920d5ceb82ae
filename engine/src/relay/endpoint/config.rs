//! How an endpoint is to be opened, and what it reports afterwards.

use crate::relay::transport::nixl::config::NixlConfig;

/// How to open an endpoint.
#[derive(Clone, Debug)]
#[must_use]
pub struct EndpointConfig {
    pub(super) address: Option<String>,
    pub(super) pool_bytes: usize,
    pub(super) device_pool_bytes: Option<usize>,
    pub(super) peer_quota_percent: usize,
    pub(super) max_peers: usize,
    pub(super) must_lock: bool,
    pub(super) allowed_users: Vec<u32>,
    pub(super) nixl: Option<NixlConfig>,
}

impl Default for EndpointConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl EndpointConfig {
    /// The defaults, with an address that is made up: enough to connect, put and get.
    pub fn new() -> Self {
        Self {
            address: None,
            pool_bytes: 64 << 20,
            device_pool_bytes: None,
            peer_quota_percent: 25,
            max_peers: 1024,
            must_lock: false,
            allowed_users: Vec::new(),
            nixl: None,
        }
    }

    /// Listens at `shm://NAME`, which processes in this network namespace reach, or at
    /// `shm:///PATH`, a socket file for containers that share a volume.
    ///
    /// `nixl://HOST:PORT` listens on the network, and its peers always use NIXL. With
    /// `auto://HOST:PORT`, those on the same host use shared memory. Port 0 picks a free one.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Lets the endpoint reach other hosts, as one with a network address does anyway. A lane has
    /// one such endpoint at most.
    pub fn nixl(self, nixl: NixlConfig) -> Self {
        Self { nixl: Some(nixl), ..self }
    }

    /// The size of the host pool, which holds what this endpoint sends: 64 MiB unless set, from
    /// 4 KiB to 512 GiB, rounded up to 4 KiB. A put must fit in it; a send need not.
    pub fn pool_bytes(self, pool_bytes: usize) -> Self {
        Self { pool_bytes, ..self }
    }

    /// The size of the pool in GPU memory: 256 MiB on a lane with a GPU unless set, or 0 for none.
    pub fn device_pool_bytes(self, bytes: usize) -> Self {
        Self { device_pool_bytes: Some(bytes), ..self }
    }

    /// How much of each pool one peer may hold, so that a stuck peer leaves room for the others:
    /// 25 unless set. A peer that holds nothing may take one larger message.
    pub fn peer_quota_percent(self, peer_quota_percent: usize) -> Self {
        Self { peer_quota_percent, ..self }
    }

    /// How many peers may be connected at once: 1,024 unless set, and at most 16,384.
    pub fn max_peers(self, max_peers: usize) -> Self {
        Self { max_peers, ..self }
    }

    /// Fails to open if the pool cannot be locked in memory. Otherwise locking is best effort.
    pub fn must_lock(self, must_lock: bool) -> Self {
        Self { must_lock, ..self }
    }

    /// Talks to processes of this user too, in either direction. They can read the whole pool.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.allowed_users.push(user_id);
        self
    }
}

/// An endpoint's settings and levels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointInfo {
    /// Where it listens.
    pub address: String,
    /// The size of the host pool.
    pub pool_bytes: usize,
    /// The size of the pool in GPU memory, or 0.
    pub device_pool_bytes: usize,
    /// Whether the host pool is locked or pinned in memory.
    pub locked: bool,
    /// Whether the host pool is in huge pages.
    pub huge_pages: bool,
    /// The bytes of both pools that are taken, each message rounded up to 256.
    pub credit_bytes: usize,
    /// Those of them that belong to failed operations, and wait for a reader to let go.
    pub quarantined_bytes: usize,
    /// How many peers are connected.
    pub peers: usize,
    /// Whether NIXL moves GPU memory directly, rather than through pinned buffers.
    pub gpu_direct: bool,
}
