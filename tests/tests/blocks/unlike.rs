//! Pulls between caches that differ in their order in memory, their heads, their tokens and their layers.

use std::ops::Range;

use spinlane::{Blocks, Buffer, DType, ErrorKind, KvCache, KvLayout, KvView, Lane, MemoryKind, Offer, Path};
use spinlane_tests::{Child, Driver, Rng, on_both_drivers, patient, payload};

use crate::cache::{allocate, allocate_for_direct, assert_bytes};
use crate::leases::{Pair, kind_at, node_for, number_of};
use crate::scenario::shuffled;

on_both_drivers!(random_unlike_caches_match_the_reference, a_mismatch_says_what_differed);

/// vLLM's orders of layer, block, head, token and content.
const ORDERS: [&str; 6] = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"];
const MODEL_HEADS: usize = 8;
const ELEMENT_BYTES: usize = 2;

/// One rank's cache.
#[derive(Clone, Debug)]
struct Shard {
    order: &'static str,
    dtype: DType,
    layers: Range<usize>,
    blocks: usize,
    heads: Range<usize>,
    tokens: usize,
    content: usize,
}

impl Shard {
    /// It has the head `shared_head`, and the layer 2.
    fn random(rng: &mut Rng, shared_head: usize, content: usize) -> Self {
        let heads = MODEL_HEADS / rng.pick(&[1, 2, 4, 8]);
        let (first_head, layers) = (shared_head / heads * heads, rng.below(3)..3 + rng.below(2));
        let (order, blocks, tokens) = (rng.pick(&ORDERS), 1 + rng.below(9), rng.pick(&[1, 4, 6, 16, 16, 64]));
        Self { order, dtype: DType::BF16, layers, blocks, heads: first_head..first_head + heads, tokens, content }
    }

    fn extent(&self, letter: char) -> usize {
        [self.layers.len(), self.blocks, self.heads.len(), self.tokens, self.content]["LBHNC".find(letter).unwrap()]
    }

    /// In bytes.
    fn stride(&self, letter: char) -> usize {
        ELEMENT_BYTES
            * self.order.split_once(letter).unwrap().1.chars().map(|inner| self.extent(inner)).product::<usize>()
    }

    fn len(&self) -> usize {
        ELEMENT_BYTES * self.order.chars().map(|letter| self.extent(letter)).product::<usize>()
    }

    /// One head's values for one token.
    fn bytes_of(&self, layer: usize, block: u32, head: usize, token: usize) -> Range<usize> {
        let indices = [layer - self.layers.start, block as usize, head - self.heads.start, token];
        let start: usize = "LBHN".chars().zip(indices).map(|(letter, index)| index * self.stride(letter)).sum();
        start..start + self.content * ELEMENT_BYTES
    }

    fn register(&self, lane: &mut Lane, buffer: &Buffer, is_named: bool, is_direct: bool) -> KvCache {
        let shape = ['B', 'H', 'N', 'C'].map(|letter| self.extent(letter) as u64);
        let strides = ['B', 'H', 'N', 'C'].map(|letter| (self.stride(letter) / ELEMENT_BYTES) as i64);
        let view = |layer: usize| {
            let base = buffer.as_ptr().wrapping_add((layer - self.layers.start) * self.stride('L'));
            let view = KvView::new(base, self.dtype, &shape, &strides).layer(layer as u32);
            if is_named { view.dims("BHNC").first_head(self.heads.start as u32) } else { view }
        };
        let layout = KvLayout::of_views(buffer.device(), &Vec::from_iter(self.layers.clone().map(view))).unwrap();
        // SAFETY: each test keeps the buffer for as long as it uses the cache.
        unsafe { lane.register(&layout.direct(is_direct)) }.unwrap()
    }
}

/// The owner's shard, the blocks that it offers, and the reader's shard.
fn shards(seed: u64) -> (Shard, Vec<u32>, Shard, Rng) {
    let mut rng = Rng::new(seed);
    let (shared_head, content) = (rng.below(MODEL_HEADS), rng.pick(&[1, 3, 8, 64, 256]));
    let (from, to) = (Shard::random(&mut rng, shared_head, content), Shard::random(&mut rng, shared_head, content));
    let mut offered = shuffled(&mut rng, from.blocks);
    offered.truncate(1 + rng.below(from.blocks));
    (from, offered, to, rng)
}

