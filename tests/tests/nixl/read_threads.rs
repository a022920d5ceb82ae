//! Large reads that threads make for a lane. `deaths`, `forks` and `unregistering` have more cases with them.

use spinlane::{
    Blocks, Buffer, Device, Engine, ErrorKind, KvCache, KvLayout, KvRegion, KvShape, NixlConfig, Offer, Path,
};
use spinlane_tests::*;

use crate::hosts::{Host, LONG_BYTES, Owner, await_first_byte, long_message, registered, visitor};

on_both_drivers!(scattered_pages_arrive_whole_by_every_thread);

const SHAPE: KvShape = KvShape { block_count: 96, piece_bytes: 32 << 10 };
const BLOCK_BYTES: usize = 4 * SHAPE.piece_bytes;

fn cache(node: &mut Node, seed: u64, is_registered: bool) -> (KvCache, Buffer) {
    let mut memory = Buffer::shareable(Device::Cpu, SHAPE.block_count * BLOCK_BYTES).unwrap();
    memory.write(0, &payload(seed, memory.len())).unwrap();
    if is_registered {
        node.lane.register_buffer(node.endpoint, &memory).unwrap();
    }
    let layout = KvLayout::contiguous(Device::Cpu, memory.as_ptr(), 2, SHAPE).unwrap();
    // SAFETY: the test keeps the memory until its operations have ended.
    (unsafe { node.lane.register(&layout) }.unwrap(), memory)
}

fn read_thread_ids() -> Vec<i32> {
    procfs::threads().into_iter().filter(|(_, name)| name == "spinlane-read").map(|(id, _)| id).collect()
}

/// Over TCP a thread receives the bytes of its reads itself, which takes it far longer than to idle.
fn cpu_ns(thread_id: i32) -> u64 {
    let schedstat = std::fs::read_to_string(format!("/proc/{thread_id}/schedstat")).unwrap();
    schedstat.split(' ').next().unwrap().parse().unwrap()
}

fn scattered_pages_arrive_whole_by_every_thread(driver: Driver) {
    isolated(driver, |_, driver| {
        let mut reader = Host::any().reading_with(3).open(driver);
        let (mut owner, _, peer) = visitor(&mut reader);
        let offered: Vec<u32> = (0..90).map(|position| position * 35 % 96).collect();
        let (positions, ids): (Vec<u32>, Vec<u32>) = (0..90).map(|position| (position, position * 11 % 96)).unzip();
        // Each round registers more, so the threads must load the owner again.
        for (token, (here, path)) in (0..).zip([(true, Path::Nixl), (false, Path::NixlStaged), (true, Path::Nixl)]) {
            let ((from, source), (to, destination)) =
                (cache(&mut owner, token, true), cache(&mut reader, !token, here));
            let mut expected = destination.as_slice().unwrap().to_vec();
            for (&from, &to) in offered.iter().zip(&ids) {
                let block = &source.as_slice().unwrap()[from as usize * BLOCK_BYTES..][..BLOCK_BYTES];
                expected[to as usize * BLOCK_BYTES..][..BLOCK_BYTES].copy_from_slice(block);
            }
            owner.lane.offer(token, owner.endpoint, b"key", &Offer::new(&from, &offered), &patient()).unwrap();
            let threads = read_thread_ids();
            let before: Vec<_> = threads.iter().map(|&id| cpu_ns(id)).collect();
            reader.lane.pull(token, peer, b"key", &to, &Blocks::new(&positions, &ids), &patient()).unwrap();
            assert_eq!(reader.success(token).path, Some(path));
            assert!(destination.as_slice().unwrap() == expected);
            if token == 0 {
                let worked = threads.iter().zip(before).filter(|&(&id, before)| cpu_ns(id) > before + 200_000);
                assert_eq!(worked.count(), 3);
            }
            reader.lane.release_lease_blocking(peer, b"key", &patient()).unwrap();
            owner.success(token);
        }
        for id in read_thread_ids() {
            assert!(procfs::has_signal(id, "SigBlk", libc::SIGINT));
        }
        drop(owner);
        reader.departure(peer);
        assert_idle();
        drop(reader);
        eventually("the threads have ended", || read_thread_ids().is_empty());
    });
}

#[test]
fn a_stopped_owner_keeps_its_destination_held_and_no_thread_from_others() {
    let mut reader = Host::any().reading_with(2).open(Driver::Caller);
    let (mut stopped, mut other) = (Owner::start(Host::any()), Owner::start(Host::any()));
    let (ticket, destination) = (stopped.put_long(), registered(&mut reader, LONG_BYTES));
    let start = destination.as_ptr();
    let get = reader.lane.get(1, reader.endpoint, &ticket, destination, &patient()).unwrap();
    await_first_byte(&mut reader, start);
    stopped.child.stop();

    let (ticket, destination) = (other.put_long(), registered(&mut reader, LONG_BYTES));
    reader.lane.get(2, reader.endpoint, &ticket, destination, &patient()).unwrap();
    assert!(received(&reader.completion(2)) == long_message());

    reader.lane.cancel(get).unwrap();
    assert!(reader.completion(1).held);
    stopped.child.resume();
    reader.released(1).unwrap();
    stopped.assert_reachable(&mut reader, 3);
}

