//! Calls through the Rust API. The clients are in the first process, and their server in the second.

use anyhow::Result;
use spinlane::rpc::{Call, Client, ClientConfig, Server, ServerConfig};
use spinlane::{Idle, Lane, LaneConfig, Options};

use super::{OP_HANDLED, SERVICE, answer};
use crate::harness::timed_options;
use crate::relay::link::complete_with;
use crate::relay::ping_pong::Exchange;
use crate::relay::{Pair, Payload};

pub(super) enum NativeRpc {
    Calling { lane: Box<Lane>, client: Client, options: Box<Options>, blocks: bool },
    Serving { _server: Box<Server> },
}

impl NativeRpc {
    /// One of the connections is used, and the others stay idle. Only the server's `url` counts.
    pub(super) fn new(pair: &Pair<'_>, url: &str, connections: usize) -> Result<Self> {
        if !pair.is_sender {
            let server = pair.engine.rpc_server(&ServerConfig::new(url, SERVICE).workers_on([pair.core(0)]))?;
            server.start(answer)?;
            pair.control_socket.swap::<_, ()>(&server.urls()[0])?;
            return Ok(Self::Serving { _server: Box::new(server) });
        }
        let config =
            ClientConfig::new(pair.control_socket.recv::<String>()?, SERVICE).max_reply_bytes(16 << 20).max_inflight(1);
        let (mut lane, options) = (pair.engine.lane(&LaneConfig::new().idle(Idle::Spin))?, timed_options());
        let mut connect = || {
            let client = lane.rpc_open(&config)?;
            lane.rpc_connect_blocking(client, &options).map(|()| client)
        };
        let client = (1..connections).try_fold(connect()?, |_, _| connect())?;
        pair.control_socket.send(&())?;
        Ok(Self::Calling { lane: Box::new(lane), client, options: Box::new(options), blocks: true })
    }

    /// Has it use `rpc_call` and `wait`, in place of `rpc_call_blocking`. Its replies must outlive it.
    pub(super) fn nonblocking(mut self) -> Self {
        if let Self::Calling { blocks, .. } = &mut self {
            *blocks = false;
        }
        self
    }
}

impl Exchange for NativeRpc {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        let Self::Calling { lane, client, options, blocks } = self else {
            unreachable!("only the first process calls")
        };
        if *blocks {
            lane.rpc_call_blocking(*client, Call::new(OP_HANDLED).part(&*request.bytes()), reply.bytes(), options)?;
            return Ok(());
        }
        // SAFETY: we wait for the completion, and after an error the lane is dropped first.
        let room = unsafe { reply.lend(0, reply.len()) };
        lane.rpc_call(0, *client, Call::new(OP_HANDLED).part(&*request.bytes()), room, options)?;
        complete_with(lane, |_| ())
    }
}
