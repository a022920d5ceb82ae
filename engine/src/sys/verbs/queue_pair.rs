//! A queue pair with its two completion queues, and the descriptor that a sleeper waits on.

use std::ffi::CStr;
use std::mem::zeroed;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;

use arrayvec::ArrayVec;
use rdma_mummy_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State, ibv_wr_opcode as Opcode};

use super::domain::Domain;
use super::library::VerbsLibrary;
use super::object::{VerbsObject, check};
use super::{Arrival, MAX_CHAIN, QueuePairAddress, RegisteredBytes, Verb};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::random;

/// Bytes that are copied into the work request spare the NIC a read over PCIe. Devices differ in how many they take.
const INLINE_BYTES_TO_TRY: [u32; 3] = [220, 64, 0];

/// Any number of threads may post and poll. Fields drop in their order, users first, and once the
/// queue pair has gone the NIC touches no memory for it.
pub(crate) struct QueuePair {
    raw: VerbsObject<sys::ibv_qp>,
    sent: VerbsObject<sys::ibv_cq>,
    arrived: VerbsObject<sys::ibv_cq>,
    channel: VerbsObject<sys::ibv_comp_channel>,
    domain: Domain,
    address: QueuePairAddress,
    inline_bytes: u32,
}

impl QueuePair {
    pub(super) fn new(domain: Domain, sends: u32, receives: u32) -> Result<Self> {
        let (library, context) = (domain.device.library, domain.device.context.get());
        let gid = match domain.gid.address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let port = domain.device.port(domain.gid.port)?;
        if port.state != sys::ibv_port_state::IBV_PORT_ACTIVE {
            let text = format!("port {} of {} is down; check `rdma link`", domain.gid.port, domain.gid.device);
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        // SAFETY: zero is valid in every attribute, and each object is made from ones that outlive it.
        unsafe {
            let channel = (library.ibv_create_comp_channel)(context);
            let channel = VerbsObject::new("ibv_create_comp_channel", channel, library.ibv_destroy_comp_channel)?;
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*channel.get()).fd), true)
                .map_err(|cause| Error::system("set up a completion channel", cause))?;
            let queue = |depth: u32| {
                let raw = (library.ibv_create_cq)(context, depth as _, null_mut(), channel.get(), 0);
                VerbsObject::new("ibv_create_cq", raw, library.ibv_destroy_cq)
            };
            let (sent, arrived) = (queue(sends)?, queue(receives)?);
            let (mut raw, mut inline_bytes) = (null_mut(), 0);
            for wanted in INLINE_BYTES_TO_TRY {
                let mut init: sys::ibv_qp_init_attr = zeroed();
                (init.send_cq, init.recv_cq, init.qp_type) = (sent.get(), arrived.get(), sys::ibv_qp_type::IBV_QPT_RC);
                init.cap = sys::ibv_qp_cap {
                    max_send_wr: sends,
                    max_recv_wr: receives,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: wanted,
                };
                (raw, inline_bytes) = ((library.ibv_create_qp)(domain.protection.get(), &mut init), wanted);
                if !raw.is_null() {
                    break;
                }
            }
            let raw = VerbsObject::new("ibv_create_qp", raw, library.ibv_destroy_qp)?;
            let address = QueuePairAddress {
                number: (*raw.get()).qp_num,
                first_sequence_number: random::seed()? as u32 & 0xff_ffff,
                gid: gid.octets(),
                mtu: port.active_mtu,
            };
            let pair = Self { raw, sent, arrived, channel, domain, address, inline_bytes };
            let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
            pair.move_to(State::IBV_QPS_INIT, mask, |attributes| {
                attributes.port_num = pair.domain.gid.port;
                attributes.qp_access_flags = sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
            })?;
            Ok(pair)
        }
    }

    fn library(&self) -> &'static VerbsLibrary {
        self.domain.device.library
    }

    fn move_to(&self, state: State::Type, mask: Mask, set: impl FnOnce(&mut sys::ibv_qp_attr)) -> Result<()> {
        // SAFETY: zero is valid in every attribute.
        let mut attributes: sys::ibv_qp_attr = unsafe { zeroed() };
        attributes.qp_state = state;
        set(&mut attributes);
        let mask = (mask | Mask::IBV_QP_STATE).0 as _;
        // SAFETY: the queue pair lives, and the call only reads the attributes.
        check("ibv_modify_qp", unsafe { (self.library().ibv_modify_qp)(self.raw.get(), &mut attributes, mask) })
    }

    pub(crate) fn address(&self) -> QueuePairAddress {
        self.address
    }

    /// Readies it to exchange with `peer`, with the settings that ofl's peers use.
    pub(crate) fn connect(&self, peer: &QueuePairAddress) -> Result<()> {
        if !(sys::ibv_mtu::IBV_MTU_256..=sys::ibv_mtu::IBV_MTU_4096).contains(&peer.mtu) {
            return Err(Error::new(ErrorKind::Protocol, format!("the peer's MTU code is {}, not 1 to 5", peer.mtu)));
        }
        let route = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mask = route | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.move_to(State::IBV_QPS_RTR, mask, |attributes| {
            attributes.path_mtu = self.address.mtu.min(peer.mtu);
            (attributes.dest_qp_num, attributes.rq_psn) = (peer.number, peer.first_sequence_number & 0xff_ffff);
            (attributes.max_dest_rd_atomic, attributes.min_rnr_timer) = (1, 12);
            (attributes.ah_attr.is_global, attributes.ah_attr.port_num) = (1, self.domain.gid.port);
            attributes.ah_attr.sl = self.domain.service_level;
            let route = &mut attributes.ah_attr.grh;
            route.traffic_class = self.domain.traffic_class;
            (route.dgid, route.sgid_index, route.hop_limit) =
                (sys::ibv_gid { raw: peer.gid }, self.domain.gid.index, 64);
        })?;
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.move_to(State::IBV_QPS_RTS, retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC, |attributes| {
            (attributes.timeout, attributes.retry_cnt, attributes.rnr_retry) = (14, 7, 7);
            (attributes.sq_psn, attributes.max_rd_atomic) = (self.address.first_sequence_number, 1);
        })
    }

    /// Posts a chain with one ring of the NIC's doorbell. `next_sent` gives `id` when all is done.
    ///
    /// # Safety
    /// The bytes stay registered until then, or until the queue pair has gone.
    #[inline]
    pub(crate) unsafe fn post(&self, chain: &[(Verb, RegisteredBytes)], id: u64) -> Result<()> {
        let mut works = ArrayVec::<(sys::ibv_send_wr, sys::ibv_sge), MAX_CHAIN>::new();
        for &(verb, local) in chain {
            // SAFETY: zero is valid in every field.
            let mut work: sys::ibv_send_wr = unsafe { zeroed() };
            (work.wr_id, work.num_sge, work.opcode) = (id, 1, Opcode::IBV_WR_SEND);
            if let Verb::Write { address, key, immediate } = verb {
                work.opcode = immediate.map_or(Opcode::IBV_WR_RDMA_WRITE, |_| Opcode::IBV_WR_RDMA_WRITE_WITH_IMM);
                work.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
                work.wr.rdma = sys::rdma_t { remote_addr: address, rkey: key };
            }
            if local.len <= self.inline_bytes {
                work.send_flags = sys::ibv_send_flags::IBV_SEND_INLINE.0;
            }
            works.push((work, element(local)));
        }
        let (count, first) = (works.len(), works.as_mut_ptr());
        // SAFETY: the pointers stay within `works`, which the call copies. The caller vouches for the bytes.
        unsafe {
            for index in 0..count {
                let entry = first.add(index);
                (*entry).0.sg_list = &raw mut (*entry).1;
                if index + 1 < count {
                    (*entry).0.next = &raw mut (*entry.add(1)).0;
                } else {
                    (*entry).0.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
                }
            }
            assert!(count > 0);
            check("ibv_post_send", sys::ibv_post_send(self.raw.get(), &raw mut (*first).0, &mut null_mut()))
        }
    }

    /// Posts an empty receive, which the peer's next write with an immediate uses up.
    #[inline]
    pub(crate) fn expect_immediate(&self) -> Result<()> {
        // SAFETY: it gives the NIC no bytes.
        unsafe { self.post_receive(RegisteredBytes::default()) }
    }

    /// Receives complete in the order of their posting.
    ///
    /// # Safety
    /// The bytes are the NIC's until the receive has completed, or the queue pair has gone.
    #[inline]
    pub(crate) unsafe fn post_receive(&self, into: RegisteredBytes) -> Result<()> {
        let mut element = element(into);
        let mut work =
            sys::ibv_recv_wr { wr_id: 0, next: null_mut(), sg_list: &mut element, num_sge: (into.len > 0).into() };
        // SAFETY: the call copies the request, and the caller vouches for the bytes.
        check("ibv_post_recv", unsafe { sys::ibv_post_recv(self.raw.get(), &mut work, &mut null_mut()) })
    }

    #[inline]
    pub(crate) fn next_sent(&self) -> Result<Option<u64>> {
        Ok(self.next_completion(&self.sent)?.map(|completion| completion.wr_id))
    }

    #[inline]
    pub(crate) fn next_arrival(&self) -> Result<Option<Arrival>> {
        Ok(self.next_completion(&self.arrived)?.map(|completion| {
            let is_write = completion.opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
            // SAFETY: both members are a `u32`.
            let immediate = u32::from_be(unsafe { completion.imm_data_invalidated_rkey_union.imm_data });
            Arrival { len: completion.byte_len, immediate: is_write.then_some(immediate) }
        }))
    }

    /// Makes the descriptor readable at the next completion. Poll once more after this.
    pub(crate) fn arm(&self) {
        for queue in [&self.sent, &self.arrived] {
            // SAFETY: the queue lives. Arming fails only with the device, which the socket then shows.
            unsafe { sys::ibv_req_notify_cq(queue.get(), 0) };
        }
    }

    /// Makes the descriptor unreadable again.
    pub(crate) fn clear_wake_ups(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel lives and does not block, and each event names one of our queues.
        unsafe {
            while (self.library().ibv_get_cq_event)(self.channel.get(), &mut queue, &mut context) == 0 {
                (self.library().ibv_ack_cq_events)(queue, 1);
            }
        }
    }

    /// Moves it to the error state, in which it sends and accepts nothing.
    pub(crate) fn fail(&self) {
        // It can fail only with the device, which then moves no bytes either.
        let _ = self.move_to(State::IBV_QPS_ERR, Mask(0), |_| {});
    }

    #[inline]
    fn next_completion(&self, queue: &VerbsObject<sys::ibv_cq>) -> Result<Option<sys::ibv_wc>> {
        // SAFETY: all of a completion's fields are integers.
        let mut completion: sys::ibv_wc = unsafe { zeroed() };
        // SAFETY: the queue lives, and the call writes one completion at most.
        let count = unsafe { sys::ibv_poll_cq(queue.get(), 1, &mut completion) };
        if count <= 0 {
            return check("ibv_poll_cq", count).map(|()| None);
        }
        if completion.status == sys::ibv_wc_status::IBV_WC_SUCCESS {
            return Ok(Some(completion));
        }
        // SAFETY: libibverbs has a static text for any status.
        let status = unsafe { CStr::from_ptr((self.library().ibv_wc_status_str)(completion.status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::Rdma, format!("an RDMA transfer failed: {status}")))
    }
}

