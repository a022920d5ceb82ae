//! The messages of the GPU Memory Service protocol. Keys that start with `spinlane_` are our
//! additions: other clients ignore them, and ours do without them.

use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::lock::{GrantedLock, WantedLock};
use super::{Allocation, Event, State};

/// `TYPE` is the value of its key `type`.
pub(super) trait StoreMessage: Serialize {
    const TYPE: &str;
}

/// Names what a request is answered with.
pub(super) trait StoreRequest: StoreMessage {
    type Response: StoreMessage + for<'a> Deserialize<'a>;
}

macro_rules! message {
    ($name:ident $(<$life:lifetime>)? = $tag:literal { $($(#[$note:meta])* $field:ident: $type:ty),* }) => {
        #[derive(Serialize, Deserialize)]
        #[serde(tag = "type", rename = $tag)]
        pub(super) struct $name $(<$life>)? { $($(#[$note])* pub(super) $field: $type),* }

        impl $(<$life>)? StoreMessage for $name $(<$life>)? {
            const TYPE: &'static str = $tag;
        }
    };
}

macro_rules! calls {
    ($($request:ident $(<$life:lifetime>)? = $ask:literal $asked:tt => $response:ident = $answer:literal $told:tt)*) => {$(
        message!($request $(<$life>)? = $ask $asked);
        message!($response = $answer $told);

        impl $(<$life>)? StoreRequest for $request $(<$life>)? {
            type Response = $response;
        }
    )*};
}

message!(ErrorResponse = "error_response" { error: String, code: Option<i64>, spinlane_kind: Option<i32> });

calls! {
    HandshakeRequest = "handshake_request" { lock_type: WantedLock, timeout_ms: Option<u64> }
    => HandshakeResponse = "handshake_response" {
        success: bool, committed: bool, granted_lock_type: Option<GrantedLock>, spinlane_site: Option<StoreDevice>
    }

    GetRuntimeStateRequest = "get_runtime_state_request" {}
    => GetRuntimeStateResponse = "get_runtime_state_response" {
        state: State, has_rw_session: bool, ro_session_count: usize, waiting_writers: usize, committed: bool,
        is_ready: bool, #[serde(skip_serializing_if = "Option::is_none")] layout_committed: Option<bool>,
        allocation_count: Option<usize>, memory_layout_hash: Option<String>,
        spinlane_site: Option<StoreDevice>, spinlane_used_bytes: Option<usize>
    }

    GetEventHistoryRequest = "get_event_history_request" {}
    => GetEventHistoryResponse = "get_event_history_response" { events: Option<Vec<Event>> }

    AllocateRequest<'a> = "allocate_request" { size: usize, tag: Option<&'a str> }
    => AllocateResponse = "allocate_response" {
        allocation_id: String, size: usize, aligned_size: usize, layout_slot: u64
    }

    FreeAllocationRequest<'a> = "free_allocation_request" { allocation_id: &'a str }
    => FreeAllocationResponse = "free_allocation_response" { success: bool }

    MetadataPutRequest<'a> = "metadata_put_request" {
        key: &'a str, allocation_id: &'a str, offset_bytes: usize, #[serde(with = "serde_bytes")] value: &'a [u8]
    }
    => MetadataPutResponse = "metadata_put_response" { success: bool }

    MetadataDeleteRequest<'a> = "metadata_delete_request" { key: &'a str }
    => MetadataDeleteResponse = "metadata_delete_response" { deleted: bool }

    CommitRequest = "commit_request" {}
    => CommitResponse = "commit_response" { success: bool, spinlane_layout_hash: Option<String> }

    CommitLayoutRequest = "commit_layout_request" {}
    => CommitLayoutResponse = "commit_layout_response" {
        success: bool, memory_layout_hash: String, granted_lock_type: GrantedLock
    }

    GetAllocationRequest<'a> = "get_allocation_request" { allocation_id: &'a str }
    => GetAllocationResponse = "get_allocation_response" {
        allocation_id: String, size: usize, aligned_size: usize, tag: String, layout_slot: u64
    }

    ExportAllocationRequest<'a> = "export_allocation_request" { allocation_id: &'a str }
    => ExportAllocationResponse = "export_allocation_response" {
        allocation_id: String, size: usize, aligned_size: usize, tag: String, layout_slot: u64
    }

    ListAllocationsRequest<'a> = "list_allocations_request" { tag: Option<&'a str> }
    => ListAllocationsResponse = "list_allocations_response" { allocations: Option<Vec<GetAllocationResponse>> }

    MetadataGetRequest<'a> = "metadata_get_request" { key: &'a str }
    => MetadataGetResponse = "metadata_get_response" {
        found: bool, allocation_id: Option<String>, offset_bytes: Option<usize>, value: Option<ByteBuf>
    }

    MetadataListRequest<'a> = "metadata_list_request" { prefix: Option<&'a str> }
    => MetadataListResponse = "metadata_list_response" { keys: Option<Vec<String>> }

    GetMemoryLayoutHashRequest = "get_memory_layout_hash_request" {}
    => GetMemoryLayoutHashResponse = "get_memory_layout_hash_response" { memory_layout_hash: String }

    GetLockStateRequest = "get_lock_state_request" {}
    => GetLockStateResponse = "get_lock_state_response" {
        state: State, has_rw_session: bool, ro_session_count: usize, waiting_writers: usize, committed: bool,
        is_ready: bool, #[serde(skip_serializing_if = "Option::is_none")] layout_committed: Option<bool>
    }

    GetAllocationStateRequest = "get_allocation_state_request" {}
    => GetAllocationStateResponse = "get_allocation_state_response" { allocation_count: usize }
}

/// Where a daemon's memory lies, which the protocol leaves to the client to know.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct StoreDevice {
    /// None for host memory.
    pub(super) gpu_uuid: Option<ByteArray<16>>,
    /// The GPU's ordinal in the daemon.
    pub(super) ordinal: u32,
    pub(super) capacity_bytes: usize,
}

macro_rules! convert_allocation {
    ($($message:ident),*) => {$(
        impl From<&Allocation> for $message {
            fn from(allocation: &Allocation) -> Self {
                let Allocation { id, size, aligned_size, tag, layout_slot } = allocation.clone();
                Self { allocation_id: id, size, aligned_size, tag, layout_slot }
            }
        }

        impl From<$message> for Allocation {
            fn from($message { allocation_id, size, aligned_size, tag, layout_slot }: $message) -> Self {
                Self { id: allocation_id, size, aligned_size, tag, layout_slot }
            }
        }
    )*};
}

convert_allocation!(GetAllocationResponse, ExportAllocationResponse);
