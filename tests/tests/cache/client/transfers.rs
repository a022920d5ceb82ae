//! What loads and stores copy, and what they refuse.

use spinlane::cache::{Client, ClientConfig, Entries};
use spinlane::{Device, ErrorKind, LaneConfig, MemoryKind, Options, Path};
use spinlane_tests::{Driver, Rng, on_both_drivers, patient};

use super::fixtures::*;
use crate::blocks::{Cache, Geometry, Region, Selection};

on_both_drivers!(any_layout_is_stored_and_loaded, a_store_copies_only_what_is_missing_and_a_load_needs_everything);

/// Two layouts whose blocks have the same pieces, in other places.
fn alike_geometries(rng: &mut Rng, block_count: usize, max_piece_bytes: usize) -> [Geometry; 2] {
    let piece = |index| (1 + rng.below(max_piece_bytes), index as u32 / 2, u32::from(index >= 6 || index % 3 == 2));
    let pieces = Vec::from_iter((0..8).map(piece));
    [0, 1].map(|_| {
        let (is_block_first, gap, mut offset) = (rng.pick(&[false, true]), rng.pick(&[0, 0, 5]), 0);
        let block_bytes = pieces.iter().map(|(piece_bytes, ..)| piece_bytes + gap).sum();
        let place = |&(piece_bytes, layer, group): &(usize, u32, u32)| {
            let stride = if is_block_first { block_bytes } else { piece_bytes + gap };
            let region = Region { offset, stride, piece_bytes, layer, group };
            offset += (piece_bytes + gap) * if is_block_first { 1 } else { block_count };
            region
        };
        Geometry { regions: pieces.iter().map(place).collect(), block_count, fingerprint: 7 }
    })
}

fn some_ids(rng: &mut Rng, count: usize, block_count: usize) -> Vec<u32> {
    let mut ids = Vec::from_iter(0..block_count as u32);
    if rng.pick(&[false, true, true]) {
        (0..count).for_each(|index| ids.swap(index, index + rng.below(block_count - index)));
    }
    ids[..count].into()
}

/// Stores and loads one seeded case, and returns the paths that it took.
pub fn round_trip(user: &mut User, kind: MemoryKind, seed: u64, sizes: (usize, usize), options: &Options) -> [Path; 2] {
    let (mut rng, (block_count, max_piece_bytes), lane) = (Rng::new(seed), sizes, &mut user.node.lane);
    let geometries = alike_geometries(&mut rng, block_count, max_piece_bytes);
    let [from, mut to] = [0, 1].map(|side| Cache::new(lane, kind, &geometries[side], 2 * seed + side as u64));
    let (namespace, count) = (format!("case {seed}"), block_count - rng.below(block_count / 8));
    let (from_ids, to_ids) = (some_ids(&mut rng, count, block_count), some_ids(&mut rng, count, block_count));
    let (keys, group, layers) = (keys(0..count as u32), rng.pick(&[0, 1]), rng.pick(&[(0, 9), (1, 2), (2, 4)]));
    let selection = Selection { group, layers: layers.0..layers.1, ..Selection::new(from_ids, to_ids) };

    let entries = Entries::new(&namespace, &keys, &selection.from_ids).group(group);
    let stored = lane.store_blocks_blocking(&user.client, &from.handle, &entries, options).unwrap();
    assert_eq!(user.client.lookup(&namespace, &keys), Ok(count));
    let entries = Entries::new(&namespace, &keys, &selection.to_ids).group(group).layers(selection.layers.clone());
    let loaded = lane.load_blocks_blocking(&user.client, &to.handle, &entries, options).unwrap();
    assert_eq!(loaded.len, to.expect(&from.image, &selection), "case {seed}");
    from.verify(seed);
    [stored, loaded].map(|completion| completion.path.unwrap())
}

fn any_layout_is_stored_and_loaded(driver: Driver) {
    let daemon = Daemon::start(32 << 20);
    let mut user = User::new(&daemon, driver, 0);
    for seed in 0..24 {
        // The last ones have more keys than one message takes.
        let sizes = if seed < 22 { (16, 3000) } else { (2500, 20) };
        assert_eq!(round_trip(&mut user, MemoryKind::Host, seed, sizes, &patient()), [Path::Cpu; 2]);
    }
}

fn a_store_copies_only_what_is_missing_and_a_load_needs_everything(driver: Driver) {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let [mut writer, mut reader] = [1, 2].map(|seed| User::new(&daemon, driver, seed));
    for (numbers, new) in [(2..4, 2), (0..6, 4), (0..6, 0), (0..0, 0)] {
        assert_eq!(writer.store(numbers).unwrap().len, new * CHUNK_BYTES);
    }
    assert_eq!(reader.load(0..7).unwrap_err(), ErrorKind::Stale);
    assert_eq!([reader.lookup(0..9), reader.lookup(6..9), reader.lookup(0..0)], [6, 0, 0]);
    assert_eq!([0..0, 0..6].map(|numbers| reader.load(numbers).unwrap().len), [0, 6 * CHUNK_BYTES]);
    reader.expect(&writer, 0..6);
    let stats = reader.node.lane.stats();
    assert_eq!((stats.succeeded, stats.failed, stats.bytes), (2, 1, 6 * CHUNK_BYTES as u64));
}

