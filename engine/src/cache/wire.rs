//! The messages between a client and the daemon. Each is one packet of a `SOCK_SEQPACKET` socket.
//!
//! ```text
//! 0        4         6      8    16
//! | "SPLC" | version | kind | id | the kind's fields, in order, little-endian
//! ```
//!
//! A text is its length in two bytes and its UTF-8. A list is its count in two bytes and its items. Bytes after the
//! last field are ignored, so that a later release can add fields.
//!
//! The client chooses each request's id, and the reply repeats it. Replies may come in any order. Any request that has
//! a reply may get [`CacheReply::Failed`] instead. The daemon reads no requests while a client leaves replies unread.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::limits::{MAX_CHUNK_BYTES, MAX_KEYS_PER_MESSAGE, MAX_NAMESPACE_BYTES};
use crate::error::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"SPLC";
const VERSION: u16 = 1;
const MAX_REASON_BYTES: usize = 2048;

/// Names an entry within its namespace.
pub type Key = [u8; 32];

/// What all chunks of a namespace have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChunkFormat {
    /// From 1 to [`MAX_CHUNK_BYTES`].
    pub(super) chunk_bytes: usize,
    /// Of whatever gives the bytes their meaning. Only clients know how it is made.
    pub(super) digest: [u8; 32],
}

/// The entries that a request is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct KeyList<'a> {
    pub(super) namespace: &'a str,
    pub(super) format: ChunkFormat,
    /// From 1 to [`MAX_KEYS_PER_MESSAGE`].
    pub(super) keys: &'a [Key],
}

/// What a client says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CacheRequest<'a> {
    /// Gets `Welcome`, once, and must precede `Reserve` and `Hold`. A client that has an earlier daemon's arena attaches its two files.
    Hello { wants_arena: bool },
    /// Gets `Done`.
    Ping,
    /// Gets `Reserved`. Each key is the parent of the next. The id stays open until `Publish` or `Release`, even if
    /// no slot was given.
    Reserve { list: KeyList<'a>, parent: Option<Key> },
    /// Makes the chunks of the `Reserve` with this id visible, and gets `Done`.
    Publish,
    /// Gets `Held` if every key is there, and else fails with `Stale`. A hold stays open until `Release`.
    Hold { list: KeyList<'a> },
    /// Ends the hold or the reservation with this id, if there is one, and has no reply. A reservation's copies must
    /// have drained. A hold that has not been answered yet may then never be.
    Release,
    /// Reports a look-up, and has no reply. `last_hit` means nothing without hits.
    LookedUp { namespace: &'a str, hits: u32, misses: u32, last_hit: Key },
    /// Says that no copy into the slots which `writer` reserved is in flight, and that none will be. It frees them, and
    /// has no reply. The writer is that of an earlier connection, or that of this one as it closes.
    Abandon { arena_id: u64, writer: u64 },
    /// Gets `Done` with the file of the status page, which is then up to date. A connection may ask once.
    Status,
    /// Removes the entries of one namespace or of all, and gets `Done`.
    Clear { namespace: Option<&'a str> },
}

/// The daemon's terms for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Welcome {
    /// The daemon's incarnation, which is also in the arena for as long as no other daemon has adopted that.
    pub(super) daemon: u64,
    pub(super) arena_id: u64,
    /// The connection's number as a writer, which the arena never gives out again. It is 0 without `wants_arena`.
    pub(super) writer: u64,
    /// What the strides of the writer's open reservations may add up to.
    pub(super) max_reserved_bytes: u64,
}

/// The answer for one key of a `Reserve`: a slot's number, or one of the two constants.
pub(super) type ReservedSlot = U32;
/// The entry is visible already.
pub(super) const PRESENT: ReservedSlot = U32::new(u32::MAX);
/// The keys after this one get no slot either.
pub(super) const NO_ROOM: ReservedSlot = U32::new(u32::MAX - 1);

/// The answer for one key of a `Hold`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct HeldSlot {
    pub(super) slot: U32,
    pub(super) generation: U64,
}

/// What the daemon says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CacheReply<'a> {
    /// The directory's file is attached, and then the arena's two if they were wanted.
    ///
    /// The arena's `headers` carries a file lock that shows the writer to be alive, also to a later daemon. So the
    /// client keeps that very descriptor until the writer's copies have drained, even if it had the arena mapped.
    Welcome(Welcome),
    Done,
    /// Two writers of one key each get a slot, and the first to publish makes the entry.
    Reserved {
        slots: &'a [ReservedSlot],
    },
    Held {
        slots: &'a [HeldSlot],
    },
    /// With the id 0, it may also say why the daemon closes the connection.
    Failed {
        kind: ErrorKind,
        reason: &'a str,
    },
}

