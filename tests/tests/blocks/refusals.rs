//! Bad input is refused at once, with its cause, and changes nothing.

use spinlane::ErrorKind::{InvalidArgument, Mismatch, PathUnavailable};
use spinlane::{
    Blocks, Device, Engine, ErrorKind, KvLayout, KvRegion, KvShape, LaneConfig, LayerOrder, MemoryKind, Path, Pieces,
    ScratchPool, Slice, Stream,
};
use spinlane_tests::{Driver, Node, assert_refused, patient};

use crate::cache::{Cache, Geometry, Selection};

const HOST: MemoryKind = MemoryKind::Host;

#[test]
fn a_bad_selection_moves_no_byte() {
    let lane = &mut Node::open(Driver::Caller).lane;
    let (from, mut to) =
        (Cache::new(lane, HOST, &Geometry::plain(2, 8, 64), 1), Cache::new(lane, HOST, &Geometry::plain(2, 6, 64), 2));
    let good = || Blocks::new(&[7, 1], &[5, 0]);
    #[expect(clippy::reversed_empty_ranges, reason = "it is the bad input")]
    let backwards = 2..1;
    for (blocks, kind, cause) in [
        (Blocks::new(&[0, 8], &[0, 1]), InvalidArgument, "block 8 is out of range: group 0 of the cache has 8 blocks"),
        (Blocks::new(&[0, 1], &[0, 6]), InvalidArgument, "block 6 is out of range"),
        (Blocks::new(&[0, u32::MAX], &[0, 1]), InvalidArgument, "out of range"),
        (Blocks::new(&[0, 1, 2], &[5, 0, 5]), InvalidArgument, "destination block 5 is given twice"),
        (Blocks::new(&[0, 1], &[0]), Mismatch, "the number of source blocks is 2"),
        (good().group(1), InvalidArgument, "no region of group 1"),
        (good().group(u32::MAX), InvalidArgument, "no region of group"),
        (good().layers(2..9), InvalidArgument, "in the layers 2..9"),
        (good().layers(backwards), InvalidArgument, "in the layers 2..1"),
        (good().slice(Slice::new(0, 8)), InvalidArgument, "the slice is empty"),
        (good().slice(Slice::new(2, 8).destination(0, 7)), InvalidArgument, "its rows overlap"),
        (good().slice(Slice::new(1, 64).source(1, 0)), Mismatch, "65 needed"),
        (good().slice(Slice::new(4, 16).destination(0, 17)), Mismatch, "67 needed"),
        (good().slice(Slice::new(usize::MAX, usize::MAX).source(usize::MAX, usize::MAX)), Mismatch, "is 64"),
    ] {
        assert_refused(lane.copy_blocks(0, &from.handle, &to.handle, &blocks, &patient()), kind, cause);
    }
    for (options, kind, cause) in [
        (patient().path(Path::Kernel), PathUnavailable, "from Host to Host memory"),
        (patient().max_sms(0), InvalidArgument, "max_sms is 0"),
        (patient().after(Stream::NULL), InvalidArgument, "set the lane's device"),
        (patient().then(Stream::NULL), InvalidArgument, "no stream can wait"),
    ] {
        assert_refused(lane.copy_blocks(0, &from.handle, &to.handle, &good(), &options), kind, cause);
    }
    assert!(lane.poll().unwrap().is_none());
    to.verify("after the refusals");
    // The ids of the refused calls have left no trace.
    lane.copy_blocks_blocking(&from.handle, &to.handle, &good(), &patient()).unwrap();
    to.expect(&from.image, &Selection::new([7, 1], [5, 0]));
}

#[test]
fn caches_that_differ_exchange_nothing() {
    let lane = &mut Node::open(Driver::Caller).lane;
    let from = Cache::new(lane, HOST, &Geometry::plain(2, 4, 64), 1);
    let mut other_layers = Geometry::plain(2, 4, 64);
    other_layers.regions[1].layer = 5;
    for (geometry, cause) in [
        (Geometry { fingerprint: 8, ..Geometry::plain(2, 4, 64) }, "fingerprint is 0x7, and the destination's 0x8"),
        (Geometry::plain(3, 4, 64), "2 regions in the layers 0 to 1, and the destination 3"),
        (other_layers, "layers differ"),
        (Geometry::plain(2, 4, 65), "pieces of 64 bytes in the source and 65 in the destination"),
    ] {
        let to = Cache::new(lane, HOST, &geometry, 2);
        let copied = lane.copy_blocks_blocking(&from.handle, &to.handle, &Blocks::new(&[0], &[1]), &patient());
        assert_refused(copied, Mismatch, cause);
        to.verify(cause);
    }
}