/// The owner refuses the second link, so nothing brings its newer metadata again.
#[test]
fn older_metadata_takes_no_range_from_a_link() {
    let mut reader = Host::any().reading_with(2).open(Driver::Caller);
    let mut owner = Node::with(&Driver::Worker.config(), &Host::any().endpoint().max_peers(1));
    let old_metadata = owner.lane.metadata(owner.endpoint).unwrap();
    let ((from, source), (to, destination)) = (cache(&mut owner, 1, true), cache(&mut reader, 2, true));
    let peer = reader.connect(&owner.address);
    let refused = reader.lane.connect_by_metadata_blocking(reader.endpoint, &old_metadata, &patient().path(Path::Nixl));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Full);

    let ids: Vec<u32> = (0..SHAPE.block_count as u32).collect();
    owner.lane.offer(1, owner.endpoint, b"key", &Offer::new(&from, &ids), &patient()).unwrap();
    reader.lane.pull(1, peer, b"key", &to, &Blocks::new(&ids, &ids), &patient()).unwrap();
    assert_eq!(reader.success(1).path, Some(Path::Nixl));
    assert!(destination.as_slice().unwrap() == source.as_slice().unwrap());
}

#[test]
fn closing_ends_the_reads_of_the_threads() {
    let (mut reader, mut owner) = (Host::any().reading_with(2).open(Driver::Caller), Owner::start(Host::any()));
    let (ticket, destination) = (owner.put_long(), registered(&mut reader, LONG_BYTES));
    let start = destination.as_ptr();
    reader.lane.get(1, reader.endpoint, &ticket, destination, &patient()).unwrap();
    await_first_byte(&mut reader, start);
    reader.lane.close(reader.endpoint).unwrap();
    let completion = reader.completion(1);
    assert_eq!(completion.status, Err(ErrorKind::Closed));
    let mut destination = completion.buffer.or_else(|| reader.released(1)).unwrap();
    destination.write(0, &vec![0; LONG_BYTES]).unwrap();
    owner.assert_reachable(&mut Host::any().open(Driver::Caller), 2);
    assert!(destination.as_slice().unwrap() == vec![0; LONG_BYTES]);
}

#[test]
fn too_many_threads_and_backends_that_block_are_refused() {
    let mut lane = Engine::new().unwrap().lane(&Driver::Caller.config()).unwrap();
    for nixl in [Host::any().nixl().threads(17), NixlConfig::new().backend("LIBFABRIC").threads(1)] {
        let error = lane.open(&Host::any().endpoint().nixl(nixl)).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("threads"), "{error}");
    }
}

/// The large ones are under way when it is made, and each is several times what a link has in flight.
#[test]
fn a_small_pull_overtakes_large_ones_with_and_without_threads() {
    const PAGES: usize = LONG_BYTES / SHAPE.piece_bytes;
    let as_cache = |node: &mut Node, memory: &Buffer| {
        let region = KvRegion::new(memory.as_ptr(), SHAPE.piece_bytes, SHAPE.piece_bytes, PAGES);
        // SAFETY: the endpoint keeps registered memory, and every pull writes the same bytes to a page.
        unsafe { node.lane.register(&KvLayout::new(Device::Cpu, [region]).unwrap()) }.unwrap()
    };
    for threads in [0, 2] {
        let mut reader = Host::any().reading_with(threads).open(Driver::Caller);
        let (mut owner, _, peer) = visitor(&mut reader);
        let (mut source, destination) = (registered(&mut owner, LONG_BYTES), registered(&mut reader, LONG_BYTES));
        source.write(0, &long_message()).unwrap();
        let (from, to) = (as_cache(&mut owner, &source), as_cache(&mut reader, &destination));
        let ids: Vec<u32> = (0..PAGES as u32).collect();
        for key in 0..5 {
            owner.lane.offer(key.into(), owner.endpoint, &[key], &Offer::new(&from, &ids), &patient()).unwrap();
        }
        owner.catch_up();
        for key in 0..4 {
            reader.lane.pull(key.into(), peer, &[key], &to, &Blocks::new(&ids, &ids), &patient()).unwrap();
        }
        await_first_byte(&mut reader, destination.as_ptr());
        reader.lane.pull(4, peer, &[4], &to, &Blocks::new(&ids[..16], &ids[..16]), &patient()).unwrap();
        let ended = [(); 5].map(|()| reader.next_completion());
        assert!(ended.iter().all(|completion| completion.status.is_ok()) && ended[0].token == 4, "{ended:?}");
    }
}
