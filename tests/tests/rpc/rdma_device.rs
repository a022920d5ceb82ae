//! What connections make of the RDMA device that they share.

use spinlane::rpc::{Backend, Call, ServerConfig};
use spinlane_tests::*;

use crate::fixtures::*;

const CASE: Case = Case { backend: Backend::Rdma, driver: Driver::Caller };

fn open_contexts() -> usize {
    procfs::descriptors().iter().filter(|target| target.contains("/dev/infiniband/uverbs")).count()
}

#[test]
#[ignore = "needs an RDMA device"]
fn all_connections_share_one_context_which_closes_with_the_last() {
    isolated((), |_, ()| {
        let service = CASE.serve();
        let mut callers = [(); 3].map(|()| CASE.connect(&service.client_config()));
        callers.iter_mut().for_each(Caller::assert_works);
        assert_eq!(open_contexts(), 1);
        drop(callers);
        eventually("the device is closed", || open_contexts() == 0);
        CASE.connect(&service.client_config()).assert_works();
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn each_side_may_mark_its_packets() {
    let service = Service::start(&ServerConfig::new(format!("{}?tclass=106&sl=3", CASE.url()), SERVICE));
    CASE.connect(&client_config(&format!("{}?tclass=162&sl=5", service.url))).assert_works();
}

/// Soft-RoCE's longest message is 8 MiB in older kernels. On other devices this reply is one write.
#[test]
#[ignore = "needs an RDMA device"]
fn a_reply_that_is_longer_than_the_devices_messages_arrives_whole() {
    const LEN: usize = (8 << 20) + 5000;
    let service = CASE.serve();
    let mut caller = CASE.connect(&service.client_config().max_reply_bytes(LEN).max_inflight(1));
    let mut reply = vec![0; LEN];
    caller.call(Call::new(FILL).generation(3).reply_in(0..100).reply_in(100..LEN), &mut reply).unwrap();
    assert_payload(&reply, 3, LEN);
}
