//! Finding a pool's daemons, and asking them: for the command line, the dashboard and the benchmarks.

pub mod schedds;
pub mod tool;
pub mod up;
pub mod why;
