//! The process's one record of the workers that it refused or lost.

use std::net::SocketAddr;

use eyrie_host::HostLocal;
use eyrie_incidents::{Cause, Incident, IncidentLog};
use eyrie_security::{AccessDenied, SecurityError};
use parking_lot::{Mutex, MutexGuard};

/// Locks the record, which `eyrie why` reads.
pub fn logbook() -> MutexGuard<'static, IncidentLog> {
    static INCIDENT_LOG: HostLocal<Mutex<IncidentLog>> = HostLocal::new(Mutex::default);
    INCIDENT_LOG.lock()
}

pub(crate) fn note_refusal(from: SocketAddr, host: Option<&str>, why: &SecurityError) {
    let cause = match why {
        SecurityError::Authentication(_) => Cause::Authentication,
        SecurityError::Policy(_)
        | SecurityError::Denied { why: AccessDenied::Weak { .. } | AccessDenied::Misconfigured(_), .. } => {
            Cause::SecurityPolicy
        }
        SecurityError::Denied { .. } => Cause::Authorization,
        SecurityError::NoTurn => Cause::Overload,
        _ => Cause::Handshake,
    };
    note(cause, from, host, &why.to_string());
}

pub(crate) fn note_no_descriptor(from: SocketAddr) {
    note(Cause::Overload, from, None, "there was no descriptor to spare for a lasting connection");
}

fn note(cause: Cause, from: SocketAddr, host: Option<&str>, detail: &str) {
    logbook()
        .note(Incident { cause, address: Some(from.ip().to_canonical()), host, site: None, detail }, eyrie_host::now());
}
