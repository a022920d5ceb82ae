//! A daemon's settings.

use std::path::PathBuf;

/// How a daemon behaves.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(super) capacity_bytes: usize,
    pub(super) disk: Option<(PathBuf, usize)>,
    pub(super) numa_node: Option<u32>,
    pub(super) allowed_users: Vec<u32>,
}

impl ServerConfig {
    /// A cache in this much host memory, from 64 KiB to 16 TiB, for this user alone.
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, disk: None, numa_node: None, allowed_users: Vec::new() }
    }

    /// Keeps entries on disk too, in up to this many bytes, from 64 KiB to 1 PiB. They lie in `spinlane-cache` inside
    /// this folder, which is created if need be, and which one daemon can use at a time.
    pub fn disk(self, folder: impl Into<PathBuf>, capacity_bytes: usize) -> Self {
        Self { disk: Some((folder.into(), capacity_bytes)), ..self }
    }

    /// Takes the memory from this NUMA node, as far as the node has it. Memory that the daemon adopts from an earlier
    /// one stays where it is.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// Admits processes of this user too. They can read every entry, and change it.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.allowed_users.push(user_id);
        self
    }
}
