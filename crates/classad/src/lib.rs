//! The ClassAd language, and the ad itself. No I/O.

mod ad;
mod eval;
mod expr;
mod functions;
mod intern;
mod json;
mod limits;
mod name;
mod number;
mod operator;
mod syntax;
mod time;
mod value;

pub use ad::{Ad, AdBuilder, AdError, Attribute, MAX_ATTRIBUTES, Secrets, is_private, peek_line, split_line};
pub use ad::{ArchiveReader, ArchiveWriter, Picker};
pub use eval::{Binding, Context, Scope};
pub use expr::{Expr, Side};
pub use name::Name;
pub use syntax::SyntaxError;
pub use time::AbsTime;
pub use value::{List, Record, Value};
