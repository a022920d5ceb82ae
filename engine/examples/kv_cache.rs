//! Stores two KV blocks in the host's KV cache, looks up a longer prompt, and loads the blocks that hit.
//!
//! Start `spinlane cache serve --socket /tmp/kv-cache --capacity 1G`, and then run it with
//! `cargo run -p spinlane --example kv_cache -- /tmp/kv-cache`.

use std::error::Error;
use std::time::Duration;

use spinlane::cache::{Client, ClientConfig, Entries, Key};
use spinlane::{Device, Engine, KvLayout, KvShape, LaneConfig, Options};

const LAYERS: u32 = 4;
const SHAPE: KvShape = KvShape { block_count: 4, piece_bytes: 4096 };
const BLOCK_BYTES: usize = LAYERS as usize * 2 * SHAPE.piece_bytes;
const NAMESPACE: &str = "example-model";
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let socket = std::env::args_os().nth(1).ok_or("give the path of the daemon's socket")?;
    let client = Client::new(socket, &ClientConfig::new().device(Device::Cpu))?;
    client.wait_ready(Some(TIMEOUT))?;

    let engine = Engine::new()?;
    let mut lane = engine.lane(&LaneConfig::new())?;
    let options = Options::new().timeout(TIMEOUT);
    let mut memory = [1u8, 2, 0, 0].map(|byte| vec![byte; BLOCK_BYTES]).concat();
    // SAFETY: the layout covers `memory`, which nothing else touches until the last copy has completed.
    let blocks = unsafe { lane.register(&KvLayout::contiguous(Device::Cpu, memory.as_mut_ptr(), LAYERS, SHAPE)?)? };

    // A real key is a hash of the block's tokens and of all the tokens before them.
    let keys: [Key; 3] = [[1; 32], [2; 32], [3; 32]];
    lane.store_blocks_blocking(&client, &blocks, &Entries::new(NAMESPACE, &keys[..2], &[0, 1]), &options)?;

    let hits = client.lookup(NAMESPACE, &keys)?;
    lane.load_blocks_blocking(&client, &blocks, &Entries::new(NAMESPACE, &keys[..hits], &[2, 3]), &options)?;
    assert_eq!(memory[..2 * BLOCK_BYTES], memory[2 * BLOCK_BYTES..]);
    println!("{hits} of {} blocks were in the cache", keys.len());
    Ok(())
}
