//! The store's parsers, for [`crate::fuzzing`].

use super::frame::{self, FrameBuffer};
use super::lock::WantedLock;
use super::service::StoreService;
use super::{AllocationStore, Manifest, StoreConfig, wire};
use crate::fuzzing::Target;

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "store-requests", samples: requests, parse: serve },
    Target { name: "store-manifest", samples: manifests, parse: parse_manifest },
];

fn requests() -> Vec<Vec<u8>> {
    let frames = [
        frame::encode(&wire::HandshakeRequest { lock_type: WantedLock::Write, timeout_ms: Some(5) }),
        frame::encode(&wire::AllocateRequest { size: 300, tag: Some("tag") }),
        frame::encode(&wire::MetadataPutRequest { key: "key", allocation_id: "id", offset_bytes: 3, value: b"value" }),
        frame::encode(&wire::ExportAllocationRequest { allocation_id: "id" }),
        frame::encode(&wire::MetadataListRequest { prefix: Some("k") }),
        frame::encode(&wire::MetadataDeleteRequest { key: "key" }),
        frame::encode(&wire::FreeAllocationRequest { allocation_id: "id" }),
        frame::encode(&wire::CommitRequest {}),
    ];
    let sealing = [
        frame::encode(&wire::HandshakeRequest { lock_type: WantedLock::WriteDataIfSealed, timeout_ms: None }),
        frames[1].clone(),
        frame::encode(&wire::CommitLayoutRequest {}),
        frames[1].clone(),
    ];
    vec![
        sealing.concat(),
        frames.concat(),
        frame::encode(&wire::GetRuntimeStateRequest {}),
        frame::encode(&wire::GetEventHistoryRequest {}),
    ]
}

/// Plays one client's stream to a new service.
fn serve(bytes: &[u8]) -> bool {
    let mut service =
        StoreService::new(AllocationStore::new(&StoreConfig::new().capacity_bytes(1 << 16)).unwrap(), false);
    let mut received = FrameBuffer::default();
    for chunk in bytes.chunks(61) {
        let mut rest = chunk;
        while !rest.is_empty() {
            let len = std::io::Read::read(&mut rest, received.space()).unwrap();
            received.filled(len);
        }
        loop {
            let Ok(first) = received.first(1 << 12) else { return false };
            let Some(body) = first else { break };
            let (len, Ok(reply)) = (body.len(), service.request(1, body, 0)) else { return false };
            // A request that waits holds up the client's next one.
            let Some(reply) = reply.or_else(|| service.next_due(0, |_| true).map(|(_, reply)| reply)) else {
                return true;
            };
            frame::type_of(&reply.frame[4..]).unwrap();
            if reply.is_last {
                return true;
            }
            received.consume(len);
        }
    }
    service.leave(1);
    true
}

fn manifests() -> Vec<Vec<u8>> {
    let mut manifest = Manifest::new();
    manifest.set_metadata("format", "pt");
    manifest.push("weight", "BF16", &[2, 3], 12).and_then(|()| manifest.push("bias", "F32", &[3], 12)).unwrap();
    vec![manifest.encode().unwrap()]
}

fn parse_manifest(bytes: &[u8]) -> bool {
    let Ok(manifest) = Manifest::decode(bytes) else { return false };
    for tensor in manifest.tensors() {
        assert!(tensor.info().is_none_or(|info| info.size_bytes() == tensor.len as u64));
        assert!(tensor.offset.checked_add(tensor.len).is_some());
    }
    Manifest::decode(&manifest.encode().unwrap()).unwrap();
    true
}
