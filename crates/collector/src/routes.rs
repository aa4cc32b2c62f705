//! Gives each command to its handler.

use std::sync::Arc;

use eyrie_wire::Command;

use crate::Collector;
use crate::commands::{self, ANY_ADVERTISER, CommandAction, READ};

pub(crate) fn add(collector: &Arc<Collector>) {
    let daemon = &collector.daemon;
    for (command, levels) in commands::all() {
        let this = collector.clone();
        match CommandAction::of(command) {
            Some(CommandAction::Query(kind)) => {
                daemon.route(&[command], levels, move |request| this.clone().serve_query(request, kind.clone()));
            }
            Some(CommandAction::Invalidate(kind)) => {
                daemon.route(&[command], levels, move |request| this.clone().serve_invalidation(request, kind.clone()));
            }
            _ => daemon.route(&[command], levels, move |request| this.clone().serve_update(request)),
        }
    }
    let this = collector.clone();
    daemon.route(&[Command::EYRIE_FORWARD], ANY_ADVERTISER, move |request| this.clone().serve_child(request));
    let this = collector.clone();
    daemon.route(&[Command::EYRIE_WHY_WORKER], READ, move |request| this.clone().serve_why(request));
}
