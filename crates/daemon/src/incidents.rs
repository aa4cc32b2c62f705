//! The process's one record of the workers that it refused or lost.

use std::net::SocketAddr;

use eyrie_host::HostLocal;
use eyrie_incidents::{Incident, IncidentCause, IncidentLog};
use eyrie_security::{AccessDenied, SecurityError};
use parking_lot::{Mutex, MutexGuard};

/// Locks the record, which `eyrie why` reads.
pub fn incident_log() -> MutexGuard<'static, IncidentLog> {
    static INCIDENT_LOG: HostLocal<Mutex<IncidentLog>> = HostLocal::new(Mutex::default);
    INCIDENT_LOG.lock()
}

pub(crate) fn note_refusal(from: SocketAddr, host: Option<&str>, why: &SecurityError) {
    let cause = match why {
        SecurityError::Authentication(_) => IncidentCause::Authentication,
        SecurityError::Policy(_)
        | SecurityError::Denied { why: AccessDenied::Weak { .. } | AccessDenied::Misconfigured(_), .. } => {
            IncidentCause::SecurityPolicy
        }
        SecurityError::Denied { .. } => IncidentCause::Authorization,
        SecurityError::TooManyHandshakes => IncidentCause::Overload,
        _ => IncidentCause::Handshake,
    };
    note(cause, from, host, &why.to_string());
}

pub(crate) fn note_no_descriptor(from: SocketAddr) {
    note(IncidentCause::Overload, from, None, "there was no descriptor to spare for a lasting connection");
}

fn note(cause: IncidentCause, from: SocketAddr, host: Option<&str>, detail: &str) {
    incident_log()
        .note(Incident { cause, address: Some(from.ip().to_canonical()), host, site: None, detail }, eyrie_host::now());
}
