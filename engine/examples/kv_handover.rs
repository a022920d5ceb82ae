//! Hands two KV blocks from a prefiller to a decoder that has half of the heads, in another order.
//!
//! Run it with `cargo run -p spinlane --example kv_handover`. The two sides would usually be two processes, and make
//! the same calls.

use std::time::Duration;

use spinlane::{
    Blocks, Buffer, DType, Device, EndpointConfig, Engine, KvLayout, KvView, LaneConfig, Offer, Options, Result,
};

const BLOCKS: usize = 100;
const TOKENS: usize = 16;
const HEAD_BYTES: usize = 128;

fn main() -> Result<()> {
    let engine = Engine::new()?;
    let options = Options::new().timeout(Duration::from_secs(30));

    // The prefiller has one layer of 8 heads, ordered [block, token, head, content]. Each byte is its head's number.
    // A direct pull needs memory that can be shared, and the owner's lane needs a worker to answer readers.
    let mut prefiller = engine.lane(&LaneConfig::new().worker_unpinned())?;
    let endpoint = prefiller.open(&EndpointConfig::new())?;
    let contents = Vec::from_iter((0..BLOCKS * TOKENS * 8 * HEAD_BYTES).map(|at| (at / HEAD_BYTES % 8) as u8));
    let mut all_heads = Buffer::shareable(Device::Cpu, contents.len())?;
    all_heads.write(0, &contents)?;
    let shape = [BLOCKS, TOKENS, 8, HEAD_BYTES].map(|extent| extent as u64);
    let view = KvView::new(all_heads.as_ptr(), DType::U8, &shape, &[]).dims("BNHC");
    // SAFETY: the view covers `all_heads`, which nothing writes or frees while the offer is open.
    let cache = unsafe { prefiller.register(&KvLayout::of_views(Device::Cpu, &[view])?.direct(true))? };
    prefiller.offer(1, endpoint, b"request-1", &Offer::new(&cache, &[90, 3]).once(true), &options)?;
    let address = prefiller.endpoint_info(endpoint)?.address;

    // The decoder is the second of two tensor-parallel ranks: heads 4 to 7, ordered [block, head, token, content].
    let mut decoder = engine.lane(&LaneConfig::new())?;
    let endpoint = decoder.open(&EndpointConfig::new())?;
    let mut own_heads = vec![0u8; BLOCKS * 4 * TOKENS * HEAD_BYTES];
    let shape = [BLOCKS, 4, TOKENS, HEAD_BYTES].map(|extent| extent as u64);
    let view = KvView::new(own_heads.as_mut_ptr(), DType::U8, &shape, &[]).dims("BHNC").first_head(4);
    // SAFETY: the view covers `own_heads`, which nothing else touches until the pull has completed.
    let cache = unsafe { decoder.register(&KvLayout::of_views(Device::Cpu, &[view])?)? };

    // The first and second blocks of the offer go to the decoder's blocks 0 and 1.
    let owner = decoder.peer_at(endpoint, &address)?;
    let pull = decoder.pull_blocking(owner, b"request-1", &cache, &Blocks::new(&[0, 1], &[0, 1]), &options)?;
    decoder.release_lease_blocking(owner, b"request-1", &options)?;

    for (head, bytes) in [4, 5, 6, 7, 4, 5, 6, 7].into_iter().zip(own_heads.chunks(TOKENS * HEAD_BYTES)) {
        assert_eq!(bytes, [head; TOKENS * HEAD_BYTES]);
    }
    println!("pulled {} bytes by {:?}", pull.len, pull.path);
    Ok(())
}
