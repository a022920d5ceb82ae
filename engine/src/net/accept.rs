//! Accepting connections, and outlasting a shortage of descriptors or memory.
//!
//! A listener that cannot accept stays readable, so its thread would spin. It is therefore left out
//! of the poller for a moment, again and again while the shortage lasts. Callers wait in the kernel's
//! backlog meanwhile, and none is lost.

use std::os::fd::AsFd;

use rustix::io::Errno;

use crate::error::Error;
use crate::sys::poll::{Interest, Poller};
use crate::sys::{NEVER, now_ns, socket, tcp};

const PAUSE_NS: u64 = 50_000_000;

/// A non-blocking listening socket.
pub(crate) trait Accept: AsFd {
    type Connection;

    fn accept(&self) -> Result<Self::Connection, Errno>;
}

impl Accept for tcp::TcpListener {
    type Connection = tcp::TcpStream;

    fn accept(&self) -> Result<Self::Connection, Errno> {
        self.accept()
    }
}

impl Accept for socket::UnixListener {
    type Connection = socket::Socket;

    fn accept(&self) -> Result<Self::Connection, Errno> {
        self.accept()
    }
}

/// A listener in a poller. Its thread calls [`watch`](Self::watch) before every sleep, and
/// [`accept`](Self::accept) when the poller reports the key. Every call takes the same poller.
pub(crate) struct Acceptor<L> {
    listener: L,
    key: u64,
    /// When to put the listener into the poller. It is `NEVER` while the listener is there.
    resume_at_ns: u64,
    /// A shortage is logged once, and not after each pause.
    has_warned: bool,
}

impl<L: Accept> Acceptor<L> {
    pub(crate) fn new(listener: L, key: u64) -> Self {
        Self { listener, key, resume_at_ns: 0, has_warned: false }
    }

    pub(crate) fn listener(&self) -> &L {
        &self.listener
    }

    pub(crate) fn listener_mut(&mut self) -> &mut L {
        &mut self.listener
    }

    /// Has the poller watch the listener unless it is paused. Returns the time by which to call this again.
    pub(crate) fn watch(&mut self, poller: &Poller) -> u64 {
        if self.resume_at_ns != NEVER && self.resume_at_ns <= now_ns() {
            self.resume_at_ns = NEVER;
            if let Err(error) = poller.add(&self.listener, self.key, Interest::IN) {
                self.back_off(poller, &error);
            }
        }
        self.resume_at_ns
    }

    /// The next connection, if one can be had now. The poller reports the key for as long as more wait.
    pub(crate) fn accept(&mut self, poller: &Poller) -> Option<L::Connection> {
        if self.resume_at_ns != NEVER {
            return None;
        }
        match self.listener.accept() {
            Ok(connection) => {
                self.has_warned = false;
                return Some(connection);
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(cause) => self.back_off(poller, &Error::system("accept a connection", cause)),
        }
        None
    }

    /// Leaves callers in the backlog for a moment. It also takes the listener out of a poller that outlives it.
    pub(crate) fn pause(&mut self, poller: &Poller) {
        poller.remove(&self.listener);
        self.resume_at_ns = now_ns() + PAUSE_NS;
    }

    #[cold]
    fn back_off(&mut self, poller: &Poller, error: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(%error, "new connections must wait");
        }
        self.pause(poller);
    }
}
