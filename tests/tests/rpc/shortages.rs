//! Running out of descriptors fails only the call that needed one, and passes.

use std::time::Duration;

use spinlane::Idle;
use spinlane_tests::*;

use crate::fixtures::*;

on_every_backend!(
    a_client_waits_out_its_servers_shortage,
    a_client_without_descriptors_says_so_and_connects_later,
    a_server_that_runs_short_at_any_step_says_so_and_recovers,
    closed_clients_keep_no_descriptor,
);

fn a_client_waits_out_its_servers_shortage(case: Case) {
    let mut server = Child::spawn(case, |parent, case| {
        let service = Service::start(&case.server_config().idle(Idle::SpinThenPark(Duration::ZERO)));
        parent.tell(service.url.clone());
        parent.hear::<()>();
        without_descriptors(|| {
            parent.tell(());
            parent.hear::<()>();
            assert_idle();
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

fn a_client_without_descriptors_says_so_and_connects_later(case: Case) {
    let service = case.serve();
    isolated((case, service.url.clone()), |_, (case, url)| {
        let mut caller = Caller::open(Node::open(case.driver), &client_config(&url));
        let error = without_descriptors(|| caller.reconnect()).unwrap_err();
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        caller.reconnect().unwrap();
        caller.assert_works();
    });
}

fn a_server_that_runs_short_at_any_step_says_so_and_recovers(case: Case) {
    let mut server = Child::spawn(case, |parent, case| {
        let service = Service::start(&case.server_config().thread_per_connection());
        parent.tell(service.url.clone());
        for spare in 1.. {
            let _taken = exhaust_descriptors(spare);
            parent.tell(());
            parent.hear::<()>();
        }
    });
    let mut caller = Caller::open(Node::open(case.driver), &client_config(&server.hear::<String>()));
    for spare in 1.. {
        server.hear::<()>();
        let Err(error) = caller.reconnect() else { break };
        assert!(spare < 32 && error.to_string().contains("open files"), "with {spare}: {error}");
        server.tell(());
    }
    caller.assert_works();
}

fn closed_clients_keep_no_descriptor(case: Case) {
    isolated(case, |_, case| {
        let (service, mut node) = (Service::start(&case.server_config().max_connections(2)), Node::open(case.driver));
        let before = procfs::descriptors().len();
        for _ in 0..6 {
            let mut caller = Caller::connect(node, &service.client_config());
            caller.assert_works();
            node = caller.node;
            node.lane.rpc_close(caller.client).unwrap();
            node.catch_up();
            service.await_open_connections(0);
        }
        node.drive_until("the descriptors are back", |_| procfs::descriptors().len() == before);
    });
}
