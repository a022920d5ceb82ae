//! Bare `nixl-sys` loops, with no checks, credits or queues.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nixl_sys::{
    Agent, AgentConfig, MemType, MemoryRegion, NixlDescriptor, NotificationMap, OptArgs, RegistrationHandle,
    XferDescList, XferOp, XferRequest,
};
use spinlane::Device;

use super::forms::{Control, Fetcher};
use crate::harness::{DEVICES_VARIABLE, poll_until};
use crate::relay::pair::{Carrier, Pair};
use crate::relay::payload::Payload;

/// UCX's settings. The segments are the relay's own, since with UCX's a floor would be four times slower over TCP.
pub(crate) fn engine_config() -> String {
    // UCX reads the variable itself, whose commas would end this setting.
    let devices = if std::env::var_os(DEVICES_VARIABLE).is_some() { "" } else { ",NET_DEVICES=lo" };
    format!("TCP_TX_SEG_SIZE=256K,TCP_RX_SEG_SIZE=256K{devices}")
}

/// An agent on each side, which reads the other side's payload into this side's.
pub(super) struct BareNixl {
    /// Both are prepared once, as the relay's are for memory that it reads again.
    read: XferRequest,
    notifying_read: XferRequest,
    _registration: RegistrationHandle,
    agent: Agent,
    remote: String,
    notifications: NotificationMap,
    /// Notifications that came together with an earlier one.
    unclaimed: usize,
}

#[derive(Debug)]
pub(crate) struct Memory {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) device: Device,
}

impl MemoryRegion for Memory {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.address as _
    }

    fn size(&self) -> usize {
        self.len
    }
}

impl NixlDescriptor for Memory {
    fn mem_type(&self) -> MemType {
        if self.device == Device::Cpu { MemType::Dram } else { MemType::Vram }
    }

    fn device_id(&self) -> u64 {
        if let Device::Cuda(ordinal) = self.device { ordinal.into() } else { 0 }
    }
}

impl BareNixl {
    /// The payload must outlive the result.
    pub(super) fn new(pair: &Pair<'_>, device: Device, payload: &Payload) -> Result<Self> {
        let config = AgentConfig { enable_prog_thread: false, ..AgentConfig::default() };
        let agent = Agent::new_configured(if pair.is_sender { "first" } else { "second" }, &config)?;
        let (_, mut parameters) = agent.get_plugin_params("UCX")?;
        parameters.set("engine_config", &engine_config())?;
        agent.create_backend("UCX", &parameters)?;
        let memory = Memory { address: payload.as_ptr().addr(), len: payload.len(), device };
        let registration = agent.register_memory(&memory, None).context("NIXL cannot register the payload")?;
        let (metadata, far_address): (Vec<u8>, usize) =
            pair.control_socket.swap(&(agent.get_local_md()?, memory.address))?;
        let remote = agent.load_remote_md(&metadata)?;

        let mut options = OptArgs::new()?;
        options.set_has_notification(true)?;
        options.set_notification_message(b"read")?;
        Ok(Self {
            notifying_read: create_read(&agent, &memory, far_address, &remote, Some(&options))?,
            read: create_read(&agent, &memory, far_address, &remote, None)?,
            _registration: registration,
            agent,
            remote,
            notifications: NotificationMap::new()?,
            unclaimed: 0,
        })
    }

    /// Posts a request, and polls it until it has ended.
    #[inline]
    fn run(&self, request: &XferRequest) -> Result<()> {
        if self.agent.post_xfer_req(request, None)? {
            let has_ended = |status: &Result<_, _>| !matches!(status, Ok(nixl_sys::XferStatus::InProgress));
            poll_until(|| Some(self.agent.get_xfer_status(request)).filter(has_ended))??;
        }
        Ok(())
    }

    #[inline]
    fn notify(&mut self) -> Result<()> {
        Ok(self.agent.send_notification(&self.remote, b"ping", None)?)
    }

    /// Serves the other side until a notification comes.
    #[inline]
    fn await_notification(&mut self) -> Result<()> {
        if self.unclaimed == 0 {
            poll_until(|| {
                let polled = self.agent.get_notifications(&mut self.notifications, None);
                Some(polled.and_then(|()| self.notifications.is_empty()))
                    .filter(|is_empty| !matches!(is_empty, Ok(true)))
            })??;
            self.unclaimed = self.notifications.take_notifs()?.values().map(Vec::len).sum();
        }
        self.unclaimed -= 1;
        Ok(())
    }
}

fn create_read(
    agent: &Agent,
    memory: &Memory,
    far_address: usize,
    remote: &str,
    options: Option<&OptArgs>,
) -> Result<XferRequest> {
    let list = |address| {
        let mut list = XferDescList::new(memory.mem_type())?;
        list.add_desc(address, memory.len, memory.device_id());
        anyhow::Ok(list)
    };
    Ok(agent.create_xfer_req(XferOp::Read, &list(memory.address)?, &list(far_address)?, remote, options)?)
}

/// The floor of a get: the calls with which the relay reads, and nothing else. It posts a prepared READ that has no
/// notification, and polls it. The owner's word before and the reader's notification afterwards are not timed.
pub(super) struct BareRead {
    nixl: BareNixl,
    control: Control,
}

impl BareRead {
    /// The payload must outlive the result.
    pub(super) fn new(pair: &Pair<'_>, device: Device, payload: &Payload) -> Result<Self> {
        Ok(Self { nixl: BareNixl::new(pair, device, payload)?, control: Control::new(pair)? })
    }
}

impl Fetcher for BareRead {
    fn serve(&mut self, _: &mut Payload) -> Result<()> {
        self.control.tell(b"go")?;
        self.nixl.await_notification()
    }

    fn fetch(&mut self, _: &mut Payload) -> Result<Duration> {
        let nixl = &mut self.nixl;
        self.control.hear(&mut [0; 2])?;
        let start = Instant::now();
        nixl.run(&nixl.read)?;
        let time = start.elapsed();
        nixl.notify().map(|()| time)
    }
}

/// A word over the control plane, the READ, and its notification.
impl Carrier for (Control, BareNixl) {
    fn send(&mut self, _: &mut Payload) -> Result<()> {
        self.0.tell(b"go")?;
        self.1.await_notification()
    }

    fn recv(&mut self, _: &mut Payload) -> Result<()> {
        self.0.hear(&mut [0; 2])?;
        self.1.run(&self.1.notifying_read)
    }
}

/// A notification, and one back.
pub(super) struct Ping(pub(super) BareNixl);

impl Fetcher for Ping {
    fn serve(&mut self, _: &mut Payload) -> Result<()> {
        self.0.await_notification()?;
        self.0.notify()
    }

    fn fetch(&mut self, _: &mut Payload) -> Result<Duration> {
        let start = Instant::now();
        self.0.notify()?;
        self.0.await_notification().map(|()| start.elapsed())
    }

    fn moves_bytes(&self) -> bool {
        false
    }
}
