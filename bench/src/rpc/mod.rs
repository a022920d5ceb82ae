//! `bench rpc`: calls from one pinned process to a server's worker in another.

mod bare;
mod ofl;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use spinlane::rpc::{Call, Client, ClientConfig, Request, Server, ServerConfig};
use spinlane::{Device, Engine, Idle, Lane, LaneConfig};

use crate::harness::{Common, ControlSocket, Partner, Report, Row, Timing, pin};
use crate::relay::floor::Floor;
use crate::relay::forms::PLAIN;
use crate::relay::{Carrier, Pair, Payload};

const SERVICE: &str = "bench";
const SMALL_BYTES: usize = 64;
const LARGE_SIZES: [usize; 2] = [1 << 20, 15 << 20];
const CONNECTIONS: usize = 64;
/// Fills the caller's room with a reply that starts and ends as the request does.
const OP_STAMP: u16 = 1;

/// The options of `bench rpc`.
#[derive(Debug, clap::Args)]
pub struct Rpc {
    #[command(flatten)]
    common: Common,
    /// The libofl.so to measure [default: the one that was built or packaged with this program]
    #[arg(long, value_name = "FILE")]
    libofl: Option<PathBuf>,
}

/// One way to get a reply to a request.
trait Exchange {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()>;

    /// The second process's part of `count` calls, unless a server's thread has it.
    fn serve(&mut self, _count: usize, _request: &mut Payload, _reply: &mut Payload) -> Result<()> {
        Ok(())
    }
}

/// Stamps the reply as `OP_STAMP` does.
fn stamp_reply(request: &[u8], reply: &mut [u8]) {
    let (last_word, end) = (&request[request.len() - 8..], reply.len() - 8);
    reply[..8].copy_from_slice(&request[..8]);
    reply[end..].copy_from_slice(last_word);
}

/// The clients in the first process, and their server in the second.
enum NativeRpc {
    Calling { lane: Box<Lane>, client: Client },
    Serving { _server: Box<Server> },
}

impl NativeRpc {
    /// One of the connections is used, and the others stay idle.
    fn new(pair: &Pair<'_>, is_tcp: bool, connections: usize) -> Result<Self> {
        if !pair.is_sender {
            let url = if is_tcp {
                "o1tcp://127.0.0.1:0".into()
            } else {
                format!("o1shm://bench-{}-{connections}", std::process::id())
            };
            let server = pair.engine.rpc_server(&ServerConfig::new(url, SERVICE).workers_on([pair.core(0)]))?;
            server.start(|mut request: Request| {
                let (payload, reply) = request.payload_and_reply();
                let len = reply.len();
                stamp_reply(payload, reply);
                request.answer(0, len);
            })?;
            pair.control_socket.swap::<_, ()>(&server.urls()[0])?;
            return Ok(Self::Serving { _server: Box::new(server) });
        }
        let config =
            ClientConfig::new(pair.control_socket.recv::<String>()?, SERVICE).max_reply_bytes(16 << 20).max_inflight(1);
        let mut lane = pair.engine.lane(&LaneConfig::new().idle(Idle::Spin))?;
        let mut connect = || {
            let client = lane.rpc_open(&config)?;
            lane.rpc_connect_blocking(client, &PLAIN).map(|()| client)
        };
        let client = (1..connections).try_fold(connect()?, |_, _| connect())?;
        pair.control_socket.send(&())?;
        Ok(Self::Calling { lane: Box::new(lane), client })
    }
}

impl Exchange for NativeRpc {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        let Self::Calling { lane, client } = self else { unreachable!("only the first process calls") };
        let op = if request.len() == reply.len() { spinlane::rpc::OP_ECHO } else { OP_STAMP };
        lane.rpc_call_blocking(*client, Call::new(op).part(&*request.bytes()), reply.bytes(), &PLAIN)?;
        Ok(())
    }
}

