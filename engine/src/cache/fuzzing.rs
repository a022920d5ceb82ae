//! What the cache's daemon and its clients read of each other, for [`crate::fuzzing`].

use super::daemon::fuzzing::{arenas, parse_arena};
use super::status::{self, NamespaceStatus, Status, TierStatus};
use super::wire::{CacheReply, CacheRequest, ChunkFormat, HeldSlot, KeyList, NO_ROOM, PRESENT, Welcome};
use crate::error::ErrorKind;
use crate::fuzzing::Target;

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "cache-request", samples: requests, parse: parse_request },
    Target { name: "cache-reply", samples: replies, parse: parse_reply },
    Target { name: "cache-status", samples: reports, parse: parse_report },
    Target { name: "cache-arena", samples: arenas, parse: parse_arena },
];

fn requests() -> Vec<Vec<u8>> {
    let format = ChunkFormat { chunk_bytes: 5000, digest: [9; 32] };
    let list = KeyList { namespace: "model", format, keys: &[[1; 32], [2; 32]] };
    let requests = [
        CacheRequest::Hello { wants_arena: true },
        CacheRequest::Ping,
        CacheRequest::Reserve { list, parent: Some([3; 32]) },
        CacheRequest::Publish,
        CacheRequest::Hold { list },
        CacheRequest::Release,
        CacheRequest::LookedUp { namespace: "model", hits: 2, misses: 3, last_hit: [2; 32] },
        CacheRequest::Abandon { arena_id: 5, writer: 6 },
        CacheRequest::Status,
        CacheRequest::Clear { namespace: None },
        CacheRequest::Clear { namespace: Some("model") },
    ];
    requests.iter().map(|request| request.encode(7)).collect()
}

fn parse_request(packet: &[u8]) -> bool {
    let Ok((id, request)) = CacheRequest::decode(packet) else { return false };
    assert_eq!(CacheRequest::decode(&request.encode(id)), Ok((id, request)));
    true
}

fn replies() -> Vec<Vec<u8>> {
    let replies = [
        CacheReply::Welcome(Welcome { daemon: 4, arena_id: 5, writer: 6, max_reserved_bytes: 1 << 30 }),
        CacheReply::Done,
        CacheReply::Reserved { slots: &[PRESENT, 3.into(), NO_ROOM] },
        CacheReply::Held { slots: &[HeldSlot { slot: 3.into(), generation: 8.into() }] },
        CacheReply::Failed { kind: ErrorKind::Stale, reason: "cause" },
    ];
    replies.iter().map(|reply| reply.encode(7)).collect()
}

fn parse_reply(packet: &[u8]) -> bool {
    let Ok((id, reply)) = CacheReply::decode(packet) else { return false };
    assert_eq!(CacheReply::decode(&reply.encode(id)), Ok((id, reply)));
    true
}

fn reports() -> Vec<Vec<u8>> {
    let namespaces = vec![NamespaceStatus { name: "model".into(), chunk_bytes: 5000, ..NamespaceStatus::default() }];
    let disk = Some(TierStatus { entries: 3, ..TierStatus::default() });
    vec![status::encode(&Status { pid: 1, socket: "/run/cache".into(), disk, namespaces, ..Status::default() })]
}

fn parse_report(report: &[u8]) -> bool {
    status::decode(report).is_some()
}
