//! The ClassAd language, and the ad itself. No I/O.

mod intern;
mod name;

pub use name::Name;
