//! The tensors that endpoints have registered, which must outlive those registrations.

use std::ops::Range;

use spinlane::{Device, Endpoint};

use crate::view::KeepAlive;

struct Registration {
    endpoint: Endpoint,
    device: Device,
    addresses: Range<usize>,
    keep: KeepAlive,
}

#[derive(Default)]
pub(crate) struct Registrations(Vec<Registration>);

impl Registrations {
    /// Keeps the memory, or returns `keep` if an earlier registration already keeps all of it.
    pub(crate) fn add(
        &mut self,
        endpoint: Endpoint,
        device: Device,
        addresses: Range<usize>,
        keep: KeepAlive,
    ) -> Option<KeepAlive> {
        let covers = |earlier: &Registration| {
            let Range { start, end } = earlier.addresses;
            (earlier.endpoint, earlier.device) == (endpoint, device) && start <= addresses.start && addresses.end <= end
        };
        if addresses.is_empty() || self.0.iter().any(covers) {
            return Some(keep);
        }
        self.0.push(Registration { endpoint, device, addresses, keep });
        None
    }

    /// Lets go of what an endpoint had within addresses that it has unregistered.
    pub(crate) fn remove_within(
        &mut self,
        endpoint: Endpoint,
        addresses: Range<usize>,
    ) -> impl Iterator<Item = KeepAlive> {
        let is_within = move |registration: &mut Registration| {
            let Range { start, end } = registration.addresses;
            registration.endpoint == endpoint && addresses.start <= start && end <= addresses.end
        };
        self.0.extract_if(.., is_within).map(|unregistered| unregistered.keep)
    }

    /// Lets go of what the closed endpoints had.
    pub(crate) fn remove(&mut self, is_closed: impl Fn(Endpoint) -> bool) -> impl Iterator<Item = KeepAlive> {
        self.0.extract_if(.., move |registration| is_closed(registration.endpoint)).map(|closed| closed.keep)
    }
}
