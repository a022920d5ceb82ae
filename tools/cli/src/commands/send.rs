//! `spinlane send`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use spinlane::{Device, EndpointConfig, ErrorKind, Event, Idle, Options};
use zerocopy::IntoBytes;

use super::parse_seconds;
use crate::file::JoinedFile;
use crate::placement::Placement;
use crate::terminal;
use crate::transfer::protocol::{ACCEPT, COMMIT, DONE, HEADER, OFFER, TransferHeader};
use crate::transfer::{
    Link, Network, Paths, Staging, Step, Summary, TOKEN_VARIABLE, details, is_network, max_piece_bytes,
};

/// Even a timeout of zero must leave time for one handshake.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_millis(250);
/// Some other program may listen at the endpoint, and never answer.
const MIN_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Send a safetensors model to `spinlane recv`, tensor by tensor
#[derive(clap::Args)]
pub struct Send {
    /// Where the receiver listens: nixl://HOST:PORT, auto://HOST:PORT, shm://NAME or shm:///PATH
    endpoint: String,
    /// A safetensors file of any dtypes and size, or a model's folder or index, which arrives as one file
    file: PathBuf,
    /// How long to keep trying to connect
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds, allow_hyphen_values = true)]
    timeout: Duration,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    network: Network,
}

impl Send {
    pub fn run(self) -> Result<()> {
        let input = JoinedFile::open(&self.file)?;
        let mut link = self.connect()?;
        let start = Instant::now();
        let summary = self.transfer(&mut link, &input).inspect_err(|error| link.report_failure(error))?;
        let summary = summary.describe(self.placement.device, start.elapsed());
        terminal::print(format_args!("sent {}: {summary}", self.file.display()))
    }

    fn connect(&self) -> Result<Link> {
        let address = self.endpoint.trim();
        let mut lane = self.placement.lane(Idle::default())?;
        let pool_bytes = if self.placement.device == Device::Cpu { 4 << 20 } else { 32 << 20 };
        let config = EndpointConfig::new().pool_bytes(pool_bytes).peer_quota_percent(100).max_peers(1);
        let endpoint = lane.open(&self.network.configure(config, address)?)?;
        terminal::hint(format_args!("connecting to {address}"));
        let options = Options::new().timeout(self.timeout.max(MIN_CONNECT_TIMEOUT));
        lane.connect(0, endpoint, address, &options)?;
        let connected = loop {
            if let Some(Event::Completed(completion)) = lane.wait(None)? {
                break completion;
            }
        };
        if let Some(error) = connected.error() {
            return Err(self.explain_connect(address, &error));
        }
        let peer = connected.peer.context("the connect completed without its peer")?;
        Ok(Link::new(lane, peer, is_network(address).then_some(endpoint), "receiver"))
    }

    fn explain_connect(&self, address: &str, error: &spinlane::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::TimedOut => anyhow!(
                "timed out: no receiver answered at {address} within {} s{}; check the address, start `spinlane recv`, \
                 or raise --timeout",
                self.timeout.as_secs_f64(),
                details(error)
            ),
            ErrorKind::Full => anyhow!("the receiver at {address} is busy with another sender"),
            ErrorKind::PermissionDenied if is_network(address) => {
                anyhow!("{error}; give both sides the same --token-file or {TOKEN_VARIABLE}")
            }
            _ => anyhow!("cannot connect to {address}: {error}"),
        }
    }

    fn transfer(&self, link: &mut Link, input: &JoinedFile) -> Result<Summary> {
        let device = self.placement.device;
        let offer = TransferHeader::new(input.file_bytes(), input.header.len(), max_piece_bytes(device));
        link.expect(Device::Cpu, 0)?;
        link.send(OFFER, offer.as_bytes().to_vec().into())?;
        let answer = link.receive(ACCEPT, Instant::now().checked_add(self.timeout.max(MIN_ANSWER_TIMEOUT)))?;
        let terms = TransferHeader::decode(&answer.to_vec()?, offer.piece_bytes())?;
        // From here on the receiver says only that it is done, or why it has failed.
        link.reuse(answer.buffer)?;
        link.send(HEADER, input.header.clone().into())?;

        let paths = send_tensors(link, input, device, terms.piece_bytes())?;
        input.check_unchanged()?;
        link.send(COMMIT, Vec::new().into())?;
        link.receive(DONE, None)?;
        Ok(Summary { tensors: input.layout.tensor_count(), file_bytes: input.file_bytes(), paths })
    }
}

/// Returns when the receiver has every piece.
fn send_tensors(link: &mut Link, input: &JoinedFile, device: Device, piece_bytes: usize) -> Result<Paths> {
    let mut spare =
        link.buffers(device, input.layout.longest_piece(piece_bytes), input.layout.pieces(piece_bytes).count())?;
    let (mut staging, mut paths, in_flight) = (Staging::default(), Paths::default(), spare.len());
    let progress = terminal::progress_bar(input.layout.data_bytes());
    let mut reclaim = |link: &mut Link| loop {
        match link.step(None)? {
            Step::Sent(message) if matches!(message.tag, OFFER | HEADER) => {}
            Step::Sent(message) => {
                paths.add(message.path);
                progress.inc(message.len as u64);
                return Ok(message.buffer);
            }
            Step::Received(_) => return Err(link.out_of_turn()),
        }
    };
    for piece in input.layout.pieces(piece_bytes) {
        let mut buffer = spare.pop().map_or_else(|| reclaim(link), Ok)?;
        terminal::name_work(&progress, piece.name);
        buffer.set_len(piece.len)?;
        staging.fill(&mut buffer, |offset, bytes| input.read(piece.offset + offset as u64, bytes))?;
        link.send(piece.offset, buffer)?;
    }
    for _ in 0..in_flight {
        reclaim(link)?;
    }
    Ok(paths)
}
