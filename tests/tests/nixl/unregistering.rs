//! Memory that is unregistered while peers stay connected.
//!
//! Over TCP the owner's process reads whatever address a peer names. So these tests take the pages away as soon
//! as a call has succeeded, and a read that came later would crash them.

use spinlane::{Blocks, Buffer, Device, ErrorKind, Event, KvCache, KvLayout, KvRegion, Offer, Path, Peer};
use spinlane_tests::*;

use crate::hosts::{Host, LONG_BYTES, Owner, await_first_byte, long_message, registered, visitor};

on_both_drivers!(the_same_addresses_get_new_pages_on_both_sides, memory_in_use_is_refused,);

const PAGE_BYTES: usize = 32 << 10;

/// Addresses whose pages come and go, as those of a serving engine's cache do when it sleeps.
struct Reservation {
    start: *mut u8,
    len: usize,
}

impl Reservation {
    fn new(len: usize) -> Self {
        Self { start: map(std::ptr::null_mut(), len, 0), len }
    }

    /// Gives it pages if it has none, writes these bytes, and registers it.
    fn wake(&mut self, node: &mut Node, bytes: &[u8]) {
        // SAFETY: no operation uses the pages, and they stay until `sleep` has unregistered them.
        unsafe {
            assert_eq!(libc::mprotect(self.start.cast(), self.len, libc::PROT_READ | libc::PROT_WRITE), 0);
            self.start.copy_from(bytes.as_ptr(), self.len.min(bytes.len()));
            node.lane.register_memory(node.endpoint, self.start, self.len, Device::Cpu).unwrap();
        }
    }

    fn sleep(&mut self, node: &mut Node) -> Result<(), ErrorKind> {
        node.lane.unregister_memory(node.endpoint, self.start, self.len).map_err(|error| error.kind())?;
        map(self.start, self.len, libc::MAP_FIXED);
        Ok(())
    }

