//! Blocking calls through the C API, to a server that has its handler through the C API too.

use std::ffi::CString;
use std::ptr::{from_ref, null_mut};

use anyhow::Result;

use super::{OP_HANDLED, SERVICE, handle};
use crate::c_api::header::{self, Functions, Handle, Span};
use crate::c_api::{CApi, CLane, call_c};
use crate::relay::ping_pong::Exchange;
use crate::relay::{Pair, Payload};

pub(super) enum CRpc {
    Calling { lane: Box<CLane>, client: u64 },
    Serving { api: CApi, server: Handle },
}

impl CRpc {
    /// Only the server's `url` counts.
    pub(super) fn new(pair: &Pair<'_>, api: CApi, url: &str) -> Result<Self> {
        let (url, service) = (CString::new(url)?, CString::new(SERVICE)?);
        if !pair.is_sender {
            let (urls, cores, mut server) = ([url.as_ptr()], [pair.core(0) as u32], null_mut());
            let config = header::ServerConfig {
                urls: urls.as_ptr(),
                url_count: 1,
                service: service.as_ptr(),
                workers: 1,
                cores: cores.as_ptr(),
                ..Default::default()
            };
            // SAFETY: the config's pointers outlast the call, and the table of functions outlasts the server.
            unsafe {
                call_c!(api, spl_rpc_server_new(api.engine, &config, &mut server))?;
                call_c!(api, spl_rpc_server_start(server, handler, from_ref(api.functions).cast_mut().cast()))?;
            }
            pair.control_socket.swap::<_, ()>(&url)?;
            return Ok(Self::Serving { api, server });
        }
        let url: CString = pair.control_socket.recv()?;
        let lane = CLane::new(api, &header::LaneConfig { idle: header::IDLE_SPIN, ..Default::default() })?;
        let config = header::ClientConfig {
            url: url.as_ptr(),
            service: service.as_ptr(),
            max_inflight: 1,
            ..Default::default()
        };
        let mut client = 0;
        // SAFETY: the lane is live, and the config's pointers outlast the call.
        unsafe {
            call_c!(api, spl_rpc_open(lane.handle, &config, &mut client))?;
            call_c!(api, spl_rpc_connect_blocking(lane.handle, client, &lane.options))?;
        }
        pair.control_socket.send(&())?;
        Ok(Self::Calling { lane: Box::new(lane), client })
    }
}

/// A failure here shows at the caller, as an error or as a wrong reply.
unsafe extern "C" fn handler(functions: Handle, request: Handle) {
    let mut info = header::RequestInfo::default();
    // SAFETY: the server was given the table of functions, and the request's bytes are ours until we answer.
    unsafe {
        let functions = &*functions.cast::<Functions>();
        let len = match (functions.spl_rpc_request_get_info)(request, &mut info) {
            0 => handle(
                std::slice::from_raw_parts(info.payload, info.payload_len),
                std::slice::from_raw_parts_mut(info.reply, info.reply_capacity),
            ),
            _ => 0,
        };
        (functions.spl_rpc_answer)(request, 0, len);
    }
}

impl Exchange for CRpc {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        let Self::Calling { lane, client } = self else { unreachable!("only the first process calls") };
        let (part, range) = (Span(request.host_ptr(), request.len(), 0), Span(reply.host_ptr(), reply.len(), 0));
        let message = header::Message {
            op: OP_HANDLED.into(),
            parts: &part,
            part_count: 1,
            ranges: &range,
            range_count: 1,
            ..Default::default()
        };
        // SAFETY: the lane is live, and both payloads are ours until the call returns.
        unsafe { call_c!(lane.api, spl_rpc_call_blocking(lane.handle, *client, &message, &lane.options, None, None)) }
    }
}

impl Drop for CRpc {
    fn drop(&mut self) {
        if let Self::Serving { api, server } = self {
            // SAFETY: the server is ours, and is not used again.
            unsafe { (api.functions.spl_rpc_server_free)(*server) }
        }
    }
}
