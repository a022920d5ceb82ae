//! Clients that keep a request open, on virtual time.

use super::key;
use crate::cache::daemon::connections::CachePacket;
use crate::cache::daemon::memory::MemoryTier;
use crate::cache::daemon::ownership::OwnedArena;
use crate::cache::daemon::service::CacheService;
use crate::cache::directory::KeyDigester;
use crate::cache::geometry::ArenaGeometry;
use crate::cache::limits::{MAX_ENTRIES, MAX_OPEN_NS, MIN_CAPACITY_BYTES};
use crate::cache::wire::{CacheRequest, ChunkFormat, KeyList};
use crate::sys::random;
use crate::sys::socket::{Location, Socket, UnixListener};

#[test]
fn only_a_client_that_keeps_one_request_open_for_too_long_is_disconnected() {
    let location = Location::Abstract(format!("spinlane-test-{}", random::seed().unwrap()).into());
    let (_listener, socket) = (UnixListener::bind(&location, false).unwrap(), Socket::connect(&location).unwrap());
    let owned = OwnedArena::create(ArenaGeometry::for_capacity(MIN_CAPACITY_BYTES).unwrap(), None).unwrap();
    let memory = MemoryTier::new(owned, KeyDigester::from_seed(1), MAX_ENTRIES).unwrap();
    let mut service = CacheService::new(memory, "socket".into()).unwrap();

    let list = KeyList { namespace: "model", format: ChunkFormat { chunk_bytes: 1, digest: [0; 32] }, keys: &[key(0)] };
    let (hello, reserve) = (CacheRequest::Hello { wants_arena: true }, CacheRequest::Reserve { list, parent: None });
    let [busy, writer, reader] = [1, 2, 3];
    for (client, request, now_ns) in [
        (writer, hello, 0),
        (writer, reserve, 0),
        (busy, hello, 0),
        (busy, reserve, 0),
        (busy, CacheRequest::Publish, 0),
        (reader, hello, 0),
        (reader, CacheRequest::Hold { list }, 0),
        (busy, CacheRequest::Hold { list }, MAX_OPEN_NS / 2),
    ] {
        service.request(client, &socket, CachePacket { bytes: request.encode(1), files: Vec::new() }, now_ns).unwrap();
    }
    assert_eq!(service.advance(MAX_OPEN_NS), []);
    let mut overdue = service.advance(service.deadline_ns());
    overdue.sort_unstable();
    assert_eq!(overdue, [writer, reader]);
}
