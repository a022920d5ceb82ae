//! A daemon in a process of its own, and small layouts to put in it.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use spinlane::Device;
use spinlane::store::{self, Client, ClientConfig, Lock, Mapping, Server, ServerConfig, State, Status, StoreConfig};
use spinlane_tests::*;

pub const MIB: usize = 1 << 20;
/// Not a multiple of any granularity.
pub const LEN: usize = 3 * MIB + 5;
pub const FOR_EVER: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Settings {
    pub device: Device,
    pub capacity_bytes: usize,
    pub retry_timeout_ms: u64,
    pub keep_last_commit: bool,
    /// Zero leaves the limit alone.
    pub max_descriptors: u64,
    pub allowed_user: u32,
}

pub const HOST: Settings = Settings {
    device: Device::Cpu,
    capacity_bytes: usize::MAX,
    retry_timeout_ms: FOR_EVER,
    keep_last_commit: false,
    max_descriptors: 0,
    allowed_user: 0,
};

pub struct Daemon {
    pub socket: String,
    pub process: Child,
}

impl Daemon {
    pub fn on(device: Device) -> Self {
        Self::with(Settings { device, ..HOST })
    }

    pub fn with(settings: Settings) -> Self {
        let socket = unique_socket();
        Self { process: Self::spawn(&socket, settings), socket }
    }

    pub fn spawn(socket: &str, settings: Settings) -> Child {
        let store = (settings.device, settings.capacity_bytes, settings.retry_timeout_ms);
        let server = (settings.keep_last_commit, settings.max_descriptors, settings.allowed_user);
        let mut process = Child::spawn((socket.to_owned(), store, server), |parent, (socket, store, server)| {
            let ((device, capacity_bytes, timeout_ms), (keep, max_descriptors, user)) = (store, server);
            if max_descriptors > 0 {
                let limit = Some(max_descriptors);
                setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
            }
            let store = StoreConfig::new()
                .device(device)
                .capacity_bytes(capacity_bytes)
                .retry_interval(Duration::from_millis(5))
                .retry_timeout((timeout_ms != FOR_EVER).then(|| Duration::from_millis(timeout_ms)));
            let config = ServerConfig::new().store(store).keep_last_commit(keep);
            let server = Server::bind(socket, &if user == 0 { config } else { config.allow_user(user) }).unwrap();
            parent.tell(());
            server.run(std::io::stdin(), |_| {}).unwrap();
        });
        process.hear::<()>();
        process
    }

    #[track_caller]
    pub fn connect(&self, lock: Lock) -> Client {
        connect(&self.socket, lock)
    }

    pub fn status(&self) -> Status {
        store::status(&self.socket).unwrap()
    }

    #[track_caller]
    pub fn await_state(&self, state: State) {
        eventually(&format!("the state is {state}"), || self.status().state == state);
    }

    /// Such as `rw_aborted` or `allocations_cleared 2`.
    pub fn events(&self) -> Vec<String> {
        let describe = |event: store::Event| match event.kind.as_str() {
            "allocations_cleared" => format!("{} {}", event.kind, event.allocation_count),
            _ => event.kind,
        };
        store::history(&self.socket).unwrap().into_iter().map(describe).collect()
    }

    /// Commits one allocation that holds `payload(seed, len)`.
    pub fn commit(&self, seed: u64, len: usize) {
        let mut writer = self.connect(Lock::Write);
        write(&mut writer, seed, len);
        writer.commit().unwrap();
    }

    pub fn descriptor_count(&self) -> usize {
        procfs::descriptor_count(self.process.id())
    }

    #[track_caller]
    pub fn await_descriptor_count(&self, count: usize) {
        eventually(&format!("the daemon has {count} descriptors"), || self.descriptor_count() == count);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
    }
}

#[track_caller]
pub fn connect(socket: &str, lock: Lock) -> Client {
    Client::connect(socket, &ClientConfig::new().lock(lock).timeout(PATIENCE)).unwrap()
}

/// A new allocation that holds `payload(seed, len)`, under the key `data`.
pub fn write(writer: &mut Client, seed: u64, len: usize) -> Mapping {
    let id = writer.allocate(len, "test").unwrap().id;
    let mut mapping = writer.map(&id).unwrap();
    mapping.write(0, &payload(seed, len)).unwrap();
    writer.put("data", &id, 0, b"").unwrap();
    mapping
}

pub fn map_data(client: &mut Client) -> Mapping {
    let id = client.get("data").unwrap().unwrap().allocation_id;
    client.map(&id).unwrap()
}

#[track_caller]
pub fn assert_holds(mapping: &Mapping, seed: u64, len: usize) {
    let mut bytes = vec![0; len];
    mapping.read(0, &mut bytes).unwrap();
    assert_payload(&bytes, seed, len);
}
