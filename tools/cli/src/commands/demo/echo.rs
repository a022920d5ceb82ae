//! The demo's second process, which sends back whatever it gets.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use rustix::process::{Pid, Signal};
use spinlane::{Buffer, Device, EndpointConfig, Idle, Options};
use spinlane_bench::harness::local_nixl;

use super::MAX_MESSAGE_BYTES;
use crate::placement::Placement;
use crate::transfer::is_network;

pub const ECHO_COMMAND: &str = "demo-echo";
/// The tag of an empty message that wakes the second process, and is not sent back.
pub(super) const WAKE: u64 = 0;
/// Long enough to stay awake for the whole of a round trip.
pub(super) const IDLE: Idle = Idle::SpinThenPark(Duration::from_millis(1));

/// The endpoint of either process. Messages of this size never take a device slot.
pub(super) fn endpoint_config(address: &str, token: &str) -> EndpointConfig {
    let config =
        EndpointConfig::new().pool_bytes(MAX_MESSAGE_BYTES).peer_quota_percent(100).device_pool_bytes(0).max_peers(1);
    if is_network(address) { config.nixl(local_nixl().token(token)) } else { config }
}

/// A secret, so that only the second process can join over a network.
pub(super) fn make_token() -> Result<String> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).context("cannot make a token")?;
    Ok(format!("{:x}", u128::from_ne_bytes(bytes)))
}

/// It reads the token and the address from its standard input.
#[derive(clap::Args)]
pub struct Echo {
    parent: i32,
    device: Device,
}

impl Echo {
    pub fn run(self) -> Result<()> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The signal does not come for a parent that died before this.
        ensure!(Pid::as_raw(rustix::process::getppid()) == self.parent, "the demo has ended");
        let mut lane = Placement { device: self.device, core: None }.lane(IDLE)?;
        let invitation = std::io::read_to_string(std::io::stdin())?;
        let (token, address) = invitation.split_once(' ').context("the demo has ended")?;
        let endpoint = lane.open(&endpoint_config(address, token))?;
        let mut buffer = Buffer::zeroed(self.device, MAX_MESSAGE_BYTES)?;
        let options = Options::new();
        let peer = lane.connect_blocking(endpoint, address, &options)?;
        loop {
            buffer.set_len(MAX_MESSAGE_BYTES)?;
            let message = lane.recv_blocking(peer, &mut buffer, &options)?;
            if message.tag != WAKE {
                // The copy back waits for a word, so that it cannot disturb the timing.
                lane.recv_blocking(peer, &mut [0u8; 0], &options)?;
                buffer.set_len(message.len)?;
                lane.send_blocking(peer, &buffer, message.tag, &options)?;
            }
        }
    }
}

/// A running [`Echo`]. It ends when this is dropped, or when this process dies.
pub(super) struct EchoProcess(Child);

impl EchoProcess {
    pub(super) fn start(device: Device) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe().context("cannot find this program")?);
        command.args([ECHO_COMMAND, &std::process::id().to_string(), &device.to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        command.spawn().map(Self).context("cannot start the second process")
    }

    /// Tells it where to connect.
    pub(super) fn invite(&mut self, address: &str, token: &str) -> Result<()> {
        let written = self.0.stdin.take().map_or(Ok(()), |mut stdin| write!(stdin, "{token} {address}"));
        written.map_err(|_| self.cause_of_death())
    }

    pub(super) fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    /// Waits for a process that is ending, and says why it did.
    pub(super) fn cause_of_death(&mut self) -> Error {
        let mut said = String::new();
        let _ = self.0.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said));
        let status = self.0.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let cause = if said.is_empty() { &status } else { said.trim().trim_start_matches("spinlane: ") };
        anyhow!("the second process died: {cause}")
    }
}

impl Drop for EchoProcess {
    fn drop(&mut self) {
        // Both fail only for a process that has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
