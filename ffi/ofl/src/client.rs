//! The functions of `ofl_client`.

use std::cell::UnsafeCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use spinlane::bindings::{CpuMask, Lineage};

use crate::background::BackgroundSender;
use crate::config::ofl_client_config;
use crate::failure::{EBROKEN, EINVAL, Failure, OK, Result, create, destroy, guard, write_output};
use crate::tickets::{Submission, TicketClient, ofl_result, ofl_seg};

const ERROR_TEXT_BYTES: usize = 512;

pub struct ofl_client {
    /// Fields drop in their order, so its thread ends before the lane does.
    sender: OnceLock<BackgroundSender>,
    /// Only the background sender ever contends for the lock.
    tickets: Arc<Mutex<TicketClient>>,
    /// For the background sender, which may be started by a thread that has been pinned since.
    cores: CpuMask,
    description: CString,
    error: UnsafeCell<[c_char; ERROR_TEXT_BYTES]>,
    lineage: Lineage,
}

impl ofl_client {
    /// A panic poisons the lock, so that the client stays broken.
    #[inline]
    fn run<T>(&self, body: impl FnOnce(&mut TicketClient) -> Result<T>) -> Result<T> {
        if self.lineage.is_inherited() {
            return Err(Failure::Fixed(EBROKEN, "the client was inherited through fork; connect anew in the child"));
        }
        let poisoned = |_| Failure::Fixed(EBROKEN, "the client had an internal fault, and can only be closed");
        guard(|| body(&mut *self.tickets.lock().map_err(poisoned)?))
    }

    /// Has the background sender finish what is unsent when a function returns.
    #[inline]
    fn leave_nothing_unsent(&self, tickets: &TicketClient) {
        if tickets.has_unsent_requests() {
            // With no thread to be had, the rest goes out at the next wait.
            if self.sender.get().is_none() {
                let _ = BackgroundSender::start(self.tickets.clone(), self.cores).map(|sender| self.sender.set(sender));
            }
            self.sender.get().into_iter().for_each(BackgroundSender::wake);
        }
    }
}

/// Runs the body of a function, and keeps the text of its failure.
///
/// # Safety
/// `client` is null, or a client that no other thread is using.
#[inline]
unsafe fn with_client<T>(
    client: *const ofl_client,
    body: impl FnOnce(&ofl_client, &mut TicketClient) -> Result<T>,
) -> std::result::Result<T, c_int> {
    // SAFETY: the caller vouches for the client, and so has its error text to itself.
    unsafe {
        let client = client.as_ref().ok_or(EINVAL)?;
        client
            .run(|tickets| body(client, tickets))
            .map_err(|failure| failure.report(client.error.get().cast(), ERROR_TEXT_BYTES))
    }
}

/// Hands a result to C, and fails if its status is negative.
///
/// # Safety
/// `output` is null or can be written.
#[inline]
unsafe fn write_result(result: ofl_result, output: *mut ofl_result) -> Result<()> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { write_output(output, result) };
    if result.status < 0 { Err(Failure::Remote(result.status)) } else { Ok(()) }
}