#[test]
fn bad_pieces_move_no_byte() {
    let (lane, from, mut to) = (&mut Node::open(Driver::Caller).lane, [1; 16], [0; 16]);
    let (sources, destinations) = ([from.as_ptr(); 2], [0, 8].map(|offset| to.as_mut_ptr().wrapping_add(offset)));
    let good = Pieces {
        sources: &sources,
        destinations: &destinations,
        lengths: &[8, 8],
        source_kind: HOST,
        destination_kind: HOST,
    };
    for (pieces, kind, cause) in [
        (Pieces { sources: &sources[..1], ..good }, Mismatch, "the number of sources is 1"),
        (Pieces { destinations: &[], ..good }, Mismatch, "the number of destinations is 0"),
        (Pieces { sources: &[from.as_ptr(), std::ptr::null()], ..good }, InvalidArgument, "null"),
        (Pieces { lengths: &[8, usize::MAX], ..good }, InvalidArgument, "past the end of memory"),
        (Pieces { lengths: &[8, (1 << 40) - 7], ..good }, ErrorKind::TooLarge, "the limit of one copy"),
        (Pieces { source_kind: MemoryKind::Gpu, ..good }, InvalidArgument, "set the lane's device"),
    ] {
        // SAFETY: each is refused.
        assert_refused(unsafe { lane.copy_pieces_blocking(&pieces, &patient()) }, kind, cause);
    }
    assert_eq!(to, [0; 16]);
}

#[test]
fn a_bad_layout_names_its_region() {
    let base = std::ptr::without_provenance_mut::<u8>(4096);
    let good = KvRegion::new(base, 64, 64, 4);
    for (region, cause) in [
        (KvRegion::new(std::ptr::null_mut(), 64, 64, 4), "region 1: its base is null"),
        (KvRegion::new(base, 63, 64, 4), "region 1: its blocks overlap"),
        (KvRegion::new(base, 64, 0, 4), "region 1: piece_bytes is 0"),
        (KvRegion::new(base, 1 << 32, (1 << 31) + 1, 4), "from 1 to 2147483648"),
        (KvRegion::new(base, 64, 64, 0), "region 1: block_count is 0"),
        (KvRegion::new(base, 64, 64, (1 << 28) + 1), "from 1 to 268435456"),
        (KvRegion::new(base, usize::MAX / 2, 64, 4), "past the end of memory"),
        (good.group(256), "region 1: group is 256"),
    ] {
        assert_refused(KvLayout::new(Device::Cpu, [good, region]), InvalidArgument, cause);
    }
    let (shape, huge) =
        (KvShape { block_count: 4, piece_bytes: 64 }, KvShape { block_count: 4, piece_bytes: usize::MAX });
    let null = std::ptr::null_mut();
    for (layout, cause) in [
        (KvLayout::new(Device::Cpu, []), "from 1 to 65536 regions"),
        (KvLayout::contiguous(Device::Cpu, base, u32::MAX, shape), "from 1 to 65536 regions"),
        (KvLayout::contiguous(Device::Cpu, base, 2, huge), "piece_bytes"),
        (KvLayout::per_layer(Device::Cpu, &[base, null], LayerOrder::KvThenBlock, shape), "null"),
    ] {
        assert_refused(layout, InvalidArgument, cause);
    }
}

#[test]
fn what_needs_a_gpu_says_so() {
    let lane = &mut Node::open(Driver::Caller).lane;
    let layout = Geometry::plain(1, 1, 1).layout(Device::Cuda(0), std::ptr::without_provenance_mut(4096));
    // SAFETY: it is refused.
    assert_refused(
        unsafe { lane.register(&layout) },
        InvalidArgument,
        "the layout is on cuda:0, but the lane's device is cpu",
    );
    assert_refused(lane.fence(0, Stream::NULL, &patient()), InvalidArgument, "set the lane's device");
    assert_refused(ScratchPool::new(Device::Cpu, 0, 0), InvalidArgument, "needs a GPU");
    assert_refused(ScratchPool::new(Device::Cuda(0), 2, 1), InvalidArgument, "over the release threshold");
    for (concurrency, batch_pieces) in [(0, 16), (1025, 16), (1, 15), (1, 65_537)] {
        let config = LaneConfig::new().block_copies(concurrency, batch_pieces);
        assert_refused(Engine::new().unwrap().lane(&config), InvalidArgument, "of block copies is");
    }
}
