//! `bench rpc`: calls from one pinned process to a server's worker in another. Each has a timeout, and runs a handler.

mod bare;
mod c;
mod native;
mod ofl;

use std::path::PathBuf;

use anyhow::{Context, Result};
use spinlane::Device;
use spinlane::rpc::Request;

use crate::c_api::{self, CApi, CLibraryOption};
use crate::harness::{Cases, Choice, Common, Contenders, ControlSocket, Library, Partner, Report, Row};
use crate::harness::{help_of, name_of, pin};
use crate::relay::floor::Floor;
use crate::relay::ping_pong::{self, Exchange, stamp_reply};
use crate::relay::{Pair, Payload};
use native::NativeRpc;

pub(crate) const SERVICE: &str = "bench";
const TCP_URL: &str = "o1tcp://127.0.0.1:0";
const SMALL_BYTES: usize = 64;
const LARGE_SIZES: [usize; 2] = [1 << 20, 15 << 20];
const CONNECTIONS: usize = 64;
/// Unlike an echo, it goes to the server's handler.
pub(crate) const OP_HANDLED: u16 = 1;
const FLOOR: &str = "floor";

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Case {
    /// A small call over TCP on loopback, beside a bare socket on which both sides spin
    Tcp,
    /// A small call over shared memory, beside a bare ping-pong
    Shm,
    /// A small call to a server that has 64 connections; the floor is the same with one
    Connections,
    /// A large request, and a large reply, over TCP on loopback beside a bare socket
    Large,
}

impl Choice for Case {}

/// The options of `bench rpc`.
#[derive(Debug, clap::Args)]
pub struct Rpc {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cases: Cases<Case>,
    /// The libofl.so to measure [default: the one that was built or packaged with this program]
    #[arg(long, value_name = "FILE")]
    libofl: Option<PathBuf>,
    #[command(flatten)]
    c_library: CLibraryOption,
}

/// Every server's handler. It fills the caller's room with the request if that is as long, and otherwise only stamps
/// it. Returns the reply's length.
#[inline(always)]
fn handle(request: &[u8], reply: &mut [u8]) -> usize {
    if request.len() == reply.len() {
        reply.copy_from_slice(request);
    } else {
        stamp_reply(request, reply);
    }
    reply.len()
}

/// The same as a handler of the Rust API.
pub(crate) fn answer(mut request: Request) {
    let (payload, reply) = request.payload_and_reply();
    let len = handle(payload, reply);
    request.answer(0, len);
}

impl Rpc {
    /// Runs the benchmark and prints its results.
    pub fn run(self) -> Result<()> {
        let (cores, cases) = (self.common.cores()?, self.cases.on(Device::Cpu)?);
        let (ofl, c_api) = (Library::find(self.libofl.as_deref(), "ofl", "libofl.so")?, self.c_library.open()?);
        let play = |control_socket: &ControlSocket, mut report: Option<&mut Report>| {
            let run = Run { pair: Pair::new(control_socket, report.is_some(), &cores, self.common.time)?, ofl, c_api };
            pin(run.pair.core(0))?;
            cases.iter().try_for_each(|&case| {
                let rows = run.measure(case).with_context(|| format!("the case {} failed", name_of(case)))?;
                let Some(report) = &mut report else { return Ok(()) };
                report.title(help_of(case))?;
                rows.iter().try_for_each(|row| report.row(row))?;
                report.end_tables()
            })
        };
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return play(&control_socket, None);
        }
        let mut report = self.common.report()?;
        if !report.has_cores("rpc", 2, &cores)? {
            return Ok(());
        }
        if ofl.is_none() {
            report.skip("tcp-libofl", "there is no libofl.so beside this program; give --libofl")?;
        }
        c_api::note_absence(c_api, &mut report)?;
        let server = Partner::spawn("server")?;
        play(&server.control_socket, Some(&mut report))?;
        server.finish()
    }
}

