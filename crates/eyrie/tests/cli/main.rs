//! The `eyrie` program, run as a user runs it.

mod bench;
mod config;
mod eval;
mod pool;