#[test]
fn a_namespace_takes_one_layout() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let mut user = User::new(&daemon, Driver::Caller, 1);
    user.store(0..2).unwrap();
    let usual = user.cache.image.geometry.clone();
    let later_layers = usual.regions.iter().map(|region| Region { layer: region.layer + 1, ..*region }).collect();
    // All but the last have chunks of the same length.
    for geometry in [
        Geometry { fingerprint: 8, ..usual.clone() },
        Geometry { regions: later_layers, ..usual },
        Geometry::plain(2, 4, CHUNK_BYTES / 2),
        Geometry::plain(4, 4, 100),
    ] {
        user.cache = Cache::new(&mut user.node.lane, MemoryKind::Host, &geometry, 2);
        assert_eq!([user.load(0..2).unwrap_err(), user.store(2..4).unwrap_err()], [ErrorKind::Mismatch; 2]);
        user.cache.verify(&geometry);
    }
}

#[test]
fn bad_arguments_are_refused_and_change_nothing() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let User { mut node, client, cache } = User::new(&daemon, Driver::Caller, 1);
    let (keys, long_name, many_keys) = (keys(0..2), "n".repeat(256), vec![[0; 32]; (1 << 20) + 1]);
    let (usual, invalid) = (Entries::new(NAMESPACE, &keys, &[0, 1]), ErrorKind::InvalidArgument);
    let scheduler = Client::new(&daemon.socket, &ClientConfig::new()).unwrap();
    for (client, entries, kind, mentions) in [
        (&client, Entries::new("", &keys, &[0, 1]), invalid, "not 0"),
        (&client, Entries::new(&long_name, &keys, &[0, 1]), invalid, "not 256"),
        (&client, Entries::new(NAMESPACE, &keys, &[0]), ErrorKind::Mismatch, "2 keys, but 1"),
        (&client, Entries::new(NAMESPACE, &keys, &[0, SLOTS]), invalid, "out of range"),
        (&client, Entries::new(NAMESPACE, &keys, &[1, 1]), invalid, "given twice"),
        (&client, Entries::new(NAMESPACE, &many_keys, &[]), ErrorKind::TooLarge, "keys in one call"),
        (&client, usual.clone().group(1), invalid, "no region of group 1"),
        (&client, usual.clone().layers(4..5), invalid, "no region"),
        (&scheduler, usual.clone(), invalid, "only looks up"),
    ] {
        let error = node.lane.load_blocks(0, client, &cache.handle, &entries, &patient()).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(mentions), "{error}");
    }
    let some_layers = node.lane.store_blocks(0, &client, &cache.handle, &usual.clone().layers(0..1), &patient());
    assert_eq!((some_layers.unwrap_err().kind(), node.lane.stats().submitted), (invalid, 0));
    assert_eq!(client.lookup(&long_name, &keys).unwrap_err().kind(), invalid);
    for path in ["", &long_name] {
        assert_eq!(Client::new(path, &ClientConfig::new()).unwrap_err().kind(), invalid);
    }

    let by_kernel = node.lane.store_blocks_blocking(&client, &cache.handle, &usual, &patient().path(Path::Kernel));
    assert_eq!((by_kernel.unwrap_err().kind(), client.lookup(NAMESPACE, &keys)), (ErrorKind::PathUnavailable, Ok(0)));
    let huge = Cache::new(&mut node.lane, MemoryKind::Host, &Geometry::plain(1, 2, CAPACITY_BYTES / 4), 1);
    let error = node.lane.store_blocks_blocking(&client, &huge.handle, &usual, &patient()).unwrap_err();
    assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("capacity"), "{error}");
    daemon.assert_nothing_leaked();
}

#[test]
fn queued_stores_take_turns_and_one_too_large_keeps_its_head() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let [mut writer, mut reader] = [1, 2].map(|seed| User::new(&daemon, Driver::Caller, seed));
    (0..20).for_each(|token| _ = writer.start_store(token.into(), 6 * token..6 * token + 6, &patient()));
    (0..20).for_each(|token| _ = writer.node.success(token));

    daemon.clear();
    assert_eq!(writer.store(200..200 + SLOTS).unwrap_err(), ErrorKind::Full);
    let kept = writer.lookup(200..200 + SLOTS) as u32;
    assert_eq!(kept, SLOTS / 2);
    reader.load(200..200 + kept).unwrap();
    reader.expect(&writer, 200..200 + kept);
}

#[test]
fn a_load_overtakes_a_store() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let mut user = User::new(&daemon, Driver::Caller, 1);
    user.store(0..8).unwrap();
    user.start_store(1, 8..12, &patient());
    user.begin_copy();
    user.start_load(2, 0..8, &patient());
    user.await_answers();
    user.node.success(2);
    user.await_answers();
    assert_eq!(user.lookup(8..12), 0);
    user.node.success(1);
}

#[test]
fn threads_that_evict_each_others_entries_load_right_bytes_or_miss() {
    let (daemon, geometry) = (Daemon::start(256 << 10), Geometry::plain(2, SLOTS as usize, 4000));
    let work = |seed| {
        let user = |seed| {
            User::with(client(&daemon.socket, Device::Cpu), &LaneConfig::new(), MemoryKind::Host, &geometry, seed)
        };
        let (mut writer, mut reader, mut rng, mut loads) = (user(1), user(2), Rng::new(seed), [0; 2]);
        for step in 0..300 {
            let start = rng.below(3 * SLOTS as usize) as u32;
            let stored = writer.store(start..start + 4);
            assert!(matches!(stored, Ok(_) | Err(ErrorKind::Full)), "{stored:?}");
            let start = rng.pick(&[start, start + 3, start / 2]);
            reader.cache.refill(100 + step);
            let loaded = reader.load(start..start + 3);
            loads[usize::from(loaded.is_ok())] += 1;
            match loaded {
                Ok(_) => reader.expect(&writer, start..start + 3),
                Err(reason) => assert_eq!(reason, ErrorKind::Stale),
            }
        }
        assert!(loads.iter().all(|&count| count > 10), "{loads:?}");
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || work(seed)))));
}