fn common(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// Has another process own each seed's source, and pulls it on each of `paths`.
pub fn check_unlike_pulls(driver: Driver, kinds: [MemoryKind; 2], paths: &[Option<Path>], seeds: Range<u64>) {
    let mut child =
        Child::spawn((driver, number_of(kinds[0]), seeds.start, seeds.end), |parent, (driver, kind, start, end)| {
            let mut node = node_for(driver, kind_at(kind));
            parent.tell(node.address.clone());
            for seed in start..end {
                let (from, offered, ..) = shards(seed);
                let mut buffer = allocate_for_direct(kind_at(kind), from.len());
                buffer.write(0, &payload(seed, from.len())).unwrap();
                let cache = from.register(&mut node.lane, &buffer, true, true);
                node.lane
                    .offer(seed, node.endpoint, &seed.to_le_bytes(), &Offer::new(&cache, &offered), &patient())
                    .unwrap();
                node.success(seed);
            }
            node.hear::<()>(parent);
        });
    let mut node = node_for(driver, kinds[1]);
    let owner = node.connect(&child.hear::<String>());
    for seed in seeds {
        let ((from, offered, to, mut rng), key) = (shards(seed), seed.to_le_bytes());
        let (offered_tokens, layers) = (offered.len() * from.tokens, common(&from.layers, &to.layers));
        let mut ids = shuffled(&mut rng, to.blocks);
        ids.truncate(1 + rng.below(to.blocks));
        let positions = Vec::from_iter(ids.iter().map(|_| rng.below(offered_tokens.div_ceil(to.tokens)) as u32));

        let (source, mut expected, mut moved) = (payload(seed, from.len()), payload(!seed, to.len()), 0);
        for (&position, &id) in positions.iter().zip(&ids) {
            let first = position as usize * to.tokens;
            for token in first..offered_tokens.min(first + to.tokens) {
                for (layer, head) in
                    layers.clone().flat_map(|layer| common(&from.heads, &to.heads).map(move |head| (layer, head)))
                {
                    let bytes = &source[from.bytes_of(layer, offered[token / from.tokens], head, token % from.tokens)];
                    expected[to.bytes_of(layer, id, head, token - first)].copy_from_slice(bytes);
                    moved += bytes.len();
                }
            }
        }
        let mut buffer = allocate(kinds[1], to.len());
        let (cache, blocks) = (
            to.register(&mut node.lane, &buffer, true, false),
            Blocks::new(&positions, &ids).layers(layers.start as u32..layers.end as u32),
        );
        for &path in paths {
            buffer.write(0, &payload(!seed, to.len())).unwrap();
            let completion = node.lane.pull_blocking(
                owner,
                &key,
                &cache,
                &blocks,
                &path.map_or(patient(), |path| patient().path(path)),
            );
            let completion = completion.unwrap_or_else(|error| panic!("seed {seed}, {path:?}: {error}"));
            assert_bytes(&buffer, &expected, (seed, path, &from, &to));
            assert_eq!((completion.len, completion.path), (moved, path.or(completion.path)), "seed {seed}");
        }
        node.lane.release_lease_blocking(owner, &key, &patient()).unwrap();
    }
    child.tell(());
    node.finish(child);
}

fn random_unlike_caches_match_the_reference(driver: Driver) {
    let first = 1000 * driver as u64;
    check_unlike_pulls(driver, [MemoryKind::Host; 2], &[Some(Path::Direct), Some(Path::HostSlot)], first..first + 150);
}

fn a_mismatch_says_what_differed(driver: Driver) {
    let mut pair = Pair::new(driver);
    let from =
        Shard { order: "LBNHC", dtype: DType::BF16, layers: 0..2, blocks: 2, heads: 0..4, tokens: 4, content: 8 };
    let [source, destination] = [(); 2].map(|()| allocate(MemoryKind::Host, 2 * from.len()));
    for (is_named, to, position, kind, words) in [
        (
            true,
            Shard { dtype: DType::F16, ..from.clone() },
            0,
            ErrorKind::Mismatch,
            &["dtype", "bfloat16", " float16"][..],
        ),
        (
            false,
            Shard { dtype: DType::F16, ..from.clone() },
            0,
            ErrorKind::Mismatch,
            &["dtype", "bfloat16", " float16"],
        ),
        // It has as many heads as tokens, so only the strides differ.
        (false, Shard { order: "LBHNC", ..from.clone() }, 0, ErrorKind::Mismatch, &["order of a block"]),
        (true, Shard { heads: 4..8, ..from.clone() }, 0, ErrorKind::Mismatch, &["heads 0..4", "heads 4..8"]),
        (
            true,
            Shard { content: 4, ..from.clone() },
            0,
            ErrorKind::Mismatch,
            &["16 bytes for each head", "8 in the destination"],
        ),
        (true, Shard { layers: 1..3, ..from.clone() }, 0, ErrorKind::Mismatch, &["layers 0 to 1", "layers 1 to 2"]),
        (true, Shard { tokens: 8, ..from.clone() }, 1, ErrorKind::InvalidArgument, &["position 1", "which has 1"]),
    ] {
        let offered = from.register(&mut pair.owner.lane, &source, is_named, false);
        let cache = to.register(&mut pair.reader.lane, &destination, is_named, false);
        pair.offer(1, "key", &Offer::new(&offered, &[0, 1]), &patient());
        pair.reader.lane.pull(2, pair.peer, b"key", &cache, &Blocks::new(&[position], &[0]), &patient()).unwrap();
        pair.fails_saying(2, kind, words);
        pair.release(3, "key");
        [1, 3].into_iter().for_each(|token| pair.succeeds(token));
    }
}
