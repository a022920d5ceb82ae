//! Running out of descriptors fails only the call that needed one, and passes.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use spinlane::Idle;
use spinlane_tests::*;

use crate::fixtures::*;

on_every_backend!(a_client_waits_out_its_servers_shortage);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

fn a_client_waits_out_its_servers_shortage(case: Case) {
    const SHORTAGE: Duration = Duration::from_millis(200);
    let mut server = Child::spawn(case, |parent, case| {
        let service = Service::start(&case.server_config().idle(Idle::SpinThenPark(Duration::ZERO)));
        parent.tell(service.url.clone());
        parent.hear::<()>();
        without_descriptors(|| {
            parent.tell(());
            parent.hear::<()>();
            let before = cpu_time();
            std::thread::sleep(SHORTAGE);
            assert!(cpu_time() - before < SHORTAGE / 4, "the server spins on a listener that cannot accept");
            assert_eq!(service.server.stats().connections, 1);
        });
        parent.hear::<()>();
    });
    let config = client_config(&server.hear::<String>());
    let (mut earlier, mut later) = (case.connect(&config), Caller::open(Node::open(case.driver), &config));
    earlier.assert_works();
    server.tell(());
    server.hear::<()>();
    let client = later.client;
    later.lane.rpc_connect(1, client, &patient()).unwrap();
    later.catch_up();
    earlier.assert_works();
    server.tell(());
    later.success(1);
    later.assert_works();
    server.tell(());
    server.finish();
}