impl<'a> CacheRequest<'a> {
    pub(super) fn encode(&self, id: u64) -> Vec<u8> {
        let start = |kind| FieldWriter::new(kind, id);
        let writer = match *self {
            Self::Hello { wants_arena } => start(1).put(&wants_arena),
            Self::Ping => start(2),
            Self::Reserve { list, parent } => start(3).keys(list).list(parent.as_slice()),
            Self::Publish => start(4),
            Self::Hold { list } => start(5).keys(list),
            Self::Release => start(6),
            Self::LookedUp { namespace, hits, misses, last_hit } => {
                start(7).text(namespace).put(&[hits, misses].map(U32::new)).put(&last_hit)
            }
            Self::Abandon { arena_id, writer } => start(8).put(&[arena_id, writer].map(U64::new)),
            Self::Status => start(9),
            Self::Clear { namespace: None } => start(10),
            Self::Clear { namespace: Some(namespace) } => start(11).text(namespace),
        };
        writer.0
    }

    /// Gives the id too.
    pub(super) fn decode(packet: &'a [u8]) -> Result<(u64, Self)> {
        let (kind, id, mut fields) = FieldReader::new(packet)?;
        let request = Self::read(kind, &mut fields);
        request.map(|request| (id, request)).ok_or_else(|| malformed(kind))
    }

    fn read(kind: u16, fields: &mut FieldReader<'a>) -> Option<Self> {
        Some(match kind {
            1 => Self::Hello { wants_arena: fields.take::<u8>()? != 0 },
            2 => Self::Ping,
            3 => Self::Reserve { list: fields.keys()?, parent: fields.list(1)?.first().copied() },
            4 => Self::Publish,
            5 => Self::Hold { list: fields.keys()? },
            6 => Self::Release,
            7 => {
                let (namespace, [hits, misses]) = (fields.namespace()?, fields.take::<[U32; 2]>()?.map(U32::get));
                Self::LookedUp { namespace, hits, misses, last_hit: fields.take()? }
            }
            8 => Self::Abandon { arena_id: fields.word()?, writer: fields.word()? },
            9 => Self::Status,
            10 => Self::Clear { namespace: None },
            11 => Self::Clear { namespace: Some(fields.namespace()?) },
            _ => return None,
        })
    }
}

impl<'a> CacheReply<'a> {
    pub(super) fn encode(&self, id: u64) -> Vec<u8> {
        let start = |kind| FieldWriter::new(kind, id);
        let writer = match *self {
            Self::Welcome(Welcome { daemon, arena_id, writer, max_reserved_bytes }) => {
                start(128).put(&[daemon, arena_id, writer, max_reserved_bytes].map(U64::new))
            }
            Self::Done => start(129),
            Self::Reserved { slots } => start(130).list(slots),
            Self::Held { slots } => start(131).list(slots),
            Self::Failed { kind, reason } => {
                let len = (0..=MAX_REASON_BYTES).rfind(|&len| reason.is_char_boundary(len)).unwrap_or(0);
                start(132).put(&(kind as u8)).text(&reason[..len])
            }
        };
        writer.0
    }

    /// Gives the id too. The caller checks the count of slots against its keys, and each slot against the arena.
    pub(super) fn decode(packet: &'a [u8]) -> Result<(u64, Self)> {
        let (kind, id, mut fields) = FieldReader::new(packet)?;
        let reply = Self::read(kind, &mut fields);
        reply.map(|reply| (id, reply)).ok_or_else(|| malformed(kind))
    }

