//! The service on virtual time.

use super::*;
use crate::store::StoreConfig;
use crate::sys::random::mix;

const SECOND_NS: u64 = 1_000_000_000;
const CAPACITY_BYTES: usize = 1 << 20;
const WRITE: wire::HandshakeRequest = wire::HandshakeRequest { lock_type: WantedLock::Write, timeout_ms: None };

fn body(message: &impl StoreMessage) -> Vec<u8> {
    frame::encode(message).split_off(4)
}

fn type_of(reply: &ResponseFrame) -> String {
    frame::type_of(&reply.frame[4..]).unwrap().into()
}

fn due(service: &mut StoreService, now_ns: u64) -> Option<String> {
    service.next_due(now_ns, |_| true).map(|(_, reply)| type_of(&reply))
}

/// A service whose writer is client 1.
fn with_writer() -> StoreService {
    let mut service =
        StoreService::new(AllocationStore::new(&StoreConfig::new().capacity_bytes(CAPACITY_BYTES)).unwrap(), false);
    assert!(service.request(1, &body(&WRITE), 0).unwrap().is_none());
    assert_eq!(due(&mut service, 0).unwrap(), wire::HandshakeResponse::TYPE);
    service
}

/// The writer has waited since time 0 for memory that the other store holds.
fn out_of_memory() -> (StoreService, AllocationStore) {
    let mut service = with_writer();
    let mut hog = service.draft.store.sibling();
    hog.try_allocate(CAPACITY_BYTES, "").unwrap();
    assert!(service.request(1, &body(&wire::AllocateRequest { size: 1, tag: None }), 0).unwrap().is_none());
    (service, hog)
}

fn kinds(service: &StoreService) -> Vec<&str> {
    service.history.iter().map(|event| event.kind.as_str()).collect()
}

#[test]
fn an_allocation_is_retried_at_the_interval_until_memory_frees() {
    let (mut service, hog) = out_of_memory();
    for step in 1..5 {
        assert_eq!(service.deadline_ns(), step * SECOND_NS / 2);
        assert_eq!(due(&mut service, step * SECOND_NS / 2), None);
    }
    drop(hog);
    assert_eq!(due(&mut service, 5 * SECOND_NS / 2 - 1), None);
    assert_eq!(due(&mut service, 5 * SECOND_NS / 2).unwrap(), wire::AllocateResponse::TYPE);
    assert_eq!((kinds(&service), service.deadline_ns()), (vec!["rw_connected", "allocation_oom"], NEVER));
}

#[test]
fn the_default_time_out_is_a_minute() {
    let (mut service, _hog) = out_of_memory();
    assert_eq!(due(&mut service, 60 * SECOND_NS - 1), None);
    assert_eq!(service.deadline_ns(), 60 * SECOND_NS);
    assert_eq!(due(&mut service, 60 * SECOND_NS).unwrap(), wire::ErrorResponse::TYPE);
}

#[test]
fn a_writer_that_has_gone_clears_nothing() {
    let mut service = with_writer();
    service.request(1, &body(&wire::CommitRequest {}), 0).unwrap();
    service.request(2, &body(&WRITE), 0).unwrap();
    assert!(service.next_due(0, |_| false).is_none());
    assert_eq!(kinds(&service), ["rw_connected", "committed"]);
    assert_eq!(service.lock_state().waiting_writers, 0);
}

#[test]
fn a_writer_is_answered_before_the_old_layout_is_freed_and_then_finds_room() {
    let (mut service, everything) = (with_writer(), body(&wire::AllocateRequest { size: CAPACITY_BYTES, tag: None }));
    service.request(1, &everything, 0).unwrap();
    service.request(1, &body(&wire::CommitRequest {}), 0).unwrap();
    service.request(2, &body(&WRITE), 0).unwrap();
    assert_eq!(due(&mut service, 0).unwrap(), wire::HandshakeResponse::TYPE);
    assert_eq!(service.draft.store.pool.used_bytes(), CAPACITY_BYTES);
    assert_eq!(type_of(&service.request(2, &everything, 0).unwrap().unwrap()), wire::AllocateResponse::TYPE);
}

#[test]
fn damaged_requests_are_answered_or_refused_and_leak_nothing() {
    let mut service = with_writer();
    let id = &service.draft.store.try_allocate(1, "").unwrap().id;
    let bodies = [
        body(&wire::MetadataPutRequest { key: "key", allocation_id: id, offset_bytes: 300, value: b"value" }),
        body(&wire::AllocateRequest { size: 300, tag: Some("tag") }),
        body(&wire::ExportAllocationRequest { allocation_id: id }),
        body(&wire::MetadataListRequest { prefix: Some("k") }),
        body(&wire::MetadataDeleteRequest { key: "key" }),
    ];
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..20_000 {
        let mut damaged = bodies[seed as usize % bodies.len()].clone();
        let (at, byte) = (mix(seed) as usize % damaged.len(), (mix(seed) >> 32) as u8);
        damaged[at] = byte;
        if let Ok(Some(reply)) = service.request(1, &damaged, 0) {
            outcomes.insert(type_of(&reply));
        }
    }
    assert_eq!(outcomes.len(), bodies.len() + 1, "{outcomes:?}");
    service.leave(1);
    assert_eq!((service.runtime_state().spinlane_used_bytes, service.deadline_ns()), (Some(0), NEVER));
}
