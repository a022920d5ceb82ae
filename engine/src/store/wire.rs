//! The messages of the GPU Memory Service protocol. Keys that start with `spinlane_` are our
//! additions: other clients ignore them, and ours do without them.

use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::lock::{GrantedLock, WantedLock};
use super::{Allocation, Event, State};

pub(super) trait Message: Serialize {
    const TYPE: &str;
}

/// Names what a request is answered with.
pub(super) trait Request: Message {
    type Response: Message + for<'a> Deserialize<'a>;
}

macro_rules! message {
    ($name:ident $(<$life:lifetime>)? = $tag:literal { $($(#[$note:meta])* $field:ident: $type:ty),* }) => {
        #[derive(Serialize, Deserialize)]
        #[serde(tag = "type", rename = $tag)]
        pub(super) struct $name $(<$life>)? { $($(#[$note])* pub(super) $field: $type),* }

        impl $(<$life>)? Message for $name $(<$life>)? {
            const TYPE: &'static str = $tag;
        }
    };
}

macro_rules! calls {
    ($($request:ident $(<$life:lifetime>)? = $ask:literal $asked:tt => $response:ident = $answer:literal $told:tt)*) => {$(
        message!($request $(<$life>)? = $ask $asked);
        message!($response = $answer $told);

        impl $(<$life>)? Request for $request $(<$life>)? {
            type Response = $response;
        }
    )*};
}

message!(Refusal = "error_response" { error: String, code: Option<i64>, spinlane_kind: Option<i32> });

calls! {
    Handshake = "handshake_request" { lock_type: WantedLock, timeout_ms: Option<u64> }
    => Greeting = "handshake_response" {
        success: bool, committed: bool, granted_lock_type: Option<GrantedLock>, spinlane_site: Option<Site>
    }

    GetRuntimeState = "get_runtime_state_request" {}
    => RuntimeState = "get_runtime_state_response" {
        state: State, has_rw_session: bool, ro_session_count: usize, waiting_writers: usize, committed: bool,
        is_ready: bool, #[serde(skip_serializing_if = "Option::is_none")] layout_committed: Option<bool>,
        allocation_count: Option<usize>, memory_layout_hash: Option<String>,
        spinlane_site: Option<Site>, spinlane_used_bytes: Option<usize>
    }

    GetEventHistory = "get_event_history_request" {}
    => EventHistory = "get_event_history_response" { events: Option<Vec<Event>> }

    Allocate<'a> = "allocate_request" { size: usize, tag: Option<&'a str> }
    => Allocated = "allocate_response" { allocation_id: String, size: usize, aligned_size: usize, layout_slot: u64 }

    Free<'a> = "free_allocation_request" { allocation_id: &'a str }
    => Freed = "free_allocation_response" { success: bool }

    Put<'a> = "metadata_put_request" {
        key: &'a str, allocation_id: &'a str, offset_bytes: usize, #[serde(with = "serde_bytes")] value: &'a [u8]
    }
    => WasPut = "metadata_put_response" { success: bool }

    Delete<'a> = "metadata_delete_request" { key: &'a str }
    => Deleted = "metadata_delete_response" { deleted: bool }

    Commit = "commit_request" {}
    => Committed = "commit_response" { success: bool, spinlane_layout_hash: Option<String> }

    CommitLayout = "commit_layout_request" {}
    => LayoutCommitted = "commit_layout_response" {
        success: bool, memory_layout_hash: String, granted_lock_type: GrantedLock
    }

    GetAllocation<'a> = "get_allocation_request" { allocation_id: &'a str }
    => Described = "get_allocation_response" {
        allocation_id: String, size: usize, aligned_size: usize, tag: String, layout_slot: u64
    }

    Export<'a> = "export_allocation_request" { allocation_id: &'a str }
    => Exported = "export_allocation_response" {
        allocation_id: String, size: usize, aligned_size: usize, tag: String, layout_slot: u64
    }

    ListAllocations<'a> = "list_allocations_request" { tag: Option<&'a str> }
    => Listed = "list_allocations_response" { allocations: Option<Vec<Described>> }

    Get<'a> = "metadata_get_request" { key: &'a str }
    => Got = "metadata_get_response" {
        found: bool, allocation_id: Option<String>, offset_bytes: Option<usize>, value: Option<ByteBuf>
    }

    ListKeys<'a> = "metadata_list_request" { prefix: Option<&'a str> }
    => Keys = "metadata_list_response" { keys: Option<Vec<String>> }

    GetLayoutHash = "get_memory_layout_hash_request" {}
    => LayoutHash = "get_memory_layout_hash_response" { memory_layout_hash: String }

    GetLockState = "get_lock_state_request" {}
    => LockState = "get_lock_state_response" {
        state: State, has_rw_session: bool, ro_session_count: usize, waiting_writers: usize, committed: bool,
        is_ready: bool, #[serde(skip_serializing_if = "Option::is_none")] layout_committed: Option<bool>
    }

    GetAllocationState = "get_allocation_state_request" {}
    => AllocationState = "get_allocation_state_response" { allocation_count: usize }
}

/// Where a daemon's memory lies, which the protocol leaves to the client to know.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Site {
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

convert_allocation!(Described, Exported);
