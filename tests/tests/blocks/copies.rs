//! Copies equal the reference. The GPU's tests run the same checks on its paths.

use std::ops::Range;

use spinlane::{Device, KvLayout, KvShape, Lane, LayerOrder, MemoryKind, Options, Path, Pieces};
use spinlane_tests::{Driver, Node, Rng, on_both_drivers, patient, payload};

use crate::cache::{Cache, Cut, Geometry, Region, Selection, allocate, assert_bytes};
use crate::scenario::{Scenario, shuffled};

on_both_drivers!(random_layouts_match_the_reference, random_pieces_match_the_reference);

const HOST: MemoryKind = MemoryKind::Host;

/// The kinds of memory at both ends, the options, and the path that they must lead to, if any.
#[derive(Clone, Copy, Debug)]
pub struct Way(pub [MemoryKind; 2], pub Options, pub Option<Path>);

pub fn check_random_layouts(lane: &mut Lane, Way(kinds, options, path): Way, seeds: Range<u64>) {
    for seed in seeds {
        let Scenario { from, to, selection } = Scenario::new(seed);
        let (from, mut to) = (Cache::new(lane, kinds[0], &from, seed), Cache::new(lane, kinds[1], &to, !seed));
        let completion = lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &options).unwrap();
        assert_eq!(completion.len, to.image.take(&from.image, &selection), "seed {seed}");
        assert_eq!(completion.path, path.or(completion.path));
        to.verify(("seed", seed));
        from.verify(("the source of seed", seed));
    }
}

pub fn check_random_pieces(lane: &mut Lane, Way(kinds, options, path): Way, seeds: Range<u64>) {
    for seed in seeds {
        let mut rng = Rng::new(seed);
        let (count, longest) = rng.pick(&[(1, 70_000), (3, 700_000), (40, 9000), (700, 100), (5000, 20)]);
        // Each is a source offset, a destination offset and a length. Some are empty, and many adjoin.
        let (mut pieces, mut ends) = (Vec::new(), [0, 0]);
        for _ in 0..count {
            let ([from, to], len) = (ends.map(|end| end + rng.pick(&[0, 0, 1, 4, 16])), rng.below(longest));
            pieces.push((from, to, len));
            ends = [from + len, to + len];
        }
        if rng.below(2) == 0 {
            pieces = shuffled(&mut rng, count).into_iter().map(|index| pieces[index as usize]).collect();
        }
        let [sent, mut expected] = [payload(seed, ends[0] + 1), payload(!seed, ends[1] + 1)];
        let [from, to] = [(kinds[0], &sent), (kinds[1], &expected)].map(|(kind, bytes)| {
            let mut buffer = allocate(kind, bytes.len());
            buffer.write(0, bytes).unwrap();
            buffer
        });
        let sources: Vec<_> = pieces.iter().map(|piece| from.as_ptr().wrapping_add(piece.0).cast_const()).collect();
        let destinations: Vec<_> = pieces.iter().map(|piece| to.as_ptr().wrapping_add(piece.1)).collect();
        let lengths: Vec<_> = pieces.iter().map(|piece| piece.2).collect();
        let [source_kind, destination_kind] = kinds;
        let arrays =
            Pieces { sources: &sources, destinations: &destinations, lengths: &lengths, source_kind, destination_kind };
        // SAFETY: the pieces lie in the two buffers, and do not overlap.
        let completion = unsafe { lane.copy_pieces_blocking(&arrays, &options) }.unwrap();
        assert_eq!((completion.len, completion.path), (lengths.iter().sum(), path.or(completion.path)));
        pieces.iter().for_each(|&(from, to, len)| expected[to..to + len].copy_from_slice(&sent[from..from + len]));
        assert_bytes(&to, &expected, ("seed", seed));
    }
}

fn random_layouts_match_the_reference(driver: Driver) {
    check_random_layouts(&mut Node::open(driver).lane, Way([HOST; 2], patient(), Some(Path::Cpu)), 0..400);
}

fn random_pieces_match_the_reference(driver: Driver) {
    check_random_pieces(&mut Node::open(driver).lane, Way([HOST; 2], patient(), Some(Path::Cpu)), 0..40);
}

#[test]
fn the_constructors_describe_the_usual_orders() {
    const LAYERS: usize = 3;
    const SHAPE: KvShape = KvShape { block_count: 5, piece_bytes: 24 };
    // A piece's place, counted in pieces, is the sum of its block, layer and part times these.
    let expected = |parts: usize, [block_step, layer_step, part_step]: [usize; 3]| {
        let region = |index: usize| Region {
            offset: (index / parts * layer_step + index % parts * part_step) * SHAPE.piece_bytes,
            stride: block_step * SHAPE.piece_bytes,
            piece_bytes: SHAPE.piece_bytes,
            layer: (index / parts) as u32,
            group: 0,
        };
        Geometry { regions: (0..LAYERS * parts).map(region).collect(), block_count: SHAPE.block_count, fingerprint: 0 }
    };
    let base = std::ptr::without_provenance_mut::<u8>(4096);
    let bases = |pieces: usize| [0, 1, 2].map(|layer| base.wrapping_add(layer * pieces * SHAPE.piece_bytes));
    for (layout, geometry) in [
        (KvLayout::contiguous(Device::Cpu, base, 3, SHAPE), expected(2, [6, 2, 1])),
        (KvLayout::contiguous_mla(Device::Cpu, base, 3, SHAPE), expected(1, [3, 1, 0])),
        (KvLayout::per_layer(Device::Cpu, &bases(10), LayerOrder::BlockThenKv, SHAPE), expected(2, [2, 10, 1])),
        (KvLayout::per_layer(Device::Cpu, &bases(10), LayerOrder::KvThenBlock, SHAPE), expected(2, [1, 10, 5])),
        (KvLayout::mla(Device::Cpu, &bases(5), SHAPE), expected(1, [1, 5, 0])),
    ] {
        assert_eq!(layout.unwrap(), geometry.layout(Device::Cpu, base));
    }
}

