//! Streams tensors to a second process, with several in flight and one event loop on each side.
//!
//! Run it with `cargo run -p spinlane --example relay`.

use std::error::Error;
use std::process::Command;
use std::time::Duration;

use spinlane::{Completion, DType, EndpointConfig, Engine, Event, Label, Lane, LaneConfig, Options, TensorInfo};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MESSAGES: u64 = 8;
const SHAPE: [u64; 2] = [16, 4096];
const MESSAGE_BYTES: usize = 16 * 4096 * 2;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let engine = Engine::new()?;
    let mut lane = engine.lane(&LaneConfig::new())?;
    match std::env::args().nth(1) {
        None => receive(&mut lane),
        Some(address) => send(&mut lane, &address),
    }
}

fn receive(lane: &mut Lane) -> Result<()> {
    let endpoint = lane.open(&EndpointConfig::new())?;
    let address = lane.endpoint_info(endpoint)?.address;
    let mut sender = Command::new(std::env::current_exe()?).arg(address).spawn()?;

    // A call that does not block takes ownership of its buffer, and its completion gives the buffer back.
    for token in 0..MESSAGES {
        lane.recv(token, endpoint, vec![0; MESSAGE_BYTES].into(), &Options::new().timeout(TIMEOUT))?;
    }
    for _ in 0..MESSAGES {
        let message = next_completion(lane)?;
        let bytes = message.buffer.as_ref().and_then(|buffer| buffer.as_slice()).ok_or("no buffer came back")?;
        assert_eq!(bytes, [message.tag as u8; MESSAGE_BYTES]);
        println!("message {} has {} bytes, and came by {:?}", message.tag, message.len, message.path);
    }
    assert!(sender.wait()?.success());
    Ok(())
}

fn send(lane: &mut Lane, address: &str) -> Result<()> {
    let options = Options::new().timeout(TIMEOUT);
    let endpoint = lane.open(&EndpointConfig::new())?;
    let peer = lane.connect_blocking(endpoint, address, &options)?;
    for step in 0..MESSAGES {
        let label = Label::new(step).tensor(TensorInfo::new(DType::BF16, &SHAPE)?);
        lane.send(step, peer, vec![step as u8; MESSAGE_BYTES].into(), label, &options)?;
    }
    // A send completes when the receiver has the whole message.
    for _ in 0..MESSAGES {
        next_completion(lane)?;
    }
    Ok(())
}

/// Drives the lane until an operation ends. Its other events report peers that join and leave.
fn next_completion(lane: &mut Lane) -> Result<Completion> {
    loop {
        if let Some(Event::Completed(completion)) = lane.wait(None)? {
            return completion.error().map_or(Ok(completion), |error| Err(error.into()));
        }
    }
}
