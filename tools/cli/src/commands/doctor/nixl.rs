//! Whether the relay can reach other hosts.

use std::time::Duration;

use anyhow::{Result, ensure};
use spinlane::diagnosis::UcxPatch;
use spinlane::{EndpointConfig, Engine, LaneConfig, Options};
use spinlane_bench::harness::local_nixl;

use super::Finding;
use crate::transfer::TOKEN_VARIABLE;
use crate::unique_name;

pub(super) fn nixl() -> Finding {
    let library = match spinlane::nixl_library() {
        Ok(library) => library,
        Err(error) => return Finding::from_error(&error, "`pip install nixl`"),
    };
    match try_loopback() {
        Ok(()) => Finding::present(format!("a test message crossed {}, over loopback", library.display())),
        Err(error) => Finding::lacking(
            format!("{} loads, but no test message crossed it: {error:#}", library.display()),
            "check SPINLANE_TOKEN and the UCX_ variables, that NIXL has its UCX plug-in, and that the loopback device is up",
        ),
    }
}

/// It has a finding only after [`nixl`] has opened an endpoint.
pub(super) fn ucx_patch() -> Option<Finding> {
    let UcxPatch { version, is_applied, is_checked } = spinlane::diagnosis::ucx_patch()?;
    let applied = format!("UCX {version} calls spinlane's wrappers for the TCP sockets of spinlane's endpoints");
    Some(match (is_applied, is_checked) {
        (true, true) => Finding::present(format!("{applied}; SPINLANE_PATCH_UCX=0 turns that off")),
        (true, false) => Finding::lacking(
            format!("{applied}, which were not tested with that version"),
            "run `pip install nixl==1.5.2`, or turn them off with SPINLANE_PATCH_UCX=0",
        ),
        (false, _) => Finding::lacking(
            format!("UCX {version} is not patched, so over TCP a peer that dies in a read may abort this process"),
            "unset SPINLANE_PATCH_UCX, and use a NIXL that links UCX as a shared library",
        ),
    })
}

fn try_loopback() -> Result<()> {
    const MESSAGE: &[u8] = b"spinlane doctor";
    let (engine, options) = (Engine::new()?, Options::new().timeout(Duration::from_secs(10)));
    // The environment's token is used, so that one which the engine refuses shows here.
    let mut nixl = local_nixl();
    if std::env::var_os(TOKEN_VARIABLE).is_none() {
        nixl = nixl.token(unique_name());
    }
    let config = EndpointConfig::new().pool_bytes(4096).nixl(nixl);
    // The owner confirms the read while this thread waits for it.
    let (mut writer, mut reader) = (engine.lane(&LaneConfig::new().worker())?, engine.lane(&LaneConfig::new())?);
    let (inbox, outbox) = (reader.open(&config)?, writer.open(&config.address("nixl://127.0.0.1:0"))?);
    let ticket = writer.put_blocking(outbox, MESSAGE, &options)?;
    let mut received = [0; MESSAGE.len()];
    reader.get_blocking(inbox, &ticket, &mut received, &options)?;
    ensure!(received == MESSAGE, "it arrived with wrong bytes");
    Ok(())
}