#[test]
fn two_ranks_fill_one_cache_with_their_heads() {
    let (lane, tokens, heads_bytes) = (&mut Node::open(Driver::Caller).lane, 16, 2 * 64);
    let mut whole = Cache::new(lane, HOST, &Geometry::plain(2, 6, tokens * 2 * heads_bytes), 9);
    for rank in 0..2 {
        let half = Cache::new(lane, HOST, &Geometry::plain(2, 4, tokens * heads_bytes), rank as u64);
        let (offsets, pitches) = ([0, rank * heads_bytes], [heads_bytes, 2 * heads_bytes]);
        let cut = Some(Cut { rows: tokens, row_bytes: heads_bytes, offsets, pitches });
        let selection = Selection { cut, ..Selection::new([3, 0], [1, 5]) };
        lane.copy_blocks_blocking(&half.handle, &whole.handle, &selection.blocks(), &patient()).unwrap();
        whole.expect(&half.image, &selection);
    }
}

/// A lane keeps the pairing of its last copy, so each of these is made twice, and differs from the one before in one thing.
#[test]
fn a_copy_is_not_confused_with_the_one_before() {
    let (lane, mut geometry) = (&mut Node::open(Driver::Caller).lane, Geometry::plain(4, 8, 100));
    geometry.regions.iter_mut().for_each(|region| (region.group, region.layer) = (region.layer % 2, region.layer / 2));
    geometry.regions.sort_by_key(|region| region.group);
    let mut caches = [1, 2, 3, 4].map(|seed| Cache::new(lane, HOST, &geometry, seed));
    let cut = Some(Cut { rows: 2, row_bytes: 10, offsets: [0, 5], pitches: [20, 30] });
    let steps = [(0, 2, 0, 0..2, None), (1, 2, 0, 0..2, None), (1, 3, 0, 0..2, None), (1, 3, 1, 0..2, None)];
    let more_steps = [(1, 3, 1, 0..1, None), (1, 3, 1, 0..1, cut), (1, 3, 1, 0..1, None)];
    for ((from, to, group, layers, cut), seed) in steps.into_iter().chain(more_steps).zip(10..) {
        let [from, to] = caches.get_disjoint_mut([from, to]).unwrap();
        from.refill(seed);
        for ids in [Selection::new([0, 5], [7, 1]), Selection::new([2], [3])] {
            let selection = Selection { group, layers: layers.clone(), cut, ..ids };
            lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &patient()).unwrap();
            to.expect(&from.image, &selection);
        }
    }
}

#[test]
fn a_cache_that_is_registered_twice_is_one_cache() {
    let (lane, other_lane) = (&mut Node::open(Driver::Caller).lane, &mut Node::open(Driver::Worker).lane);
    let mut cache = Cache::new(lane, HOST, &Geometry::plain(3, 8, 100), 1);
    // SAFETY: it is the same layout.
    let again = unsafe { lane.register(&cache.image.geometry.layout(Device::Cpu, cache.buffer.as_ptr())) }.unwrap();
    for (lane, selection) in [(lane, Selection::new([0, 0, 1], [5, 2, 7])), (other_lane, Selection::new([3], [0]))] {
        lane.copy_blocks_blocking(&cache.handle, &again, &selection.blocks(), &patient()).unwrap();
        cache.expect(&cache.image.clone(), &selection);
        let clash = Selection::new([1, 2], [2, 3]);
        let error = lane.copy_blocks_blocking(&cache.handle, &again, &clash.blocks(), &patient()).unwrap_err();
        assert!(error.to_string().contains("block 2 of the cache is both read and written"), "{error}");
    }
}

#[test]
fn a_copy_of_nothing_succeeds() {
    let lane = &mut Node::open(Driver::Caller).lane;
    let [from, to] = [1, 2].map(|seed| Cache::new(lane, HOST, &Geometry::plain(2, 4, 64), seed));
    let nothing = Selection::new([], []);
    assert_eq!(lane.copy_blocks_blocking(&from.handle, &to.handle, &nothing.blocks(), &patient()).unwrap().len, 0);
    let none = Pieces { sources: &[], destinations: &[], lengths: &[], source_kind: HOST, destination_kind: HOST };
    // SAFETY: there are no pieces.
    assert_eq!(unsafe { lane.copy_pieces_blocking(&none, &patient()) }.unwrap().len, 0);
    to.verify(());
}
