//! A client that is written from the protocol's description, and can stop at any step.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::*;
use spinlane::ErrorKind;
use spinlane_tests::*;

pub const HELLO: u16 = 1;
pub const PING: u16 = 2;
pub const RESERVE: u16 = 3;
pub const PUBLISH: u16 = 4;
pub const HOLD: u16 = 5;
pub const RELEASE: u16 = 6;
pub const LOOKED_UP: u16 = 7;
pub const ABANDON: u16 = 8;
pub const STATUS: u16 = 9;
const FAILED: u16 = 132;

pub const PRESENT: u32 = u32::MAX;
pub const NO_ROOM: u32 = u32::MAX - 1;
/// Its stride is [`STRIDE`].
pub const CHUNK_BYTES: usize = 5000;
pub const STRIDE: usize = 8192;

/// Its fields and its files.
pub type Reply = (Vec<u8>, Vec<File>);
pub type Refusal = (ErrorKind, String);

pub fn message(kind: u16, id: u64, fields: &[u8]) -> Vec<u8> {
    [b"SPLC\x01\0", &kind.to_le_bytes()[..], &id.to_le_bytes(), fields].concat()
}

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}

pub fn key(number: u64) -> Vec<u8> {
    payload(number, 32)
}

/// The fields of a hold, which those of a reservation start with.
pub fn key_list(namespace: &str, chunk_bytes: usize, keys: Range<u64>) -> Vec<u8> {
    let count = (keys.clone().count() as u16).to_le_bytes();
    [&text(namespace)[..], &chunk_bytes.to_le_bytes(), &[7; 32], &count, &Vec::from_iter(keys.flat_map(key))].concat()
}

pub struct Raw {
    pub socket: OwnedFd,
    /// The chunks and the headers.
    pub arena: Vec<File>,
    pub arena_id: u64,
    pub writer: u64,
    pub namespace: &'static str,
    last_id: u64,
}

