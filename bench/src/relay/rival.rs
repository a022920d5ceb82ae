//! Another project's messages, which a program that links it adds to the cases `copy`, `stream` and the ping-pongs.

use anyhow::Result;

use super::pair::{Carrier, Pair};
use super::payload::Payload;
use super::ping_pong::Duplex;
use super::slot::Slot;

/// Another project's way to send messages.
#[derive(Clone, Copy, Debug)]
pub struct Rival {
    /// What its figures are called.
    pub name: &'static str,
    /// Called in both processes.
    pub connect: Connect,
}

/// Makes a connection for each setting that is worth trying, of which the quickest counts. A payload that is longer
/// than a message is cut into several, and one that is shorter is the start of a message whose rest is not touched.
type Connect = fn(&Pair<'_>, message_bytes: usize, payload_bytes: usize) -> Result<Vec<Box<dyn Duplex>>>;

/// A rival's message with a bare flag as its acknowledgement, so that it need not send a second message for that.
pub(super) struct Acknowledged {
    connection: Box<dyn Duplex>,
    slot: Slot,
    count: u64,
}

impl Acknowledged {
    pub(super) fn new(pair: &Pair<'_>, connection: Box<dyn Duplex>) -> Result<Self> {
        Ok(Self { connection, slot: Slot::new(pair, 0)?, count: 0 })
    }
}

impl Carrier for Acknowledged {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.count += 1;
        self.connection.post(source)?;
        self.connection.flush()?;
        self.slot.read().reach_eagerly(self.count).map(drop)
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.count += 1;
        self.connection.take(destination)?;
        self.slot.read().set(self.count);
        Ok(())
    }
}
