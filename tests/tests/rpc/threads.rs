//! The engine's threads are few, and keep off a core that their starter has been pinned to.

use rustix::thread::{CpuSet, gettid, sched_getcpu, sched_setaffinity};
use spinlane::Engine;
use spinlane::rpc::Request;
use spinlane_tests::*;

use crate::fixtures::*;

fn cores_of(thread_id: i32) -> String {
    procfs::status(thread_id, "Cpus_allowed_list")
}

/// A thread names itself and then sets its mask, so this waits for both.
#[track_caller]
fn assert_runs_on(name: &str, cores: &str) {
    let is_there = |(id, other): &(i32, String)| other == name && cores_of(*id) == cores;
    eventually(&format!("{name} runs on cores {cores}"), || procfs::threads().iter().any(is_there));
}

#[test]
fn unpinned_threads_take_the_engines_mask() {
    isolated((), |_, ()| {
        let (engine, node) = (Engine::new().unwrap(), Node::open(Driver::Caller));
        let engines_cores = cores_of(gettid().as_raw_nonzero().get());
        let mut one_core = CpuSet::new();
        one_core.set(sched_getcpu());
        sched_setaffinity(None, &one_core).unwrap();

        let server = engine.rpc_server(&Case::TCP.server_config().thread_per_connection()).unwrap();
        let mut caller = Caller::open(node, &client_config(&server.urls()[0]));
        let client = caller.client;
        caller.lane.rpc_connect(1, client, &patient()).unwrap();
        assert_runs_on("spinlane-dial", &engines_cores);
        server.start(|request: Request| request.answer(0, 0)).unwrap();
        caller.success(1);
        assert_runs_on("spinlane-accept", &engines_cores);
        assert_runs_on("spinlane-rpc", &engines_cores);
    });
}

#[test]
fn all_lanes_share_one_reaper() {
    isolated((), |_, ()| {
        let mut node = Node::open(Driver::Caller);
        let reapers = || Vec::from_iter(procfs::threads().into_iter().filter(|(_, name)| name == "spinlane-free"));
        eventually("the reaper has started", || !reapers().is_empty());
        let first = reapers();
        for _ in 0..5 {
            node.connect(&Node::open(Driver::Worker).address.clone());
        }
        assert_eq!((first.len(), reapers()), (1, first.clone()));
    });
}
