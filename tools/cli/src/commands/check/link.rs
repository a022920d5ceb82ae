//! A connection on which the two sides take turns to speak, in JSON. Both must be of one release, so only their
//! first words have to stay as they are.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spinlane::{Endpoint, ErrorKind, Lane, Options, Peer};

use super::side::Side;
use crate::transfer::details;

const WORDS: u64 = u64::from_le_bytes(*b"SPLCHECK");
/// The tag of a case's message on the channel, which shares the connection with the words.
pub(super) const PAYLOAD: u64 = WORDS + 1;
/// The longest words are a side's findings, and NIXL's metadata.
const MAX_WORDS_BYTES: usize = 1 << 20;
const STRANGER: &str = "the other side is not `spinlane check`, is another version of it, or its words were damaged";

/// An error of any of its calls ends the check.
pub(super) struct Link {
    pub(super) endpoint: Endpoint,
    pub(super) peer: Peer,
    speaks_first: bool,
    patience: Duration,
    /// When the other side last showed that it runs.
    last_sign: Instant,
    words: Vec<u8>,
}

impl Link {
    pub(super) fn new(side: &Side, endpoint: Endpoint, peer: Peer) -> Self {
        let (speaks_first, words) = (!side.settings.is_listener, vec![0; MAX_WORDS_BYTES]);
        Self { endpoint, peer, speaks_first, patience: side.patience(), last_sign: Instant::now(), words }
    }

    /// For when the sides have last spoken on another link.
    pub(super) fn resume(&mut self) -> &mut Self {
        self.last_sign = Instant::now();
        self
    }

    /// It returns when the other side has heard it.
    pub(super) fn say(&mut self, lane: &mut Lane, value: &impl Serialize) -> Result<()> {
        let said = lane.send_blocking(self.peer, &serde_json::to_vec(value)?, WORDS, &self.options());
        said.map_err(|error| self.explain(&error))?;
        self.resume();
        Ok(())
    }

    pub(super) fn hear<T: DeserializeOwned>(&mut self, lane: &mut Lane) -> Result<T> {
        loop {
            let options = self.options();
            // The payload of a failed case is first in line until its sender has taken it back.
            let is_payload = |kind| matches!(kind, ErrorKind::TooSmall | ErrorKind::Aborted);
            match lane.recv_blocking(self.peer, &mut self.words, &options) {
                Ok(message) if message.tag == PAYLOAD => {}
                Err(error) if is_payload(error.kind()) && self.last_sign.elapsed() < self.patience => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(message) => {
                    ensure!(message.tag == WORDS, STRANGER);
                    return serde_json::from_slice(&self.resume().words[..message.len]).context(STRANGER);
                }
                Err(error) => return Err(self.explain(&error)),
            }
        }
    }

    /// Tells the other side ours, and returns its own.
    pub(super) fn swap<T: Serialize + DeserializeOwned>(&mut self, lane: &mut Lane, ours: &T) -> Result<T> {
        if self.speaks_first {
            self.say(lane, ours)?;
            return self.hear(lane);
        }
        let theirs = self.hear(lane)?;
        self.say(lane, ours).map(|()| theirs)
    }

    fn options(&self) -> Options {
        Options::new().timeout(self.patience.saturating_sub(self.last_sign.elapsed()))
    }

    fn explain(&self, error: &spinlane::Error) -> Error {
        match error.kind() {
            ErrorKind::PeerGone => {
                anyhow!("the other side is gone: it ended, was stopped or was cut off{}", details(error))
            }
            ErrorKind::TimedOut => anyhow!(
                "the other side has not answered for {} s: it is stopped or stuck; on a slow machine, raise --peer-timeout",
                self.patience.as_secs_f64()
            ),
            _ => anyhow!("the connection to the other side failed: {error}"),
        }
    }
}
