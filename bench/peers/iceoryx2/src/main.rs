//! `spinlane bench relay`, with the same options and with iceoryx2 in the same rounds:
//!
//! ```sh
//! cargo run --release --manifest-path bench/peers/iceoryx2/Cargo.toml
//! ```
//!
//! It uses publish-subscribe: loan, copy in and send; receive and copy out. The acknowledgement
//! comes back as a sample of a second service.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use clap::Parser;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::{Alignment, LogLevel, Node, NodeBuilder, ServiceName, SignalHandlingMode, ipc, set_log_level};

use spinlane_bench::harness::spin_until;
use spinlane_bench::relay::{Carrier, Pair, Payload, Relay, Rival};

#[derive(Parser)]
struct Program {
    #[command(flatten)]
    relay: Relay,
}

fn main() -> Result<()> {
    Program::parse().relay.run(Some(Rival { name: "iceoryx2", connect: Iceoryx2::connect }))
}

struct Iceoryx2 {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    message_bytes: usize,
    _node: Node<ipc::Service>,
}

impl Iceoryx2 {
    fn connect(pair: &Pair<'_>, message_bytes: usize, depth: usize) -> Result<Box<dyn Carrier>> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        set_log_level(LogLevel::Error);
        let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create::<ipc::Service>()?;
        let service = |name: &str| -> Result<_> {
            let builder = node.service_builder(&ServiceName::new(name)?).publish_subscribe::<[u8]>();
            // The fewest samples that will do, so that it cycles through little memory.
            let builder = builder.max_publishers(1).max_subscribers(1).history_size(0).enable_safe_overflow(false);
            let builder = builder.subscriber_max_buffer_size(depth).subscriber_max_borrowed_samples(1);
            Ok(builder.payload_alignment(Alignment::new(64).expect("64 is a power of two")).open_or_create()?)
        };
        let name = format!("spinlane-bench/{}/{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let max_len = if pair.is_sender { message_bytes } else { 1 };
        let publisher = service(&name)?.publisher_builder().initial_max_slice_len(max_len).create()?;
        let subscriber = service(&pair.control_socket.swap::<_, String>(&name)?)?.subscriber_builder().create()?;
        // A sample that is sent before its subscriber exists is lost.
        pair.control_socket.swap::<_, ()>(&())?;
        Ok(Box::new(Self { publisher, subscriber, message_bytes, _node: node }))
    }

    #[inline(always)]
    fn publish(&self, bytes: &[u8]) -> Result<()> {
        let receivers = self.publisher.loan_slice_uninit(bytes.len())?.write_from_slice(bytes).send()?;
        ensure!(receivers == 1, "iceoryx2 dropped a sample");
        Ok(())
    }

    #[inline(always)]
    fn take(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(spin_until(|| self.subscriber.receive().transpose())??.payload());
        Ok(())
    }
}

impl Carrier for Iceoryx2 {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        // SAFETY: the payload is ours for the call.
        let bytes = unsafe { std::slice::from_raw_parts(source.host_ptr(), source.len()) };
        bytes.chunks(self.message_bytes).try_for_each(|message| self.publish(message))?;
        self.take(&mut [0])
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        // SAFETY: as in `send`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(destination.host_ptr(), destination.len()) };
        bytes.chunks_mut(self.message_bytes).try_for_each(|message| self.take(message))?;
        self.publish(&[0])
    }
}
