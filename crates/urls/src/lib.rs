//! The protocol of HTCondor's file transfer plugins, and a plugin for HTTP.
//!
//! A plugin reads a file of ads, one for each [`PluginRequest`], and writes a file of ads, one for each [`PluginReport`].

mod ads;
pub mod http;
mod redact;

pub use ads::{PluginReport, PluginRequest, PluginVerdict, judge_reports};
pub use redact::{redact, without_secrets};
