//! `spinlane recv`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use spinlane::{Device, EndpointConfig, ErrorKind, Event, Idle};
use zerocopy::IntoBytes;

use super::parse_seconds;
use crate::file::{Layout, Output};
use crate::placement::Placement;
use crate::terminal;
use crate::transfer::protocol::{ACCEPT, COMMIT, DONE, HEADER, MAX_CONTROL_BYTES, OFFER, TransferHeader};
use crate::transfer::{Link, Message, Network, Paths, Staging, Summary, is_network, max_piece_bytes, report_refusal};

/// Some other program may connect to the endpoint, and never speak.
const OFFER_TIMEOUT: Duration = Duration::from_secs(30);

/// Receive one safetensors file from `spinlane send`
#[derive(clap::Args)]
pub struct Recv {
    /// Where to listen: nixl://HOST:PORT, auto://HOST:PORT, shm://NAME or shm:///PATH
    endpoint: String,
    /// The file to write, which appears only when it is whole
    #[arg(long, short, value_name = "FILE")]
    out: PathBuf,
    /// How long to wait for a sender [default: for ever]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, allow_hyphen_values = true)]
    timeout: Option<Duration>,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    network: Network,
}

impl Recv {
    pub fn run(self) -> Result<()> {
        let output = Output::create(&self.out)?;
        let mut link = self.accept()?;
        let (device, start) = (self.placement.device, Instant::now());
        let summary = transfer(&mut link, output, device).inspect_err(|error| link.report_failure(error))?;
        link.say_last(DONE, &[]);
        terminal::print(format_args!("received {}: {}", self.out.display(), summary.describe(device, start.elapsed())))
    }

    fn accept(&self) -> Result<Link> {
        let address = self.endpoint.trim();
        let mut lane = self.placement.lane(Idle::default())?;
        // Tensors travel through the sender's pools. This side's carries only its answers.
        let config = EndpointConfig::new().address(address).pool_bytes(MAX_CONTROL_BYTES).device_pool_bytes(0);
        let endpoint = lane.open(&self.network.configure(config.peer_quota_percent(100).max_peers(1), address)?)?;
        let far = is_network(address).then_some(endpoint);
        // With port 0, no sender can connect without being told this.
        let say = if far.is_some() && address.trim_end_matches('/').ends_with(":0") {
            terminal::warn
        } else {
            terminal::hint
        };
        let address = lane.endpoint_info(endpoint)?.address;
        say(format!("waiting for a sender at {address}"));
        let start = Instant::now();
        loop {
            match lane.wait(self.timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))? {
                Some(Event::PeerJoined { peer, .. }) => return Ok(Link::new(lane, peer, far, "sender")),
                Some(Event::PeerRefused { reason: reason @ ErrorKind::Incompatible, .. }) => {
                    bail!("refused a sender: {reason}; run the same release of spinlane on both sides")
                }
                Some(Event::PeerRefused { reason, .. }) => report_refusal(reason),
                Some(_) => {}
                None => bail!(
                    "timed out: no sender connected to {address} within {} s",
                    self.timeout.unwrap_or_default().as_secs_f64()
                ),
            }
        }
    }
}

/// Writes what the header describes, and takes from the sender only messages that agree with it.
fn transfer(link: &mut Link, mut output: Output, device: Device) -> Result<Summary> {
    link.expect(Device::Cpu, 0)?;
    let offer = link.receive(OFFER, Some(Instant::now() + OFFER_TIMEOUT))?;
    let terms = TransferHeader::decode(&offer.to_vec()?, max_piece_bytes(device))?;
    link.expect(Device::Cpu, terms.header_bytes())?;
    link.send(ACCEPT, terms.as_bytes().to_vec().into())?;

    let header = receive_exactly(link, HEADER, terms.header_bytes())?.to_vec()?;
    let layout = Layout::parse(&header, terms.file_bytes()).context("the sender's file is not valid safetensors")?;
    for buffer in link.buffers(device, layout.longest_piece(terms.piece_bytes()), usize::MAX)? {
        link.reuse(buffer)?;
    }
    output.append(&(header.len() as u64).to_le_bytes())?;
    output.append(&header)?;

    let (mut staging, mut paths) = (Staging::default(), Paths::default());
    let progress = terminal::progress_bar(layout.data_bytes());
    for piece in layout.pieces(terms.piece_bytes()) {
        terminal::name_work(&progress, piece.name);
        let message = receive_exactly(link, piece.offset, piece.len)?;
        staging.drain(&message.buffer, message.len, |_, bytes| output.append(bytes))?;
        paths.add(message.path);
        progress.inc(message.len as u64);
        link.reuse(message.buffer)?;
    }
    receive_exactly(link, COMMIT, 0)?;
    terminal::name_work(&progress, "flushing to disk");
    output.commit()?;
    Ok(Summary { tensors: layout.tensor_count(), file_bytes: terms.file_bytes(), paths })
}

fn receive_exactly(link: &mut Link, tag: u64, len: usize) -> Result<Message> {
    let message = link.receive(tag, None)?;
    ensure!(
        message.len == len,
        "the sender broke the file-transfer protocol: a message has {} bytes, not {len}",
        message.len
    );
    Ok(message)
}
