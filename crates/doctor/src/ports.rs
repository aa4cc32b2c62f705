//! Whether the daemons could listen where the config says. A port that is in use passes, since they may be running.

use std::io::ErrorKind;
use std::net::TcpListener;

use eyrie_config::Severity::Error;
use eyrie_config::{Config, ConfigFinding};
use eyrie_daemon::CommandPort;
use eyrie_master::MasterPlan;

const HTTP: &str = "EYRIE_HTTP_ADDRESS";
/// Only ports below this can need a privilege. No other is tried, lest a daemon that is starting find it taken.
const FIRST_ORDINARY_PORT: u16 = 1024;

pub(crate) fn review(plan: &MasterPlan, master: &Config) -> Vec<ConfigFinding> {
    let error =
        |knob: &str, message: String| master.finding((Error, "listen"), knob, message, format!("Change {knob}."));
    let mut findings = Vec::new();
    let mut ports = plan.fixed_ports();
    match CommandPort::bind(&plan.network, 0, false) {
        Err(why) => {
            findings.push(error("NETWORK_INTERFACE", format!("No daemon can listen there: {}.", why.cause)));
        }
        Ok(_) => {
            for (knob, port) in ports.iter().filter(|(_, port)| *port < FIRST_ORDINARY_PORT) {
                let refusal = CommandPort::bind(&plan.network, *port, false).err();
                if refusal.is_some_and(|why| why.cause.kind() == ErrorKind::PermissionDenied) {
                    findings.push(error(knob, format!("This user may not listen on port {port}.")));
                }
            }
        }
    }
    if let Some(address) = plan.web.as_ref().map(|(settings, _)| settings.address) {
        let port = if address.port() < FIRST_ORDINARY_PORT { address.port() } else { 0 };
        let refusal = TcpListener::bind((address.ip(), port)).err().filter(|why| why.kind() != ErrorKind::AddrInUse);
        findings.extend(refusal.map(|why| error(HTTP, format!("The dashboard cannot listen on {address}: {why}."))));
        // A daemon that listens on one address leaves the same port free on the others.
        let binds_all = master.boolean("BIND_ALL_INTERFACES").unwrap_or(true);
        let is_daemons_address = plan.network.address(0).host() == address.ip().to_string();
        if address.port() != 0 && (binds_all || is_daemons_address || address.ip().is_unspecified()) {
            ports.push((HTTP.into(), address.port()));
        }
    }
    for (index, (knob, port)) in ports.iter().enumerate() {
        if ports[..index].iter().any(|(_, earlier)| earlier == port) {
            findings.push(error(knob, format!("Two daemons would listen on port {port}.")));
        }
    }
    findings
}
