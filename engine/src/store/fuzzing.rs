//! The store's parsers, for [`crate::fuzzing`].

use super::connection::decode;
use super::frame::{self, FrameBuffer};
use super::lock::WantedLock;
use super::service::StoreService;
use super::strides::StridedElements;
use super::{AllocationStore, Manifest, StoreConfig, Tensor, wire};
use crate::fuzzing::Target;

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "store-requests", samples: requests, parse: serve },
    Target { name: "store-response", samples: responses, parse: parse_response },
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

fn responses() -> Vec<Vec<u8>> {
    let allocation = wire::GetAllocationResponse {
        allocation_id: "id".into(),
        size: 300,
        aligned_size: 4096,
        tag: "tag".into(),
        layout_slot: 1,
    };
    let frames = [
        frame::encode(&wire::ErrorResponse { error: "no".into(), code: Some(1), spinlane_kind: Some(2) }),
        frame::encode(&wire::HandshakeResponse {
            success: true,
            committed: true,
            granted_lock_type: None,
            spinlane_site: Some(wire::StoreDevice { gpu_uuid: Some([9; 16].into()), ordinal: 1, capacity_bytes: 4096 }),
        }),
        frame::encode(&wire::ListAllocationsResponse { allocations: Some(vec![allocation]) }),
        frame::encode(&wire::MetadataGetResponse {
            found: true,
            allocation_id: Some("id".into()),
            offset_bytes: Some(3),
            value: Some(b"value".to_vec().into()),
        }),
    ];
    frames.map(|frame| frame[4..].to_vec()).into()
}

/// Reads a body as the answer to each request whose response has a shape of its own.
fn parse_response(body: &[u8]) -> bool {
    fn answers<R: wire::StoreRequest>(body: &[u8]) -> bool {
        let (is_accepted, error) = match decode::<R>(body) {
            Ok(answer) => (true, answer.err()),
            Err(error) => (false, Some(error)),
        };
        assert!(error.is_none_or(|error| !error.to_string().contains(char::is_control)));
        is_accepted
    }
    answers::<wire::HandshakeRequest>(body)
        | answers::<wire::GetRuntimeStateRequest>(body)
        | answers::<wire::GetEventHistoryRequest>(body)
        | answers::<wire::AllocateRequest>(body)
        | answers::<wire::CommitRequest>(body)
        | answers::<wire::CommitLayoutRequest>(body)
        | answers::<wire::ListAllocationsRequest>(body)
        | answers::<wire::MetadataGetRequest>(body)
        | answers::<wire::MetadataListRequest>(body)
}

fn manifests() -> Vec<Vec<u8>> {
    let mut manifest = Manifest::new();
    manifest.set_metadata("format", "pt");
    manifest.push("weight", "BF16", &[2, 3], 12).and_then(|()| manifest.push("bias", "F32", &[3], 12)).unwrap();
    let first_version = manifest.encode().unwrap();
    let weight = manifest.tensors()[0].clone();
    manifest.add(Tensor { name: "turned".into(), shape: vec![3, 2], strides: Some(vec![2, 6]), ..weight }).unwrap();
    vec![first_version, manifest.encode().unwrap()]
}

fn parse_manifest(bytes: &[u8]) -> bool {
    let Ok(manifest) = Manifest::decode(bytes) else { return false };
    for tensor in manifest.tensors() {
        match StridedElements::of(tensor) {
            Some(elements) => assert!(elements.row_major().take(1000).all(|place| place.end <= tensor.len)),
            None => assert!(tensor.info().is_none_or(|info| info.size_bytes() == tensor.len as u64)),
        }
        assert!(tensor.offset.checked_add(tensor.len).is_some());
    }
    Manifest::decode(&manifest.encode().unwrap()).unwrap();
    true
}
