use std::hash::Hasher;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ledger::SHORT_KINDS;
use super::world::World;
use crate::relay::wire::features::Features;
use crate::sys::cpu::CpuMask;
use crate::threads::Reaper;

const STEPS: usize = 600;
const USUAL_SEEDS: Range<u64> = 0..1500;

/// The arrivals and the direct pulls that were checked, the operations that stayed short, and the promoted ones.
type Counts = [usize; 2 + 2 * SHORT_KINDS.len()];

/// Returns a digest of the run, and what it has covered.
fn run(seed: u64, features: Features) -> (u64, Counts) {
    let mut world = World::new(seed, features);
    world.is_traced = std::env::var_os("SPINLANE_TRACE").is_some();
    world.connect_all();
    (0..STEPS).for_each(|_| world.step());
    world.finish();
    // A reader of the first release may die between its return and the confirmation.
    world.ledger.check_nothing_is_lost(if features == Features::OURS { 0 } else { world.dead_nodes() });
    let ledger = &world.ledger;
    let counts = [&[ledger.arrivals, ledger.direct_pulls][..], &ledger.stayed_short, &ledger.promoted].concat();
    (world.digest.finish(), counts.try_into().unwrap())
}

/// What the seed's run panics with, if it does.
fn broken_promise(seed: u64, features: Features) -> Result<Counts, String> {
    catch_unwind(|| run(seed, features).1).map_err(|panic| match panic.downcast::<String>() {
        Ok(text) => *text,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or_default().into(),
    })
}

#[test]
fn every_seed_keeps_the_promises() {
    let parse =
        |text: String| text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    let seeds =
        std::env::var("SPINLANE_SEEDS").map_or(USUAL_SEEDS, |text| parse(text).expect("SPINLANE_SEEDS is FIRST..END"));
    // It keeps the reaper's thread from being started again for each seed.
    let _reaper = Reaper::get(&CpuMask::current()).unwrap();
    let (next, totals) = (AtomicU64::new(seeds.start), Mutex::new(Counts::default()));
    let count =
        |counts: Counts| totals.lock().unwrap().iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    let work = || {
        let mine = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| seeds.contains(seed));
        let outcomes = mine.map(|seed| (seed, broken_promise(seed, Features::OURS).map(count)));
        Vec::from_iter(outcomes.filter_map(|(seed, outcome)| Some(format!("seed {seed}: {}", outcome.err()?))).take(5))
    };
    let broken: Vec<_> = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(broken.is_empty(), "{}", broken.join("\n"));
    let (count, [arrivals, direct_pulls, short @ ..]) = (seeds.count(), totals.into_inner().unwrap());
    println!("{count} seeds, with {arrivals} arrivals checked, {direct_pulls} of them direct pulls");
    assert!(
        count < 100 || (arrivals > 3 * count && direct_pulls > count / 15),
        "the runs move too little to prove anything"
    );
    let (stayed_short, promoted) = short.split_at(SHORT_KINDS.len());
    for ((kind, &stayed_short), &promoted) in SHORT_KINDS.into_iter().zip(stayed_short).zip(promoted) {
        println!("{stayed_short} {kind} stayed short, and {promoted} were promoted");
        // A get or a release that is short completes as it starts.
        let is_covered = stayed_short > count / 300 && (promoted > count / 300 || ["gets", "releases"].contains(&kind));
        assert!(count < 1000 || is_covered, "too few {kind} take the short path, or leave it");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..40 {
        assert_eq!(run(seed, Features::OURS), run(seed, Features::OURS), "seed {seed}");
    }
    assert_ne!(run(0, Features::OURS).0, run(1, Features::OURS).0);
}

/// Between peers of the first release, a reader that gives up over NIXL may already have told the
/// owner that it has the message. No other promise is broken with them.
#[test]
fn it_finds_the_message_that_the_first_release_loses() {
    let broken = Vec::from_iter((0..300).filter_map(|seed| broken_promise(seed, Features::default()).err()));
    assert!(!broken.is_empty() && broken.iter().all(|text| text.contains("and no read of it did")), "{broken:#?}");
}
