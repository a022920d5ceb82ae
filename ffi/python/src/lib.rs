//! `spinlane._native`. The stub beside the package documents it.

mod acceptors;
mod allocation;
mod block_ids;
mod blocks;
mod buffer_protocol;
mod cache;
mod cache_client;
mod completion;
mod dlpack;
mod dtype;
mod element;
mod errors;
mod event_loop;
mod finished;
mod frameworks;
mod lane;
mod operation;
mod options;
mod pending;
mod progress;
mod quantities;
mod read;
mod reads;
mod registrations;
mod relay;
mod rpc_client;
mod rpc_clients;
mod rpc_server;
mod shared_lane;
mod signals;
mod sleepers;
mod store;
mod stored_tensors;
mod tensor;
mod unawaited;
mod unclaimed;
mod view;
mod waker;
mod warnings;

use pyo3::prelude::*;

// Only interpreters with a GIL are tested, and a delivery relies on it to exclude a cancellation.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        cache::KvCache,
        cache_client::CacheClient,
        completion::Completion,
        event_loop::LoopWaiter,
        lane::{Lane, metrics},
        operation::Operation,
        relay::{Endpoint, Peer},
        rpc_client::RpcClient,
        rpc_server::{RpcRequest, RpcServer},
        store::{Store, find_store, serve_store},
        tensor::{Tensor, zeros},
        unawaited::take_latest_read,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::warnings::start_logging(module)
    }
}
