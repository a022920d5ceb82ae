//! Starting a daemon, and its loop: one thread, and one epoll set.

use std::fmt;
use std::os::fd::AsFd;
use std::path::Path;

use spinlane_ring::fork::Lineage;

use super::config::ServerConfig;
use super::connections::{CacheConnections, CachePacket, ConnectionId};
use super::filling::ArenaFiller;
use super::memory::MemoryTier;
use super::ownership::{OwnedArena, place_on_node};
use super::service::CacheService;
use super::tiering::Tiering;
use crate::cache::arena::ArenaFiles;
use crate::cache::directory::KeyDigester;
use crate::cache::disk::DiskTier;
use crate::cache::geometry::ArenaGeometry;
use crate::cache::limits::{ADOPTION_WAIT_NS, LONG_ADOPTION_WAIT_NS, MAX_CONNECTIONS, MAX_ENTRIES, MAX_OPEN_NS};
use crate::cache::status::Status;
use crate::error::{Error, ErrorKind, Result};
use crate::net::socket_path;
use crate::sys::host_limits::HostLimits;
use crate::sys::poll::Interest;
use crate::sys::socket::is_socket;
use crate::sys::{now_ns, random};

const STOP_KEY: u64 = 1;
const DISK_KEY: u64 = 2;
/// So that a busy client cannot keep the others waiting.
const REQUESTS_PER_TURN: usize = 8;
/// How soon an arena is tried again whose daemon has closed its socket, and has not yet let go of its lock.
const CLAIM_PERIOD_NS: u64 = 5_000_000;
/// Only each client's first few requests come before its welcome.
const MAX_EARLY_REQUESTS: usize = 4 * MAX_CONNECTIONS;

/// The daemon. Dropping it removes its socket, unless a client has its memory: the socket then tells the next daemon to
/// wait for that client.
pub struct Server {
    // The arena's lock goes before the socket, so that whoever can listen next can have the arena too.
    _filler: ArenaFiller,
    service: CacheService,
    connections: CacheConnections,
    /// Requests that came while the daemon waited for an arena.
    early: Vec<(ConnectionId, CachePacket)>,
    lineage: Lineage,
}

impl Server {
    /// Listens at `path`. It replaces a socket that nobody listens on, and nothing else.
    ///
    /// If there was such a socket, it waits for up to 0.6 s for a client to hand back the earlier daemon's memory, and
    /// has all entries of that. It waits for up to 5 s if it has no room for other memory. A capacity that the machine
    /// or the cgroup lacks gives `OutOfMemory`. The memory is taken from the system in the background.
    ///
    /// It waits for up to 3 s for the disk's entries, and adds them later if that is not enough. A folder that another
    /// daemon uses gives `AddressInUse`. A disk that is full, read-only or damaged gives only a warning.
    pub fn bind(path: impl AsRef<Path>, config: &ServerConfig) -> Result<Self> {
        let (path, geometry) = (socket_path(path.as_ref())?, ArenaGeometry::for_capacity(config.capacity_bytes)?);
        let (limits, had_socket) = (HostLimits::new(), is_socket(&path));
        let mut connections = CacheConnections::listen(&path, &config.allowed_users)?;
        let digester = KeyDigester::from_seed(random::seed()?);
        let disk = config.disk.as_ref().map(|(folder, bytes)| DiskTier::start(folder, *bytes, digester));
        let (capacity_bytes, mut early) = (geometry.capacity_bytes(), Vec::new());
        // Memory that is short may be an earlier daemon's, whose socket someone has removed.
        let is_short = (limits.available_bytes()..limits.total_bytes()).contains(&capacity_bytes);
        let wait_ns = [0, ADOPTION_WAIT_NS, LONG_ADOPTION_WAIT_NS][usize::from(had_socket) + usize::from(is_short)];
        let earlier = await_arena(&mut connections, &mut early, wait_ns);
        let has_predecessor = had_socket || earlier.is_some();
        let open_tiers = || {
            let disk = disk.transpose()?;
            let mut memory = open_memory(geometry, config.numa_node, earlier, &limits, digester)?;
            let disk = disk.map(|disk| Tiering::new(disk, &mut memory)).transpose()?;
            Result::Ok((memory, disk))
        };
        let (memory, disk) = open_tiers().inspect_err(|_: &Error| {
            if has_predecessor {
                connections.keep_file();
            }
        })?;
        let filler = ArenaFiller::start(memory.owned.arena.clone())?;
        disk.as_ref().map(|disk| connections.poller.add(disk, DISK_KEY, Interest::IN)).transpose()?;
        let mut service = CacheService::new(memory, path.to_string_lossy().into_owned().into())?;
        service.disk = disk;
        Ok(Self { _filler: filler, service, connections, early, lineage: Lineage::current() })
    }

    /// Its state, such as what it has adopted.
    pub fn status(&self) -> Status {
        self.service.status()
    }

