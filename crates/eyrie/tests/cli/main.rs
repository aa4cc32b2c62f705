//! The `eyrie` program, run as a user runs it.

mod config;
mod eval;
mod pool;
