//! A daemon in a process of its own.

use spinlane::cache::{self, Server, ServerConfig, Status};
use spinlane_tests::*;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Daemon {
    pub socket: String,
    pub process: Child,
}

/// A daemon's part of a child's body: it says when it is ready, and serves until it is told anything.
pub fn serve(parent: &mut Line, socket: &str, config: &ServerConfig) {
    let server = Server::bind(socket, config).unwrap();
    parent.tell(());
    server.run(std::io::stdin()).unwrap();
}

impl Daemon {
    pub fn start(capacity_bytes: usize) -> Self {
        let socket = unique_socket();
        Self::ready(Self::spawn(&socket, capacity_bytes), socket)
    }

    /// Waits for a child that calls [`serve`].
    pub fn ready(mut process: Child, socket: String) -> Self {
        process.hear::<()>();
        Self { socket, process }
    }

    /// It is ready once it has been heard from.
    pub fn spawn(socket: &str, capacity_bytes: usize) -> Child {
        Child::spawn((socket.to_owned(), capacity_bytes), |parent, (socket, capacity_bytes)| {
            serve(parent, &socket, &ServerConfig::new(capacity_bytes));
        })
    }

    /// Kills it, and waits until another is ready.
    pub fn restart(&mut self, capacity_bytes: usize) {
        self.process.kill();
        self.process = Self::spawn(&self.socket, capacity_bytes);
        self.process.hear::<()>();
    }

    /// Has it stop by itself.
    pub fn shut_down(&mut self) {
        self.process.tell(());
        assert!(self.process.wait().success());
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        cache::status(&self.socket, PATIENCE).unwrap()
    }

    #[track_caller]
    pub fn await_pending_bytes(&self, bytes: usize) {
        eventually(&format!("{bytes} bytes are pending"), || self.status().memory.pending_bytes == bytes as u64);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
    }
}