    /// Serves on this thread until `stop` is readable, such as a signalfd, or a socket whose other end has closed.
    /// It then writes what its disk lacks, for up to 20 s.
    pub fn run(mut self, stop: impl AsFd) -> Result<()> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked.into());
        }
        self.connections.poller.add(&stop, STOP_KEY, Interest::IN)?;
        for (client, packet) in std::mem::take(&mut self.early) {
            self.request(client, packet);
        }
        loop {
            for key in self.connections.wait(self.service.deadline_ns()) {
                match key {
                    STOP_KEY => {
                        self.service.disk.iter_mut().for_each(|disk| disk.write_out(&mut self.service.memory));
                        return Ok(());
                    }
                    DISK_KEY => {}
                    client => self.serve(client),
                }
            }
            for client in self.service.advance(now_ns()) {
                let text = format!("the client has kept a load or a store open for {} s", MAX_OPEN_NS / 1_000_000_000);
                self.disconnect(client, Error::new(ErrorKind::TimedOut, text));
            }
            self.send_replies();
        }
    }

    fn serve(&mut self, client: ConnectionId) {
        for _ in 0..REQUESTS_PER_TURN {
            match self.connections.receive(client) {
                Ok(Some(packet)) => self.request(client, packet),
                Ok(None) => return,
                Err(error) => return self.disconnect(client, error),
            }
        }
    }

    fn request(&mut self, client: ConnectionId, packet: CachePacket) {
        let Some(socket) = self.connections.socket(client) else { return };
        if let Err(error) = self.service.request(client, socket, packet, now_ns()) {
            self.disconnect(client, error);
        }
        self.send_replies();
    }

    fn send_replies(&mut self) {
        for (client, packet) in std::mem::take(&mut self.service.replies) {
            if let Err(error) = self.connections.send(client, packet) {
                self.disconnect(client, error);
            }
        }
    }

    fn disconnect(&mut self, client: ConnectionId, reason: Error) {
        self.connections.close(client, reason);
        self.service.leave(client, now_ns());
    }
}

/// Reads requests into `early`, until one brings an arena that no daemon has, or the time is up.
fn await_arena(
    connections: &mut CacheConnections,
    early: &mut Vec<(ConnectionId, CachePacket)>,
    wait_ns: u64,
) -> Option<OwnedArena> {
    let deadline_ns = now_ns() + wait_ns;
    while now_ns() < deadline_ns && early.len() < MAX_EARLY_REQUESTS {
        for client in connections.wait(deadline_ns.min(now_ns() + CLAIM_PERIOD_NS)) {
            match connections.receive(client) {
                Ok(packet) => early.extend(packet.map(|packet| (client, packet))),
                Err(error) => connections.close(client, error),
            }
        }
        for (_, packet) in early.iter_mut().filter(|(_, packet)| !packet.files.is_empty()) {
            let Some(files) = ArenaFiles::from_fds(std::mem::take(&mut packet.files)) else { continue };
            match OwnedArena::claim(&files) {
                Ok(owned) => return Some(owned),
                Err(error) if error.kind() == ErrorKind::AddressInUse => {
                    packet.files = vec![files.chunks, files.headers]
                }
                Err(error) => tracing::warn!(%error, "the cache cannot use an earlier daemon's memory"),
            }
        }
    }
    None
}

/// Adopts the earlier arena if it has our geometry. Otherwise its entries are copied, if the host has room for both.
fn open_memory(
    geometry: ArenaGeometry,
    numa_node: Option<u32>,
    earlier: Option<OwnedArena>,
    limits: &HostLimits,
    digester: KeyDigester,
) -> Result<MemoryTier> {
    let new_tier = |owned| MemoryTier::new(owned, digester, MAX_ENTRIES);
    let mut earlier = match earlier {
        Some(owned) if owned.arena.geometry() == geometry => {
            numa_node.map(|node| place_on_node(&owned.arena, node)).transpose()?;
            return new_tier(owned);
        }
        other => other,
    };
    let owned = match OwnedArena::in_huge_pages(geometry, numa_node) {
        Some(owned) => owned,
        None => {
            let (capacity_bytes, available_bytes) = (geometry.capacity_bytes(), limits.available_bytes());
            let room_bytes = available_bytes.saturating_add(earlier.as_ref().map_or(0, OwnedArena::resident_bytes));
            if capacity_bytes > room_bytes {
                let text = format!(
                    "the cache's capacity is {} MiB, but the machine and its cgroups have only {} MiB available",
                    capacity_bytes.div_ceil(1 << 20),
                    room_bytes >> 20
                );
                return Err(Error::new(ErrorKind::OutOfMemory, text));
            }
            let owned = OwnedArena::create(geometry, numa_node)?;
            if let Some(earlier) = earlier.take_if(|_| capacity_bytes > available_bytes) {
                tracing::warn!(
                    "the cache drops its earlier memory, which had another capacity, for lack of room for both"
                );
                earlier.discard();
            }
            owned
        }
    };
    let mut memory = new_tier(owned)?;
    earlier.into_iter().for_each(|earlier| memory.start_import(earlier));
    Ok(memory)
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.service.has_writers() || !self.early.is_empty() {
            self.connections.keep_file();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Server").finish_non_exhaustive()
    }
}
