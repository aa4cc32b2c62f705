//! What `eyrie glidein` needs to run a startd on a borrowed machine, with no config file and no root.
//!
//! A [`GlideinConfig`] is made from the user's options, the `size` of the batch job around it, and the best `isolation`
//! that the machine allows. That config and the [`GlideinToken`] are only in the process's memory.

mod addresses;
mod config;
mod isolation;
mod size;
mod token;
mod work_folder;

pub use addresses::{AddressList, BadAddressList};
pub use config::{GlideinConfig, GlideinConfigError, GlideinSpec};
pub use isolation::NoIsolation;
pub use token::GlideinToken;
pub use work_folder::TempWorkFolder;
