//! The `eyrie` program, run as a user runs it.

mod bench;
mod condor_master;
mod config;
mod doctor;
mod eval;
mod harness;
mod http;
mod jobs;
mod pool;
mod status;
mod submit;
mod whole_pool;
mod workers;
