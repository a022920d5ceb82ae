//! Every limit of size, count and time. `docs/limits.md` lists them.

use crate::error::{Error, Result};

pub(super) const MIN_CAPACITY_BYTES: usize = 64 << 10;
pub(super) const MAX_CAPACITY_BYTES: usize = 16 << 40;
/// A chunk may also take at most half an extent.
pub(super) const MAX_CHUNK_BYTES: usize = 256 << 20;
/// In memory.
pub(super) const MAX_ENTRIES: usize = 1 << 24;
pub(super) const MAX_DISK_ENTRIES: usize = 1 << 23;
pub(super) const MAX_DISK_CAPACITY_BYTES: usize = 1 << 50;
pub(super) const MAX_NAMESPACES: usize = 1 << 14;
pub(super) const MAX_NAMESPACE_BYTES: usize = 255;
pub(super) const MAX_CONNECTIONS: usize = 4096;

/// A client splits longer calls.
pub(super) const MAX_KEYS_PER_MESSAGE: usize = 1024;
/// A buffer of this size takes any message.
pub(super) const MAX_MESSAGE_BYTES: usize = MAX_KEYS_PER_MESSAGE * 32 + 512;
/// One connection's reservations and holds, which it has neither published nor released.
pub(super) const MAX_OPEN_REQUESTS: usize = 1 << 14;
/// The keys of those.
pub(super) const MAX_OPEN_KEYS: usize = 1 << 20;
/// A client that keeps a reservation or a hold for longer is disconnected, since it has probably been stopped.
pub(super) const MAX_OPEN_NS: u64 = 60_000_000_000;
/// How long a writer's slots stay reserved after it has let go of the arena, if its process is not seen to exit.
pub(super) const UNLOCKED_WRITER_GRACE_NS: u64 = 30_000_000_000;

/// How often a client without a daemon dials.
pub(super) const REDIAL_PERIOD_NS: u64 = 100_000_000;
/// How long a daemon that may have a predecessor waits for a client to hand that one's arena back.
pub(super) const ADOPTION_WAIT_NS: u64 = 6 * REDIAL_PERIOD_NS;
/// The same for one that surely has a predecessor, and cannot start without its memory.
pub(super) const LONG_ADOPTION_WAIT_NS: u64 = 50 * REDIAL_PERIOD_NS;

/// How long a daemon waits for its disk's entries before it starts without them.
pub(super) const DISK_OPEN_WAIT_NS: u64 = 3_000_000_000;
/// A disk that takes this long for a write, or ends no read for this long, hangs. Its slots then come back.
pub(super) const DISK_TIMEOUT_NS: u64 = 5_000_000_000;
/// A read is also given up after this long behind others, well before its client would be disconnected.
pub(super) const MAX_DISK_READ_NS: u64 = MAX_OPEN_NS / 2;
/// How long a daemon that is told to stop goes on writing.
pub(super) const DISK_STOP_WAIT_NS: u64 = 20_000_000_000;
/// Of the keys that a look-up hit, the disk hears of the last so many.
pub(super) const MAX_READ_AHEAD_KEYS: usize = 1 << 16;

pub(super) fn check_namespace(name: &str) -> Result<()> {
    match name.len() {
        1..=MAX_NAMESPACE_BYTES => Ok(()),
        len => Err(Error::invalid(format!("a namespace's name has 1 to {MAX_NAMESPACE_BYTES} bytes, not {len}"))),
    }
}
