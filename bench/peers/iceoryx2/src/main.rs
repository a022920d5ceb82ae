//! `spinlane bench relay`, with the same options and with iceoryx2 in the same rounds:
//!
//! ```sh
//! cargo run --release --manifest-path bench/peers/iceoryx2/Cargo.toml
//! ```
//!
//! It uses publish-subscribe, with a service for each direction and ports that are not thread-safe. A subscriber polls
//! without a pause, and never waits for an event.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use clap::Parser;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::{Alignment, LogLevel, Node, NodeBuilder, ServiceName, SignalHandlingMode, ipc, set_log_level};
use iceoryx2::sample::Sample;
use iceoryx2::sample_mut_uninit::SampleMutUninit;

use spinlane_bench::harness::poll_until;
use spinlane_bench::relay::{Duplex, Pair, Payload, Relay, Rival};

/// How many messages spinlane's stream has in flight.
const STREAM_DEPTH: usize = 256;
/// A long message may also go in samples of this size with this depth, so that the two copies overlap.
const PIPELINES: [(usize, usize); 3] = [(16 << 10, 16), (64 << 10, 16), (64 << 10, 64)];

#[derive(Parser)]
struct Program {
    #[command(flatten)]
    relay: Relay,
}

fn main() -> Result<()> {
    set_log_level(LogLevel::Error);
    Program::parse().relay.run(Some(Rival { name: "iceoryx2", connect }))
}

#[derive(Clone, Copy)]
struct Setting {
    sample_bytes: usize,
    /// How many samples a subscriber's buffer holds.
    depth: usize,
    /// Whether the next sample is loaned, and the last one dropped, while the other side works. That saves time, but
    /// takes more memory in turn.
    works_ahead: bool,
}

fn connect(pair: &Pair<'_>, message_bytes: usize, payload_bytes: usize) -> Result<Vec<Box<dyn Duplex>>> {
    let setting = |sample_bytes, depth| Setting { sample_bytes, depth, works_ahead: false };
    let mut settings = match payload_bytes.div_ceil(message_bytes) {
        1 => vec![setting(message_bytes, 1), Setting { works_ahead: true, ..setting(message_bytes, 1) }],
        // With room for all of them, the publisher never yields its core.
        messages => vec![setting(message_bytes, STREAM_DEPTH), setting(message_bytes, messages)],
    };
    let pipelines = PIPELINES.into_iter().filter(|&(sample_bytes, _)| sample_bytes < message_bytes.min(payload_bytes));
    settings.extend(pipelines.map(|(sample_bytes, depth)| setting(sample_bytes, depth)));
    settings.into_iter().map(|setting| Ok(Box::new(Iceoryx2::new(pair, setting)?) as _)).collect()
}

struct Iceoryx2 {
    next: Option<SampleMutUninit<ipc::Service, [MaybeUninit<u8>], ()>>,
    last: Option<Sample<ipc::Service, [u8], ()>>,
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    sample_bytes: usize,
    works_ahead: bool,
    _node: Node<ipc::Service>,
}

impl Iceoryx2 {
    fn new(pair: &Pair<'_>, Setting { sample_bytes, depth, works_ahead }: Setting) -> Result<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create::<ipc::Service>()?;
        let service = |name: &str| -> Result<_> {
            let builder = node.service_builder(&ServiceName::new(name)?).publish_subscribe::<[u8]>();
            // The fewest samples that will do, so that it cycles through little memory.
            let builder = builder.max_publishers(1).max_subscribers(1).history_size(0).enable_safe_overflow(false);
            let builder = builder.subscriber_max_buffer_size(depth).subscriber_max_borrowed_samples(1);
            Ok(builder.payload_alignment(Alignment::new(64).expect("64 is a power of two")).open_or_create()?)
        };
        let name = format!("spinlane-bench/{}/{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let publisher = service(&name)?.publisher_builder().initial_max_slice_len(sample_bytes).create()?;
        let subscriber = service(&pair.control_socket.swap::<_, String>(&name)?)?.subscriber_builder().create()?;
        // A sample that is sent before its subscriber exists is lost.
        pair.control_socket.swap::<_, ()>(&())?;
        Ok(Self { next: None, last: None, publisher, subscriber, sample_bytes, works_ahead, _node: node })
    }
}

impl Duplex for Iceoryx2 {
    fn post(&mut self, source: &mut Payload) -> Result<()> {
        for bytes in source.bytes().chunks(self.sample_bytes) {
            let mut sample = match self.next.take() {
                Some(sample) => sample,
                None => self.publisher.loan_slice_uninit(self.sample_bytes)?,
            };
            // SAFETY: the bytes fit, and the rest of a sample is shared memory that nobody reads.
            let sample = unsafe {
                sample.payload_mut().as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                sample.assume_init()
            };
            ensure!(sample.send()? == 1, "iceoryx2 dropped a sample");
        }
        if self.works_ahead {
            self.next = Some(self.publisher.loan_slice_uninit(self.sample_bytes)?);
        }
        Ok(())
    }

    fn take(&mut self, destination: &mut Payload) -> Result<()> {
        self.last = None;
        for bytes in destination.bytes().chunks_mut(self.sample_bytes) {
            let sample = poll_until(|| self.subscriber.receive().transpose())??;
            bytes.copy_from_slice(&sample.payload()[..bytes.len()]);
            if self.works_ahead {
                self.last = Some(sample);
            }
        }
        Ok(())
    }
}