    fn read(kind: u16, fields: &mut FieldReader<'a>) -> Option<Self> {
        Some(match kind {
            128 => {
                let [daemon, arena_id, writer, max_reserved_bytes] = fields.take::<[U64; 4]>()?.map(U64::get);
                Self::Welcome(Welcome { daemon, arena_id, writer, max_reserved_bytes })
            }
            129 => Self::Done,
            130 => Self::Reserved { slots: fields.list(MAX_KEYS_PER_MESSAGE)? },
            131 => Self::Held { slots: fields.list(MAX_KEYS_PER_MESSAGE)? },
            132 => Self::Failed {
                kind: ErrorKind::from_code(fields.take::<u8>()?.into()).unwrap_or(ErrorKind::Rejected),
                reason: fields.text(MAX_REASON_BYTES)?,
            },
            _ => return None,
        })
    }
}

fn malformed(kind: u16) -> Error {
    Error::new(ErrorKind::Protocol, format!("a message of kind {kind} is malformed, or the cache has no such kind"))
}

struct FieldWriter(Vec<u8>);

impl FieldWriter {
    fn new(kind: u16, id: u64) -> Self {
        Self(Vec::with_capacity(128)).put(&MAGIC).put(&[VERSION, kind].map(u16::to_le_bytes)).put(&U64::new(id))
    }

    fn put(mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.0.extend_from_slice(value.as_bytes());
        self
    }

    fn list(self, items: &[impl IntoBytes + Immutable]) -> Self {
        self.put(&u16::try_from(items.len()).unwrap_or(u16::MAX).to_le_bytes()).put(items)
    }

    fn text(self, text: &str) -> Self {
        self.list(text.as_bytes())
    }

    fn keys(self, KeyList { namespace, format, keys }: KeyList<'_>) -> Self {
        self.text(namespace).put(&U64::new(format.chunk_bytes as u64)).put(&format.digest).list(keys)
    }
}

struct FieldReader<'a>(&'a [u8]);

impl<'a> FieldReader<'a> {
    /// The message's kind, its id, and its fields.
    fn new(packet: &'a [u8]) -> Result<(u16, u64, Self)> {
        let mut fields = Self(packet);
        match (fields.take(), fields.short(), fields.short(), fields.word()) {
            (Some(MAGIC), Some(VERSION), Some(kind), Some(id)) => Ok((kind, id, fields)),
            (Some(MAGIC), Some(version), ..) if version != VERSION => Err(Error::new(
                ErrorKind::Incompatible,
                format!("versions {version} and {VERSION} of the cache's protocol have met; use one release for both"),
            )),
            _ => Err(Error::fixed(ErrorKind::Protocol, "the peer does not speak the cache's protocol")),
        }
    }

    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let value;
        (value, self.0) = T::read_from_prefix(self.0).ok()?;
        Some(value)
    }

    fn short(&mut self) -> Option<u16> {
        self.take().map(u16::from_le_bytes)
    }

    fn word(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn list<T: FromBytes + Immutable + Unaligned>(&mut self, max_count: usize) -> Option<&'a [T]> {
        let count = Some(self.short()?.into()).filter(|&count| count <= max_count)?;
        let items;
        (items, self.0) = <[T]>::ref_from_prefix_with_elems(self.0, count).ok()?;
        Some(items)
    }

    fn text(&mut self, max_bytes: usize) -> Option<&'a str> {
        str::from_utf8(self.list(max_bytes)?).ok()
    }

    fn namespace(&mut self) -> Option<&'a str> {
        self.text(MAX_NAMESPACE_BYTES).filter(|name| !name.is_empty())
    }

    fn keys(&mut self) -> Option<KeyList<'a>> {
        let namespace = self.namespace()?;
        let format = ChunkFormat { chunk_bytes: self.word()? as usize, digest: self.take()? };
        let keys = self.list(MAX_KEYS_PER_MESSAGE)?;
        let is_valid = (1..=MAX_CHUNK_BYTES).contains(&format.chunk_bytes) && !keys.is_empty();
        is_valid.then_some(KeyList { namespace, format, keys })
    }
}