    fn cache(&self, node: &mut Node) -> (KvCache, Vec<u32>) {
        let pages = self.len / PAGE_BYTES;
        let layout = KvLayout::new(Device::Cpu, [KvRegion::new(self.start, PAGE_BYTES, PAGE_BYTES, pages)]).unwrap();
        // SAFETY: operations use the cache only while it has pages.
        (unsafe { node.lane.register(&layout) }.unwrap(), (0..pages as u32).collect())
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the tests call this while it has pages that nothing writes.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// Addresses without pages.
fn map(start: *mut u8, len: usize, flags: i32) -> *mut u8 {
    // SAFETY: a fixed mapping replaces only a reservation's own pages.
    let mapped =
        unsafe { libc::mmap(start.cast(), len, libc::PROT_NONE, flags | libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.cast()
}

/// Offers all of `source`, and returns the path by which all of it came to `destination`.
fn lease(owner: (&mut Node, &Reservation), reader: (&mut Node, &Reservation), peer: Peer) -> Option<Path> {
    let ((owner, source), (reader, destination)) = (owner, reader);
    let ((from, ids), (to, _)) = (source.cache(owner), destination.cache(reader));
    owner.lane.offer(1, owner.endpoint, b"key", &Offer::new(&from, &ids), &patient()).unwrap();
    reader.lane.pull(1, peer, b"key", &to, &Blocks::new(&ids, &ids), &patient()).unwrap();
    let path = reader.success(1).path;
    assert!(destination.bytes() == source.bytes());
    reader.lane.release_lease_blocking(peer, b"key", &patient()).unwrap();
    owner.success(1);
    path
}

/// A reader that its caller drives is not polled while the owner unregisters.
fn the_same_addresses_get_new_pages_on_both_sides(driver: Driver) {
    const LEN: usize = 64 * PAGE_BYTES;
    isolated(driver, |_, driver| {
        for threads in [0, 2] {
            let mut reader = Host::any().reading_with(threads).open(driver);
            let (mut owner, _, peer) = visitor(&mut reader);
            let (mut source, mut destination, mut descriptors) = (Reservation::new(LEN), Reservation::new(LEN), 0);
            for round in 0..4 {
                source.wake(&mut owner, &payload(round, LEN));
                destination.wake(&mut reader, &[]);
                assert_eq!(lease((&mut owner, &source), (&mut reader, &destination), peer), Some(Path::Nixl));
                // Each side also has a round in which the other's registration stays.
                if round != 1 {
                    source.sleep(&mut owner).unwrap();
                }
                if round != 2 {
                    destination.sleep(&mut reader).unwrap();
                }
                if round == 0 {
                    descriptors = procfs::descriptors().len();
                }
            }
            assert!(procfs::descriptors().len() <= descriptors, "connections were made again, with {threads} threads");
            assert_eq!((owner.info().peers, reader.info().peers), (1, 1));
        }
    });
}

#[test]
fn an_unregistered_buffer_is_let_go_and_its_messages_are_staged() {
    isolated((), |_, ()| {
        let mut reader = Host::any().open(Driver::Caller);
        let (mut writer, host, guest) = visitor(&mut reader);
        let regions = || procfs::mappings(std::process::id(), "memfd:spinlane").len();
        let (before, mut buffer) = (regions(), registered(&mut reader, 100_000));
        // The last finds the request that the first has left, if that was kept.
        for (seed, path) in [(1, Path::Nixl), (2, Path::NixlStaged), (3, Path::Nixl)] {
            writer.lane.send(seed, host, payload(seed, 100_000).into(), 0, &patient()).unwrap();
            reader.lane.recv(seed, guest, buffer, &patient()).unwrap();
            let completion = reader.success(seed);
            assert_payload(received(&completion), seed, 100_000);
            assert_eq!(completion.path, Some(path));
            writer.success(seed);
            buffer = completion.buffer.unwrap();
            match path {
                Path::Nixl => reader.lane.unregister_buffer(reader.endpoint, &buffer).unwrap(),
                _ => reader.lane.register_buffer(reader.endpoint, &buffer).unwrap(),
            }
        }
        assert!(regions() > before);
        drop(buffer);
        eventually("the allocation is freed", || regions() <= before);
    });
}

#[test]
fn only_whole_registrations_of_the_callers_can_go() {
    let node = &mut Host::any().open(Driver::Caller);
    let (mut memory, endpoint) = (Reservation::new(2 * PAGE_BYTES), node.endpoint);
    memory.wake(node, &[]);
    let mut unregister = |start, len| node.lane.unregister_memory(endpoint, start, len).map_err(|error| error.kind());
    assert_eq!(unregister(memory.start, PAGE_BYTES), Err(ErrorKind::InvalidArgument));
    assert_eq!(unregister(std::ptr::without_provenance_mut(1), usize::MAX - 1), Err(ErrorKind::InvalidArgument));
    assert_eq!(unregister(memory.start, usize::MAX), Err(ErrorKind::InvalidArgument));
    assert_eq!([memory.len, memory.len, PAGE_BYTES].map(|len| unregister(memory.start, len)), [Ok(()); 3]);
    let plain = Buffer::zeroed(Device::Cpu, 8).unwrap();
    assert_eq!(node.lane.unregister_buffer(endpoint, &plain).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let local = node.lane.open(&small_endpoint()).unwrap();
    assert_eq!(node.lane.unregister_memory(local, memory.start, 1).unwrap_err().kind(), ErrorKind::Unavailable);
}

fn memory_in_use_is_refused(driver: Driver) {
    let node = &mut Host::any().open(driver);
    let (_visitor, _, peer) = visitor(node);
    let mut memory = Reservation::new(4 * PAGE_BYTES);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let unanswered = node.lane.peer_at(node.endpoint, &format!("auto://{}", silent.local_addr().unwrap())).unwrap();
    for source in [None, Some(peer), Some(unanswered)].repeat(4) {
        memory.wake(node, &[]);
        let (cache, ids) = memory.cache(node);
        let operation = match source {
            None => node.lane.offer(1, node.endpoint, b"key", &Offer::new(&cache, &ids), &patient()),
            Some(peer) => node.lane.pull(1, peer, b"key", &cache, &Blocks::new(&ids, &ids), &patient()),
        };
        assert_eq!(memory.sleep(node), Err(ErrorKind::NotReady));
        node.lane.cancel(operation.unwrap()).unwrap();
        assert_eq!(node.completion(1).status, Err(ErrorKind::Cancelled));
        memory.sleep(node).unwrap();
    }
}

/// Stops the owner of a long message that is arriving at `destination`, and leaves reads of it in flight.
fn stop_mid_read(reader: &mut Node, destination: *const u8, owner: &Child) {
    await_first_byte(reader, destination);
    owner.stop();
    // The reads so far may all be over, and a pass posts no more while the endpoint's NIXL thread has the agent.
    // Asking for the metadata waits until that thread has let go.
    for _ in 0..100 {
        reader.lane.metadata(reader.endpoint).unwrap();
        reader.unread.extend(reader.lane.poll().unwrap());
    }
}

#[test]
fn a_held_destination_is_refused_until_it_is_released() {
    let (mut reader, mut owner) = (Host::any().open(Driver::Caller), Owner::start(Host::any()));
    let (ticket, destination) = (owner.put_long(), registered(&mut reader, LONG_BYTES));
    let start = destination.as_ptr();
    let get = reader.lane.get(1, reader.endpoint, &ticket, destination, &patient()).unwrap();
    stop_mid_read(&mut reader, start, &owner.child);
    reader.lane.cancel(get).unwrap();
    assert!(reader.completion(1).held);
    let refusal = reader.lane.unregister_memory(reader.endpoint, start, LONG_BYTES).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotReady);
    owner.child.resume();
    let destination = reader.released(1).unwrap();
    reader.lane.unregister_buffer(reader.endpoint, &destination).unwrap();
}

/// The reader leaves its lane in the middle of a pull, with reads that the owner has yet to serve.
#[test]
fn a_read_in_flight_ends_before_its_source_goes() {
    let mut owner = Child::spawn((), |parent, ()| {
        let node = &mut Host::any().impatient().settle();
        parent.tell(node.address.clone());
        let (peer, mut source) = (node.accept(), Reservation::new(LONG_BYTES));
        source.wake(node, &long_message());
        let (cache, ids) = source.cache(node);
        let offer = node.lane.offer(1, node.endpoint, b"key", &Offer::new(&cache, &ids), &patient()).unwrap();
        node.hear::<()>(parent);
        node.lane.cancel(offer).unwrap();
        if node.completion(1).held {
            node.released(1);
        }
        // The reader has reads in flight, and is not polled.
        assert_eq!(source.sleep(node), Err(ErrorKind::TimedOut));
        parent.tell(());
        eventually("the reader has confirmed", || source.sleep(node).is_ok());
        node.send_payload(peer, 2, 5000);
    });
    let reader = &mut Host::any().open(Driver::Caller);
    let (peer, mut destination) = (reader.connect(&owner.hear::<String>()), Reservation::new(LONG_BYTES));
    destination.wake(reader, &[]);
    let (cache, ids) = destination.cache(reader);
    reader.lane.pull(1, peer, b"key", &cache, &Blocks::new(&ids, &ids), &patient()).unwrap();
    stop_mid_read(reader, destination.start, &owner);
    owner.tell(());
    owner.resume();
    owner.hear::<()>();
    let completion = reader.completion(1);
    assert_eq!(completion.status, Err(ErrorKind::Stale));
    if completion.held {
        reader.released(1);
    }
    reader.expect_payload(peer, 2, 5000);
    reader.finish(owner);
}

#[test]
fn a_stopped_peer_holds_it_up_until_it_has_died() {
    let (node, mut peer) = (&mut Host::any().impatient().open(Driver::Caller), Owner::start(Host::any()));
    peer.assert_reachable(node, 1);
    let mut memory = Reservation::new(PAGE_BYTES);
    memory.wake(node, &[]);
    peer.child.stop();
    assert_eq!(memory.sleep(node), Err(ErrorKind::TimedOut));
    node.drive_until("its link has ended", |node| node.info().peers == 0);
    assert_eq!(memory.sleep(node), Err(ErrorKind::TimedOut));
    peer.child.kill();
    eventually("its death is noticed", || memory.sleep(node).is_ok());
}

/// A ticket says where its message lies, so its reader does not ask the owner first.
#[test]
fn a_ticket_into_memory_that_has_gone_is_stale() {
    let owner = &mut Host::any().open(Driver::Caller);
    let (connected, ..) = visitor(owner);
    let source = registered(owner, 1 << 20);
    let old_metadata = owner.lane.metadata(owner.endpoint).unwrap();
    let (put, ticket) = owner.lane.publish_ticket(1, owner.endpoint, source, &patient()).unwrap();
    owner.lane.cancel(put).unwrap();
    let source = owner.completion(1).buffer.unwrap();
    owner.lane.unregister_buffer(owner.endpoint, &source).unwrap();
    drop(source);

    let mut late = Host::any().open(Driver::Worker);
    late.lane.connect_by_metadata_blocking(late.endpoint, &old_metadata, &patient().path(Path::Nixl)).unwrap();
    for mut reader in [late, connected] {
        reader.lane.get(2, reader.endpoint, &ticket, vec![0; 1 << 20].into(), &patient()).unwrap();
        // Until the owner is polled, the first of them has only the old ranges.
        std::thread::sleep(std::time::Duration::from_millis(300));
        owner.drive_until("the get has ended", |_| {
            reader.unread.extend(reader.lane.poll().unwrap());
            reader.unread.iter().any(|event| matches!(event, Event::Completed(_)))
        });
        assert_eq!(reader.completion(2).status, Err(ErrorKind::Stale));
    }
}
