//! The `eyrie` program, run as a user runs it.

mod bench;
mod condor_master;
mod config;
mod doctor;
mod eval;
mod http;
mod jobs;
mod pool;
mod rig;
mod status;
mod submit;
mod whole_pool;
mod workers;
