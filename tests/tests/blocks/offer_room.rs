//! Offers have slots of their own.

use spinlane::ErrorKind::{Cancelled, Full, InvalidArgument};
use spinlane::{Engine, LaneConfig, MemoryKind, Offer, Operation, Options, Result};
use spinlane_tests::{Driver, Node, assert_refused, isolated, on_both_drivers, patient, procfs, small_endpoint};

use crate::cache::{Cache, Geometry, Selection};
use crate::leases::Pair;

on_both_drivers!(
    thousands_of_offers_leave_room_for_other_calls,
    neither_limit_takes_from_the_other,
    a_lane_still_makes_as_many_offers_as_operations,
    unused_room_for_offers_takes_little_memory,
);

struct Owner {
    pair: Pair,
    cache: Cache,
    last_key: u64,
}

impl Owner {
    fn new(config: &LaneConfig) -> Self {
        let mut pair = Pair::of(Node::with(config, &small_endpoint()), Node::open(Driver::Caller));
        let cache = Cache::new(&mut pair.owner.lane, MemoryKind::Host, &Geometry::plain(1, 2, 100), 1);
        Self { pair, cache, last_key: 0 }
    }

    /// Its token is its key.
    fn offer(&mut self) -> Result<Operation> {
        self.last_key += 1;
        let (owner, offer) = (&mut self.pair.owner, Offer::new(&self.cache.handle, &[0, 1]));
        owner.lane.offer(self.last_key, owner.endpoint, self.last_key.to_string().as_bytes(), &offer, &Options::new())
    }

    #[track_caller]
    fn offer_many(&mut self, count: usize) -> Vec<Operation> {
        (0..count).map(|_| self.offer().unwrap()).collect()
    }

    /// An operation that stays in flight.
    fn listen(&mut self) -> Result<Operation> {
        self.pair.owner.lane.skip(0, self.pair.owner.endpoint, &Options::new())
    }

    /// Cancels them all before it looks, which fills a worker's rings as far as they can be.
    fn cancel(&mut self, operations: &[Operation]) {
        let owner = &mut self.pair.owner;
        operations.iter().for_each(|&operation| owner.lane.cancel(operation).unwrap());
        operations.iter().for_each(|_| assert_eq!(owner.next_completion().status, Err(Cancelled)));
    }
}

fn thousands_of_offers_leave_room_for_other_calls(driver: Driver) {
    let mut owner = Owner::new(&driver.config().max_operations(1));
    for _ in 0..2 {
        let mut offers = owner.offer_many(4095);
        owner.offer().unwrap();
        let key = owner.last_key;
        assert_refused(owner.offer(), Full, "max_offers is 4096, and 4096 of the 4096 open offers");
        offers.push(owner.listen().unwrap());

        let (pair, all) = (&mut owner.pair, Selection::reversed(0..2));
        let mut to = Cache::new(&mut pair.reader.lane, MemoryKind::Host, &owner.cache.image.geometry, 2);
        pair.pull(u64::MAX, &key.to_string(), &to, &all, &patient());
        pair.release(u64::MAX, &key.to_string());
        [u64::MAX, u64::MAX, key].into_iter().for_each(|token| pair.succeeds(token));
        to.expect(&owner.cache.image, &all);
        owner.cancel(&offers);
    }
}

fn neither_limit_takes_from_the_other(driver: Driver) {
    let mut owner = Owner::new(&driver.config().max_operations(3).max_offers(2));
    let offers = owner.offer_many(2);
    assert_refused(owner.offer(), Full, "max_offers is 2, and 2 of the 2 open offers");
    (0..3).for_each(|_| _ = owner.listen().unwrap());
    assert_refused(owner.listen(), Full, "max_operations is 3, and 0 of the 2 open offers");
    owner.cancel(&offers);
    assert_refused(owner.listen(), Full, "4 needed, but the lane's max_operations is 3");
    owner.offer_many(2);
    assert_refused(Owner::new(&driver.config().max_offers(0)).offer(), Full, "max_offers is 0");
}

fn a_lane_still_makes_as_many_offers_as_operations(driver: Driver) {
    for (count, sharing) in [(5000, 904), (32_768, 32_768)] {
        let mut owner = Owner::new(&driver.config().max_operations(count));
        let mut operations = owner.offer_many(count);
        assert_refused(owner.offer(), Full, &format!("max_offers is {count}"));
        operations.extend((sharing..count).map(|_| owner.listen().unwrap()));
        let cause = format!("max_operations is {count}, and {sharing} of the {count} open offers");
        assert_refused(owner.listen(), Full, &cause);
        owner.cancel(&operations);
        (0..count).for_each(|_| _ = owner.listen().unwrap());
        assert_refused(owner.listen(), Full, "max_operations");
    }
}

#[test]
fn the_two_limits_together_are_32768_at_most() {
    let (engine, config) = (Engine::new().unwrap(), LaneConfig::new().max_operations(768));
    for max_offers in [32_001, usize::MAX] {
        assert_refused(engine.lane(&config.clone().max_offers(max_offers)), InvalidArgument, "at most 32768");
    }
    Owner::new(&config.max_offers(32_000));
}

fn unused_room_for_offers_takes_little_memory(driver: Driver) {
    isolated(driver, |_, driver| {
        let resident_kib = || -> usize {
            procfs::status(std::process::id() as i32, "RssAnon").split(' ').next().unwrap().parse().unwrap()
        };
        let [_first, (without, _), (with, _)] = &[0, 0, 4096].map(|max_offers| {
            let (before, node) =
                (resident_kib(), Node::with(&driver.config().max_offers(max_offers), &small_endpoint()));
            (resident_kib() - before, node)
        });
        println!("a lane takes {without} KiB without the room, and {with} KiB with it");
        // A worker's rings grow too.
        let limit_kib = if driver == Driver::Worker { 5 << 10 } else { 2 << 10 };
        assert!(with - without < limit_kib, "{without} KiB became {with}");
    });
}
