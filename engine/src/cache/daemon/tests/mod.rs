//! Tests of the daemon's parts, without sockets. `tests/tests/cache/` has those across processes.

mod model;
mod overdue;
mod policy;
mod writers;

use crate::cache::wire::Key;

fn key(number: u64) -> Key {
    let mut key = Key::default();
    key[..8].copy_from_slice(&number.to_le_bytes());
    key
}

fn number_of(key: &Key) -> u64 {
    u64::from_le_bytes(key.as_chunks().0[0])
}
