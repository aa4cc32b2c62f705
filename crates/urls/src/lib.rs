//! The protocol of HTCondor's file transfer plugins, and a plugin for HTTP.
//!
//! A plugin reads a file of ads, one for each [`Transfer`], and writes a file of ads, one for each [`Report`].

mod ads;
pub mod http;
mod redact;

pub use ads::{Report, Transfer, Verdict, judge};
pub use redact::{redact, without_secrets};
