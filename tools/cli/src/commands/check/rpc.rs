//! A case of rpc. The side that listens serves echoes for as long as the case lasts, and the other makes them.

use std::time::Instant;

use anyhow::{Context, Result};
use spinlane::rpc::{Call, Client, ClientConfig, OP_ECHO, Server, ServerConfig};
use spinlane::{Engine, ErrorKind, Path};

use super::cases::{Case, ECHO_BYTES, Group, Halt, Outcome, Timing, Transport};
use super::link::Link;
use super::relay::check_completion;
use super::side::Side;

const SERVICE: &str = "spinlane-check";

pub(super) fn run(side: &mut Side, link: &mut Link, group: &Group, case: Case, first_round: usize) -> Result<Outcome> {
    if side.settings.is_listener {
        let server = serve(side, group.transport);
        link.say(&mut side.lane, &server.as_ref().map(port_of))?;
        return match server {
            Ok(_server) => Ok(link.hear::<Outcome>(&mut side.lane)?.map_err(Halt::at_other_side)),
            Err(halt) => Ok(Err(halt)),
        };
    }
    let port = match link.hear::<Outcome<u16>>(&mut side.lane)? {
        Ok(port) => port,
        Err(halt) => return Ok(Err(halt.at_other_side())),
    };
    let config = ClientConfig::new(url(side, group.transport, port), SERVICE).max_inflight(1);
    let client = side.lane.rpc_open(&config.max_request_bytes(ECHO_BYTES).max_reply_bytes(ECHO_BYTES));
    let outcome = client.map_err(Halt::of_opening).and_then(|client| {
        let connected = side.lane.rpc_connect_blocking(client, &side.options()).map_err(|error| match error.kind() {
            ErrorKind::TimedOut | ErrorKind::Unreachable if port != 0 => {
                Halt::Failed(format!("{error}; a firewall may block the free port that it got, {port}"))
            }
            _ => Halt::of_opening(error),
        });
        let outcome = connected.and_then(|()| echo(side, client, group, case, first_round).map_err(Halt::failed));
        side.lane.rpc_close(client).map_err(Halt::failed).and(outcome)
    });
    link.say(&mut side.lane, &outcome)?;
    Ok(outcome)
}

/// Each side takes the place from its own address, so the listener cannot send its caller elsewhere.
fn url(side: &Side, transport: Transport, port: u16) -> String {
    let address = &side.settings.address;
    match transport {
        Transport::Shm => format!("o1shm://{}-rpc", address.shm_place().unwrap_or_default()),
        Transport::Rdma => format!("o1rdma://{}:{port}", address.host().unwrap_or_default()),
        _ => format!("o1tcp://{}:{port}", address.host().unwrap_or_default()),
    }
}

/// Shared memory has none, which is told as 0.
fn port_of(server: &Server) -> u16 {
    server.urls()[0].rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(0)
}

fn serve(side: &Side, transport: Transport) -> Outcome<Server> {
    if transport == Transport::Rdma && side.settings.address.ip().is_some_and(|ip| ip.is_unspecified()) {
        return Err(Halt::Skipped("it listens at every address; listen at that of the RDMA link".into()));
    }
    let config = ServerConfig::new(url(side, transport, 0), SERVICE).max_connections(1).max_inflight(1);
    let config = config.max_request_bytes(ECHO_BYTES).max_reply_bytes(ECHO_BYTES);
    let server = Engine::new().and_then(|engine| engine.rpc_server(&config)).map_err(Halt::of_opening)?;
    // A server answers echoes itself, and any other request that is dropped fails.
    server.start(drop).map_err(Halt::failed)?;
    Ok(server)
}

fn echo(side: &mut Side, client: Client, group: &Group, case: Case, first_round: usize) -> Result<Timing> {
    let (memory, options) = (side.memory(group.on_gpu), side.options());
    // SAFETY: the two lie apart, in memory that outlives the lane.
    let (mut request, mut reply) =
        unsafe { (memory.view(false, 0, case.len)?, memory.view(false, case.len, case.len)?) };
    if case.path == Path::RpcRdma {
        // SAFETY: as above, and the reply is only ever compared.
        unsafe { side.lane.rpc_register(client, &reply) }?;
    }
    let mut timings = Vec::new();
    for round in first_round..first_round + case.rounds() {
        side.payloads.fill(&mut request, round)?;
        let start = Instant::now();
        let done = side.lane.rpc_call_blocking(client, Call::new(OP_ECHO).part(&request), &mut reply, &options)?;
        timings.push(Timing { time: start.elapsed(), path: check_completion(&done, case)? });
        side.payloads.check(&reply, round, false)?;
    }
    timings.into_iter().min_by_key(|timing| timing.time).context("a case has no rounds")
}
