//! Tickets: parcels for whoever is handed their name. Reservations are here too, since they wait for
//! credit in turn with puts.

pub(crate) mod receiver;
pub(crate) mod sender;