#[inline]
fn element(local: RegisteredBytes) -> sys::ibv_sge {
    sys::ibv_sge { addr: local.address as u64, length: local.len, lkey: local.key }
}

impl AsFd for QueuePair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::verbs::RdmaOptions;

    /// Soft-RoCE has no use for a service level, and does not keep it.
    #[test]
    #[ignore = "needs an RDMA device"]
    fn an_rdma_device_is_given_the_traffic_class() {
        let local = std::env::var("SOFT_ROCE_IP").expect("run under tools/with-soft-roce").parse().unwrap();
        for (traffic_class, service_level) in [(0, 0), (106, 3)] {
            let domain =
                Domain::open(&RdmaOptions { traffic_class, service_level, ..RdmaOptions::default() }, local).unwrap();
            let (near, far) = (domain.queue_pair(1, 1).unwrap(), domain.queue_pair(1, 1).unwrap());
            near.connect(&far.address()).unwrap();
            // SAFETY: zero is valid in every attribute, and the call writes one struct of each kind.
            let route = unsafe {
                let (mut attributes, mut init): (sys::ibv_qp_attr, _) = (zeroed(), zeroed());
                assert_eq!(sys::ibv_query_qp(near.raw.get(), &mut attributes, Mask::IBV_QP_AV.0 as _, &mut init), 0);
                attributes.ah_attr
            };
            assert_eq!(route.grh.traffic_class, traffic_class);
        }
    }
}