impl Raw {
    /// It waits until a daemon listens.
    pub fn dial(path: &str) -> Self {
        let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        eventually("a daemon listens", || connect(&socket, &SocketAddrUnix::new(path).unwrap()).is_ok());
        set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE)).unwrap();
        Self { socket, arena: Vec::new(), arena_id: 0, writer: 0, namespace: "model", last_id: 0 }
    }

    pub fn join(path: &str) -> Self {
        Self::join_with(path, &[])
    }

    /// Hands these files back.
    pub fn join_with(path: &str, earlier: &[File]) -> Self {
        let mut raw = Self::dial(path);
        raw.send_with(&message(HELLO, 0, &[1]), earlier);
        raw.take_welcome();
        raw
    }

    pub fn take_welcome(&mut self) {
        let (fields, mut files) = self.receive().unwrap().unwrap();
        let word = |index: usize| u64::from_le_bytes(fields.as_chunks().0[index]);
        (self.arena_id, self.writer, self.arena) = (word(1), word(2), files.split_off(1));
    }

    pub fn send_with(&self, packet: &[u8], files: &[File]) {
        let (fds, mut space) = (Vec::from_iter(files.iter().map(File::as_fd)), [MaybeUninit::uninit(); 128]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
        // A daemon that has turned us away has left its reason to be read.
        let sent = sendmsg(&self.socket, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL);
        assert!(matches!(sent, Ok(_) | Err(Errno::PIPE | Errno::CONNRESET)));
    }

    pub fn send(&self, kind: u16, id: u64, fields: &[u8]) {
        self.send_with(&message(kind, id, fields), &[]);
    }

    /// None if the daemon has closed the connection.
    pub fn receive(&self) -> Option<Result<Reply, Refusal>> {
        let (mut packet, mut space) = (vec![0; 1 << 16], [MaybeUninit::uninit(); 128]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = loop {
            match recvmsg(&self.socket, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::CONNRESET | Errno::INTR) => {}
                result => break result.unwrap().bytes,
            }
        };
        let fields = packet[..len].get(16..)?;
        if packet[6..8] == FAILED.to_le_bytes() {
            return Some(Err((
                ErrorKind::from_code(fields[0].into()).unwrap(),
                String::from_utf8_lossy(&fields[3..]).into(),
            )));
        }
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(fds) => Vec::from_iter(fds.map(File::from)),
            _ => Vec::new(),
        });
        Some(Ok((fields.into(), files.collect())))
    }

    /// Gives the request's id too.
    pub fn call(&mut self, kind: u16, fields: &[u8]) -> Result<(u64, Vec<u8>), Refusal> {
        self.last_id += 1;
        self.send(kind, self.last_id, fields);
        self.receive().unwrap().map(|(fields, _)| (self.last_id, fields))
    }

    /// Returns once the daemon has carried out all earlier requests.
    pub fn sync(&mut self) {
        self.call(PING, &[]).unwrap();
    }

    pub fn reserve(&mut self, keys: Range<u64>) -> (u64, Vec<u32>) {
        let (id, fields) =
            self.call(RESERVE, &[key_list(self.namespace, CHUNK_BYTES, keys), vec![0; 2]].concat()).unwrap();
        (id, fields[2..].as_chunks().0.iter().map(|&slot| u32::from_le_bytes(slot)).collect())
    }

    pub fn fill(&self, slots: &[u32], keys: Range<u64>) {
        for (&slot, key) in slots.iter().zip(keys).filter(|&(&slot, _)| slot < NO_ROOM) {
            self.arena[0].write_all_at(&payload(key, CHUNK_BYTES), u64::from(slot) * STRIDE as u64).unwrap();
        }
    }

    pub fn publish(&self, id: u64) {
        self.send(PUBLISH, id, &[]);
        self.receive().unwrap().unwrap();
    }

    /// Gives the slots.
    #[track_caller]
    pub fn store(&mut self, keys: Range<u64>) -> Vec<u32> {
        let (id, slots) = self.reserve(keys.clone());
        assert!(!slots.contains(&NO_ROOM));
        self.fill(&slots, keys);
        self.publish(id);
        slots
    }

    pub fn hold(&mut self, keys: Range<u64>) -> Result<(u64, Vec<u32>), Refusal> {
        let (id, fields) = self.call(HOLD, &key_list(self.namespace, CHUNK_BYTES, keys))?;
        Ok((id, fields[2..].as_chunks::<12>().0.iter().map(|held| u32::from_le_bytes(held.as_chunks().0[0])).collect()))
    }

    #[track_caller]
    pub fn check(&self, slots: &[u32], keys: Range<u64>) {
        for (&slot, key) in slots.iter().zip(keys) {
            let mut chunk = vec![0; CHUNK_BYTES];
            self.arena[0].read_exact_at(&mut chunk, u64::from(slot) * STRIDE as u64).unwrap();
            assert_payload(&chunk, key, CHUNK_BYTES);
        }
    }

    /// Whether all the keys hit. If so, their bytes must be right.
    #[track_caller]
    pub fn load(&mut self, keys: Range<u64>) -> bool {
        let held = self.hold(keys.clone()).inspect_err(|(kind, _)| assert_eq!(*kind, ErrorKind::Stale));
        let Ok((id, slots)) = held else { return false };
        self.check(&slots, keys);
        self.send(RELEASE, id, &[]);
        true
    }

    pub fn abandon(&mut self, arena_id: u64, writer: u64) {
        self.send(ABANDON, 0, &[arena_id, writer].map(u64::to_le_bytes).concat());
        self.sync();
    }

    /// Closes the connection, and keeps the arena.
    pub fn hang_up(&self) {
        shutdown(&self.socket, Shutdown::Both).unwrap();
    }

    /// The daemon must say why it closes the connection, and close it.
    #[track_caller]
    pub fn assert_turned_away(&self, kind: ErrorKind, cause: &str) {
        let refusal = self.receive().unwrap().unwrap_err();
        assert!(refusal.0 == kind && refusal.1.contains(cause), "expected {kind:?} and {cause:?}: {refusal:?}");
        assert!(self.receive().is_none());
    }
}
