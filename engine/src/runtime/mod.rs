//! What runs the services: a lane's core, the two ways to drive it, and the control thread.

mod control;
mod core;
mod driver;
mod services;
mod worker;

pub(crate) use self::core::{Core, CoreHandles, CoreSettings};
pub(crate) use control::ControlThread;
pub(crate) use driver::Driver;
pub(crate) use worker::Worker;
