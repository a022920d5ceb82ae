//! `spinlane bench relay`, with the same options and with iceoryx2 in the same rounds:
//!
//! ```sh
//! cargo run --release --manifest-path bench/peers/iceoryx2/Cargo.toml
//! ```
//!
//! It uses publish-subscribe, with a service for each direction and ports that are not thread-safe. A subscriber polls
//! without a pause, and never waits for an event. It may copy by the same loops as spinlane.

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
use spinlane_bench::relay::{Copies, Duplex, Pair, Payload, Relay, Rival};
use spinlane_ring::sync::prefetch_range_for_write;

/// How many messages spinlane's stream has in flight.
const STREAM_DEPTH: usize = 256;
const KIB: usize = 1 << 10;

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
    copies: Copies,
}

impl Setting {
    /// Those that may be the quickest. A long message may go in several samples, so that the two copies overlap.
    fn worth_trying(message_bytes: usize, payload_bytes: usize) -> Vec<Self> {
        use Copies::*;
        let plain = |(sample_bytes, depth, copies)| Self { sample_bytes, depth, works_ahead: false, copies };
        let ahead = |setting| Self { works_ahead: true, ..plain(setting) };
        let messages = payload_bytes.div_ceil(message_bytes);
        if messages > 1 {
            // With room for all of them, the publisher never yields its core.
            return [STREAM_DEPTH, messages].map(|depth| plain((message_bytes, depth, Memcpy))).into();
        }
        let whole = |copies| (message_bytes, 1, copies);
        let mut settings = vec![plain(whole(Memcpy)), ahead(whole(Memcpy))];
        if payload_bytes <= 256 * KIB {
            settings.extend([plain(whole(Lookahead)), ahead(whole(Lookahead)), ahead(whole(Prefetched))]);
        }
        let pipelines = [
            (8 * KIB, 16, Lookahead),
            (16 * KIB, 16, Memcpy),
            (16 * KIB, 16, Lookahead),
            (32 * KIB, 8, Lookahead),
            (64 * KIB, 4, Lookahead),
            (64 * KIB, 16, Memcpy),
            (64 * KIB, 16, Lookahead),
            (64 * KIB, 16, StreamedOut),
            (64 * KIB, 64, Streamed),
        ];
        settings.extend(pipelines.map(plain).into_iter().filter(|setting| setting.sample_bytes < payload_bytes));
        settings
    }
}

fn connect(pair: &Pair<'_>, message_bytes: usize, payload_bytes: usize) -> Result<Vec<Box<dyn Duplex>>> {
    let settings = Setting::worth_trying(message_bytes, payload_bytes);
    settings.into_iter().map(|setting| Ok(Box::new(Iceoryx2::new(pair, setting)?) as _)).collect()
}

struct Iceoryx2 {
    next: Option<SampleMutUninit<ipc::Service, [MaybeUninit<u8>], ()>>,
    last: Option<Sample<ipc::Service, [u8], ()>>,
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    setting: Setting,
    _node: Node<ipc::Service>,
}

impl Iceoryx2 {
    fn new(pair: &Pair<'_>, setting: Setting) -> Result<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let Setting { sample_bytes, depth, .. } = setting;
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
        Ok(Self { next: None, last: None, publisher, subscriber, setting, _node: node })
    }
}

impl Duplex for Iceoryx2 {
    fn post(&mut self, source: &mut Payload) -> Result<()> {
        let Setting { sample_bytes, works_ahead, copies, .. } = self.setting;
        for bytes in source.bytes().chunks(sample_bytes) {
            let mut sample = match self.next.take() {
                Some(sample) => sample,
                None => self.publisher.loan_slice_uninit(sample_bytes)?,
            };
            // SAFETY: the bytes fit, and the rest of a sample is shared memory that nobody reads.
            let sample = unsafe {
                copies.copy_in(bytes.as_ptr(), sample.payload_mut().as_mut_ptr().cast(), bytes.len());
                sample.assume_init()
            };
            ensure!(sample.send()? == 1, "iceoryx2 dropped a sample");
        }
        if works_ahead {
            let next = self.next.insert(self.publisher.loan_slice_uninit(sample_bytes)?);
            if copies == Copies::Prefetched {
                prefetch_range_for_write(next.payload().as_ptr().cast(), source.bytes().len());
            }
        }
        Ok(())
    }

    fn take(&mut self, destination: &mut Payload) -> Result<()> {
        let Setting { sample_bytes, works_ahead, copies, .. } = self.setting;
        self.last = None;
        for bytes in destination.bytes().chunks_mut(sample_bytes) {
            let sample = poll_until(|| self.subscriber.receive().transpose())??;
            // SAFETY: both slices have this length.
            unsafe { copies.copy_out(sample.payload()[..bytes.len()].as_ptr(), bytes.as_mut_ptr(), bytes.len()) };
            if works_ahead {
                self.last = Some(sample);
            }
        }
        Ok(())
    }
}