/// The relay's floor has no reply, so it hands its own request back.
impl Exchange for Floor {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        self.send(request)?;
        stamp_reply(request.bytes(), reply.bytes());
        Ok(())
    }

    fn serve(&mut self, count: usize, request: &mut Payload, _: &mut Payload) -> Result<()> {
        (0..count).try_for_each(|_| self.recv(request))
    }
}

fn compare(pair: &Pair<'_>, sizes: [usize; 2], contenders: &mut [&mut dyn Exchange]) -> Result<Vec<Timing>> {
    let (mut request, mut reply) = (Payload::new(Device::Cpu, sizes[0])?, Payload::new(Device::Cpu, sizes[1])?);
    pair.rounds(contenders.len(), |round, samples| {
        let contender = &mut *contenders[round.contender];
        if !pair.is_sender {
            return contender.serve(round.count, &mut request, &mut reply);
        }
        samples.time_each(round.count, |number| {
            let stamp = round.seed << 32 | number as u64;
            request.stamp(stamp);
            contender.call(&mut request, &mut reply)?;
            ensure!(reply.has_stamp(stamp), "a reply had wrong bytes");
            Ok(())
        })
    })
}

impl Rpc {
    /// Runs the benchmark and prints its results.
    pub fn run(self) -> Result<()> {
        let (cores, library) = (self.common.cores()?, ofl::Library::find(self.libofl.as_deref())?);
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return self.run_cases(&control_socket, &cores, library.as_ref(), None);
        }
        let mut report = self.common.report()?;
        if !report.has_cores("rpc", 2, &cores)? {
            return Ok(());
        }
        if library.is_none() {
            report.note("tcp-libofl           skipped: there is no libofl.so beside this program; give --libofl")?;
        }
        let server = Partner::spawn("server")?;
        self.run_cases(&server.control_socket, &cores, library.as_ref(), Some(&mut report))?;
        server.finish()
    }

    fn run_cases(
        &self,
        control_socket: &ControlSocket,
        cores: &[usize],
        library: Option<&ofl::Library>,
        mut report: Option<&mut Report>,
    ) -> Result<()> {
        let pair =
            Pair { control_socket, is_sender: report.is_some(), engine: Engine::new()?, cores, time: self.common.time };
        pin(pair.core(0))?;
        // The second of the contenders is the floor.
        let mut case = |name: &str, sizes: [usize; 2], contenders: &mut [&mut dyn Exchange]| {
            let (timings, len) = (compare(&pair, sizes, contenders)?, sizes[0].max(sizes[1]));
            let row = Row::new(name, len, timings[0]).floor(timings[1]);
            let row = if len > SMALL_BYTES { row.with("gb_per_s", len as f64 / timings[0].p50_ns) } else { row };
            report.as_mut().map_or(Ok(()), |report| report.row(&row))
        };
        let (mut socket, small) = (bare::Socket::new(&pair)?, [SMALL_BYTES; 2]);
        let (mut tcp, mut shm) = (NativeRpc::new(&pair, true, 1)?, NativeRpc::new(&pair, false, 1)?);
        case("tcp", small, &mut [&mut tcp, &mut socket])?;
        if let Some(library) = library {
            case("tcp-libofl", small, &mut [&mut ofl::Connection::new(&pair, library)?, &mut socket])?;
        }
        case("shm", small, &mut [&mut shm, &mut Floor::new(&pair, SMALL_BYTES)?])?;
        case("tcp-64-connections", small, &mut [&mut NativeRpc::new(&pair, true, CONNECTIONS)?, &mut tcp])?;
        case("shm-64-connections", small, &mut [&mut NativeRpc::new(&pair, false, CONNECTIONS)?, &mut shm])?;
        LARGE_SIZES
            .into_iter()
            .try_for_each(|len| case("request", [len, SMALL_BYTES], &mut [&mut tcp, &mut socket]))?;
        LARGE_SIZES.into_iter().try_for_each(|len| case("reply", [SMALL_BYTES, len], &mut [&mut tcp, &mut socket]))
    }
}