/// Both processes run each case. All servers have the same core, which each leaves to the next when it parks.
struct Run<'a> {
    pair: Pair<'a>,
    ofl: Option<Library>,
    c_api: Option<CApi>,
}

type Exchanges = Contenders<Box<dyn Exchange>>;

impl Run<'_> {
    fn measure(&self, case: Case) -> Result<Vec<Row>> {
        let (pair, small) = (&self.pair, [SMALL_BYTES; 2]);
        let native = |url: &str, connections| NativeRpc::new(pair, url, connections).map(Box::new);
        let shm_url = |name: &str| format!("o1shm://bench-{}-{name}", std::process::id());
        let beside_socket = |name, contenders: &mut Exchanges| {
            contenders.add(FLOOR, Box::new(bare::Socket::new(pair)?));
            native(TCP_URL, 1).map(|tcp| contenders.add(name, tcp))
        };
        match case {
            Case::Tcp => self.race(small, &["tcp", "tcp-libofl"], |contenders| {
                beside_socket("tcp", contenders)?;
                if let Some(library) = self.ofl {
                    contenders.add("tcp-libofl", Box::new(ofl::Connection::new(pair, library)?));
                }
                Ok(())
            }),
            Case::Shm => self.race(small, &["shm", "shm-nonblocking", "shm-c"], |contenders| {
                for floor in Floor::duplex_candidates(pair, SMALL_BYTES)? {
                    contenders.add(FLOOR, Box::new(floor));
                }
                contenders.add("shm", native(&shm_url("blocking"), 1)?);
                contenders.add("shm-nonblocking", Box::new(native(&shm_url("nonblocking"), 1)?.nonblocking()));
                if let Some(api) = self.c_api {
                    contenders.add("shm-c", Box::new(c::CRpc::new(pair, api, &shm_url("c"))?));
                }
                Ok(())
            }),
            Case::Connections => {
                let tcp = ("tcp-64-connections", [TCP_URL; 2].map(String::from));
                let rows = [tcp, ("shm-64-connections", ["one", "many"].map(shm_url))].map(|(name, [one, many])| {
                    self.race(small, &[name], |contenders| {
                        contenders.add(FLOOR, native(&one, 1)?);
                        native(&many, CONNECTIONS).map(|many| contenders.add(name, many))
                    })
                });
                Ok(rows.into_iter().collect::<Result<Vec<_>>>()?.concat())
            }
            Case::Large => {
                let requests = LARGE_SIZES.map(|len| ("request", [len, SMALL_BYTES]));
                let loads = requests.into_iter().chain(LARGE_SIZES.map(|len| ("reply", [SMALL_BYTES, len])));
                let rows = loads.map(|(name, sizes)| self.race(sizes, &[name], |all| beside_socket(name, all)));
                Ok(rows.collect::<Result<Vec<_>>>()?.concat())
            }
        }
    }

    /// A row for each of `names` that `enter` adds to the contenders, for a request and a reply of these sizes.
    fn race(
        &self,
        sizes: [usize; 2],
        names: &[&str],
        enter: impl FnOnce(&mut Exchanges) -> Result<()>,
    ) -> Result<Vec<Row>> {
        let mut payloads = [Payload::new(Device::Cpu, sizes[0])?, Payload::new(Device::Cpu, sizes[1])?];
        let (mut contenders, len) = (Exchanges::new(), sizes[0].max(sizes[1]));
        enter(&mut contenders)?;
        let results = contenders.race(|contenders| {
            let mut exchanges: Vec<_> = contenders.iter_mut().map(|exchange| &mut **exchange as _).collect();
            ping_pong::compare(&self.pair, payloads.each_mut(), &mut exchanges)
        })?;
        let row = |&name: &&str| {
            let timing = results.best(name)?;
            let row = Row::new(name, len, timing).floor(results.best(FLOOR)?);
            Some(if len > SMALL_BYTES { row.with("gb_per_s", len as f64 / timing.p50_ns) } else { row })
        };
        Ok(names.iter().filter_map(row).collect())
    }
}
