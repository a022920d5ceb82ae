//! An endpoint: how it is opened, and how its core puts the forms and the transports together.

mod address_links;
pub(crate) mod config;
pub(crate) mod core;
pub(crate) mod dialer;
pub(crate) mod forms;
pub(crate) mod front;
pub(crate) mod inbox;