fn duration(timeout_ns: i64) -> Duration {
    Duration::from_nanos(timeout_ns.max(0) as u64)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_connect(
    config: *const ofl_client_config,
    err: *mut c_char,
    errlen: usize,
) -> *mut ofl_client {
    // SAFETY: the header covers the pointers.
    unsafe {
        create(err, errlen, || {
            let given = config.as_ref().ok_or(Failure::invalid("the config is null"))?;
            let (config, description) = given.read()?;
            let tickets = TicketClient::connect(&config, given.connect_timeout())?;
            let granted = tickets.lane.rpc_info(tickets.client)?.granted_inflight;
            Ok(ofl_client {
                sender: OnceLock::new(),
                tickets: Arc::new(Mutex::new(tickets)),
                cores: CpuMask::current(),
                description: CString::new(format!("{description} inflight={granted}")).unwrap_or_default(),
                error: UnsafeCell::new([0; ERROR_TEXT_BYTES]),
                lineage: Lineage::current(),
            })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_reg(
    client: *mut ofl_client,
    addr: *mut c_void,
    len: usize,
    region: *mut u32,
) -> c_int {
    // SAFETY: the header covers the pointers and the memory.
    let registered = unsafe {
        with_client(client, |_, tickets| match region.is_null() {
            true => Err(Failure::invalid("`region` is null")),
            false => tickets.register(addr as usize, len).map(|id| write_output(region, id)),
        })
    };
    registered.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_payload_buf(client: *mut ofl_client, capacity: *mut u32) -> *mut c_void {
    // SAFETY: the header covers the pointers.
    unsafe {
        let (address, len) =
            client.as_ref().and_then(|client| client.run(TicketClient::payload_area).ok()).unwrap_or((0, 0));
        write_output(capacity, len as u32);
        address as *mut c_void
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_call(
    client: *mut ofl_client,
    op: u16,
    generation: u64,
    payload: *const c_void,
    len: u32,
    segs: *const ofl_seg,
    nseg: u32,
    result: *mut ofl_result,
    timeout_ns: i64,
) -> c_int {
    let (given, start) = (Submission { op, generation, payload: payload.cast(), len, segs, nseg }, Instant::now());
    // SAFETY: the header covers the pointers, and the ticket ends or the connection breaks before we return.
    let called = unsafe {
        with_client(client, |_, tickets| {
            let ticket = tickets.submit(&given, true, start)?;
            if timeout_ns <= 0 {
                return Err(tickets.expire(ticket));
            }
            write_result(tickets.wait(ticket, start, duration(timeout_ns))?, result)
        })
    };
    called.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_submit(
    client: *mut ofl_client,
    op: u16,
    generation: u64,
    payload: *const c_void,
    len: u32,
    segs: *const ofl_seg,
    nseg: u32,
) -> i64 {
    let given = Submission { op, generation, payload: payload.cast(), len, segs, nseg };
    // SAFETY: the header covers the pointers.
    let ticket = unsafe {
        with_client(client, |client, tickets| {
            tickets.submit(&given, false, Instant::now()).inspect(|_| client.leave_nothing_unsent(tickets))
        })
    };
    ticket.map_or_else(i64::from, |ticket| ticket as i64)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_wait(
    client: *mut ofl_client,
    ticket: i64,
    result: *mut ofl_result,
    timeout_ns: i64,
) -> c_int {
    // SAFETY: the header covers the pointers.
    let waited = unsafe {
        with_client(client, |_, tickets| {
            write_result(tickets.wait(ticket as u64, Instant::now(), duration(timeout_ns))?, result)
        })
    };
    waited.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_broken(client: *const ofl_client) -> c_int {
    // SAFETY: the header covers the pointer.
    let client = unsafe { client.as_ref() };
    client.and_then(|client| client.run(|tickets| Ok(tickets.is_broken())).ok()).unwrap_or(true).into()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_reconnect(client: *mut ofl_client, err: *mut c_char, errlen: usize) -> c_int {
    // SAFETY: the header covers the pointers.
    let connected = unsafe {
        with_client(client, |client, tickets| {
            tickets.reconnect().inspect_err(|failure| _ = failure.report(err, errlen))?;
            (*client.error.get())[0] = 0;
            Ok(())
        })
    };
    connected.err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_error(client: *const ofl_client) -> *const c_char {
    // SAFETY: the header covers the pointer.
    unsafe { client.as_ref() }.map_or(c"the client is null".as_ptr(), |client| client.error.get().cast())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_describe(client: *const ofl_client) -> *const c_char {
    // SAFETY: the header covers the pointer.
    unsafe { client.as_ref() }.map_or(c"", |client| &client.description).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofl_client_close(client: *mut ofl_client) {
    // SAFETY: the header covers the pointer. In a forked child it is the parent's.
    unsafe {
        if client.as_ref().is_some_and(|client| !client.lineage.is_inherited()) {
            destroy(client);
        }
    }
}
