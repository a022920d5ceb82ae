//! The connection between a sender and a receiver, with its failures put into words.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use spinlane::{Buffer, Device, Endpoint, ErrorKind, Event, Lane, Options, Path, Peer};

use super::buffer_count;
use super::protocol::{FAILURE, MAX_CONTROL_BYTES};

const SEND_TOKEN: u64 = 0;
const RECV_TOKEN: u64 = 1;
/// A peer that does not read a last message in this time learns only that we have gone.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Link {
    lane: Lane,
    peer: Peer,
    /// The endpoint, if it has NIXL.
    far: Option<Endpoint>,
    /// "sender" or "receiver".
    peer_role: &'static str,
    /// A peer that has failed or gone needs no farewell.
    has_ended: bool,
}

/// A message, and the buffer that it was sent from or received into.
pub struct Message {
    pub tag: u64,
    pub len: usize,
    pub path: Option<Path>,
    pub buffer: Buffer,
}

impl Message {
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.buffer.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

pub enum Step {
    Sent(Message),
    Received(Message),
}

impl Link {
    pub fn new(lane: Lane, peer: Peer, far: Option<Endpoint>, peer_role: &'static str) -> Self {
        Self { lane, peer, far, peer_role, has_ended: false }
    }

    /// The buffers for pieces of `len` bytes, of which `most` are needed at most. NIXL moves host
    /// pieces straight from the sender's to the receiver's.
    pub fn buffers(&mut self, device: Device, len: usize, most: usize) -> Result<Vec<Buffer>> {
        let (count, len) = (buffer_count(len).min(most), len.max(MAX_CONTROL_BYTES));
        let Some(endpoint) = self.far.filter(|_| count > 0) else {
            return Ok((0..count).map(|_| Buffer::zeroed(device, len)).collect::<Result<_, _>>()?);
        };
        let mut whole = Buffer::shareable(device, count * len)?;
        self.lane.register_buffer(endpoint, &whole)?;
        Ok((0..count).rev().map(|index| whole.split_off(index * len)).collect::<Result<_, _>>()?)
    }

    /// Starts a send, which ends as a [`Step::Sent`].
    pub fn send(&mut self, tag: u64, buffer: Buffer) -> Result<()> {
        let started = self.lane.send(SEND_TOKEN, self.peer, buffer, tag, &Options::new());
        Ok(started.map(drop).map_err(|refused| refused.error)?)
    }

    /// Starts a receive into a new buffer for `len` bytes, or for a failure in their place.
    pub fn expect(&mut self, device: Device, len: usize) -> Result<()> {
        self.reuse(Buffer::zeroed(device, len.max(MAX_CONTROL_BYTES))?)
    }

    /// Starts a receive into a buffer that came from [`expect`](Self::expect) or [`buffers`](Self::buffers).
    pub fn reuse(&mut self, mut buffer: Buffer) -> Result<()> {
        buffer.set_len(buffer.capacity())?;
        let started = self.lane.recv(RECV_TOKEN, self.peer, buffer, &Options::new());
        Ok(started.map(drop).map_err(|refused| refused.error)?)
    }

    /// Waits for a send or a receive to end. The peer's failure or death is an error.
    pub fn step(&mut self, deadline: Option<Instant>) -> Result<Step> {
        let role = self.peer_role;
        let completion = loop {
            match self.lane.wait(deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))? {
                None => bail!("the {role} connected but did not answer in time"),
                Some(Event::Completed(completion)) => break completion,
                Some(Event::PeerLeft { peer, reason, .. }) if peer == self.peer => {
                    return Err(self.explain(&reason.into()));
                }
                Some(Event::PeerRefused { reason, .. }) => report_refusal(reason),
                Some(_) => {}
            }
        };
        if let Some(error) = completion.error() {
            return Err(self.explain(&error));
        }
        let buffer = completion.buffer.context("a message completed without its buffer")?;
        let message = Message { tag: completion.tag, len: completion.len, path: completion.path, buffer };
        if completion.token == SEND_TOKEN {
            return Ok(Step::Sent(message));
        }
        if message.tag == FAILURE {
            self.has_ended = true;
            let reason = Message { len: message.len.min(MAX_CONTROL_BYTES), ..message }.to_vec()?;
            bail!("the {role} failed: {}", String::from_utf8_lossy(&reason));
        }
        Ok(Step::Received(message))
    }

    /// Waits for the peer's next message, which must have this tag.
    pub fn receive(&mut self, tag: u64, deadline: Option<Instant>) -> Result<Message> {
        loop {
            if let Step::Received(message) = self.step(deadline)? {
                ensure!(message.tag == tag, self.out_of_turn());
                return Ok(message);
            }
        }
    }

    pub fn out_of_turn(&self) -> Error {
        anyhow!("the {} broke the file-transfer protocol: a message came out of turn", self.peer_role)
    }

    fn explain(&mut self, cause: &spinlane::Error) -> Error {
        let role = self.peer_role;
        self.has_ended = cause.kind() != ErrorKind::TooSmall;
        match cause.kind() {
            ErrorKind::PeerGone => anyhow!(
                "the peer is gone: the {role} died, disconnected or was cut off before the transfer ended{}",
                details(cause)
            ),
            ErrorKind::TooSmall => anyhow!("the {role} broke the file-transfer protocol: a message is too long"),
            _ => anyhow!("the connection to the {role} failed: {cause}"),
        }
    }

    /// Sends this side's last message. Whether the peer reads it changes nothing here.
    pub fn say_last(&mut self, tag: u64, bytes: &[u8]) {
        if !self.has_ended {
            let _ = self.lane.send_blocking(self.peer, bytes, tag, &Options::new().timeout(FAREWELL_TIMEOUT));
        }
    }

    /// Tells the peer why this side gives up.
    pub fn report_failure(&mut self, error: &Error) {
        let text = format!("{error:#}");
        self.say_last(FAILURE, &text.as_bytes()[..text.len().min(MAX_CONTROL_BYTES)]);
    }
}

/// What an error says beyond its kind, in brackets, to follow our own words for that kind.
pub fn details(error: &spinlane::Error) -> String {
    if *error == error.kind().into() { String::new() } else { format!(" ({error})") }
}

/// Mentions a process that was turned away. As a warning, so that a stuck log does not stop the transfer.
pub fn report_refusal(reason: ErrorKind) {
    match reason {
        ErrorKind::Full => tracing::warn!("refused a second sender"),
        ErrorKind::PermissionDenied => tracing::warn!("refused a peer that runs as another user, or has another token"),
        _ => tracing::warn!("refused a connection: {reason}"),
    }
}
