//! `spinlane._native`. The stub beside the package documents it.

mod acceptors;
mod blocks;
mod buffer_protocol;
mod dlpack;
mod dtype;
mod errors;
mod frameworks;
mod lane;
mod operation;
mod options;
mod pending;
mod relay;
mod rpc_client;
mod rpc_server;
mod shared_lane;
mod store;
mod tensor;
mod view;
mod waker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        blocks::KvCache,
        lane::{Lane, metrics},
        operation::{Completion, LoopWaiter, Operation},
        relay::{Endpoint, Peer},
        rpc_client::RpcClient,
        rpc_server::{RpcRequest, RpcServer},
        store::{Store, serve_store},
        tensor::{Tensor, zeros},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
