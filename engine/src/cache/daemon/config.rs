//! A daemon's settings.

/// How a daemon behaves.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(super) capacity_bytes: usize,
    pub(super) numa_node: Option<u32>,
    pub(super) allowed_users: Vec<u32>,
}

impl ServerConfig {
    /// A cache in this much host memory, from 64 KiB to 16 TiB, for this user alone.
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, numa_node: None, allowed_users: Vec::new() }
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
