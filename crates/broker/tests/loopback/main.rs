//! A broker on loopback, among bare targets and requesters and among whole daemons.

mod daemons;
mod ids;
mod probes;
mod requests;
mod revocation;
mod rig;
