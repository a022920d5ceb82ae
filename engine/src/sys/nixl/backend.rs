//! Giving an agent its backend.

use std::ffi::CString;

use super::capi::{self, Handle, Owned};
use super::obstacles::{lack_of_descriptors, missing_devices, unusable_shared_memory};
use super::parameters::Parameters;
use super::ucx::{UcxSettings, apply_patch, is_ucx};
use crate::error::{Error, ErrorKind, Result};

/// # Safety
/// `agent` must be a live agent that no other thread is using.
pub(super) unsafe fn create(agent: Handle, backend: &str, given: &[(String, String)], has_gpu: bool) -> Result<()> {
    let backend = backend.to_ascii_uppercase();
    let (name, mut kinds) = (c_string(&backend)?, std::ptr::null_mut());
    // SAFETY: the agent is live, and each object is destroyed by the function that goes with it. This loads the plug-in.
    let params = unsafe {
        let defaults = |out| capi::get_plugin_params(agent, name.as_ptr(), &mut kinds, out);
        Owned::create(defaults, capi::destroy_params).inspect(|_| _ = capi::destroy_mem_list(kinds))
    }
    .ok_or_else(|| not_installed(&backend))?;

    let (mut given, mut settings) = (given.to_vec(), UcxSettings::default());
    if is_ucx(&backend) {
        avoid_unusable_shared_memory(&mut given);
        if has_gpu && UcxSettings::new(&given).get("CUDA_COPY_REG_WHOLE_ALLOC").is_none() {
            // With it, some releases cut a registration of many mappings down to the first.
            given.push(("UCX_CUDA_COPY_REG_WHOLE_ALLOC".into(), "off".into()));
        }
        settings = UcxSettings::new(&given);
        apply_patch(&settings);
    } else {
        tracing::warn!(
            "spinlane is proven on NIXL's UCX backend alone; on {backend}, a dead peer may block all traffic over NIXL"
        );
    }
    let Parameters { passed, warnings } = Parameters::check(&backend, &given, &settings, || listed_by(&backend))?;
    let missing_devices = missing_devices(&settings);
    warnings.iter().chain(&missing_devices).for_each(|warning| tracing::warn!("{warning}"));
    // SAFETY: as above. The agent keeps the backend, and only our handle on it is destroyed.
    let created = unsafe {
        for (key, value) in passed {
            capi::params_add(params.raw, c_string(&key)?.as_ptr(), c_string(&value)?.as_ptr());
        }
        Owned::create(|out| capi::create_backend(agent, name.as_ptr(), params.raw, out), capi::destroy_backend)
    };
    if created.is_some() {
        return Ok(());
    }
    let shared_memory = || unusable_shared_memory(&settings).filter(|_| is_ucx(&backend));
    let cause = lack_of_descriptors()
        .or_else(|| shared_memory().map(|cause| format!("{cause}; leave posix, sm and shm out of UCX_TLS")))
        .or(missing_devices)
        .unwrap_or("it wrote the cause to standard error; check them, and any UCX_ variables".into());
    let text = format!("NIXL cannot start its {backend} backend with the parameters {given:?}: {cause}");
    Err(Error::new(ErrorKind::Unavailable, text))
}

/// Peers on this host do without UCX's shared memory, so it goes unless the caller has chosen the transports.
fn avoid_unusable_shared_memory(parameters: &mut Vec<(String, String)>) {
    let settings = UcxSettings::new(parameters);
    if settings.get("TLS").is_none()
        && let Some(cause) = unusable_shared_memory(&settings)
    {
        tracing::warn!("{cause}, so it runs without its posix transport");
        parameters.push(("UCX_TLS".into(), "^posix".into()));
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("the NIXL setting {text:?} has a zero byte")))
}

/// An agent without a backend, to ask about plug-ins. The bindings cannot be given one of ours.
fn inquirer() -> Option<nixl_sys::Agent> {
    let config = nixl_sys::AgentConfig { enable_prog_thread: false, ..Default::default() };
    nixl_sys::Agent::new_configured("spinlane-inquirer", &config).ok()
}

fn listed_by(backend: &str) -> Vec<String> {
    let listed = inquirer().and_then(|agent| agent.get_plugin_params(backend).ok());
    let names = listed.iter().flat_map(|(_, params)| params.iter().into_iter().flatten().flatten());
    names.map(|(name, _)| name.into()).collect()
}

#[cold]
fn not_installed(backend: &str) -> Error {
    let plugins = inquirer().and_then(|agent| agent.get_available_plugins().ok());
    let installed: Vec<_> = plugins.iter().flat_map(|plugins| plugins.iter().flatten()).collect();
    let cause = lack_of_descriptors().unwrap_or_else(|| match installed.contains(&backend) {
        true => "its plug-in is there, but lacks a library; NIXL wrote which to standard error".into(),
        false => format!("those installed are: {}", installed.join(", ")),
    });
    Error::new(ErrorKind::Unavailable, format!("NIXL cannot load a backend named {backend:?}; {cause}"))
}
