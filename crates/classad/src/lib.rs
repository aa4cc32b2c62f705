//! The ClassAd language, and the ad itself. No I/O.

mod ad;
mod bytes;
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
mod user_tables;
mod value;

pub use ad::{Ad, AdBuilder, AdError, Attribute, MAX_ATTRIBUTES, Secrets, is_private, peek_line, split_line};
pub use ad::{ArchiveReader, ArchiveWriter, AttributePicker};
pub use bytes::{bytes_from_text, may_hold_stray_bytes, os_from_text, path_from_text, text_from_bytes, text_from_os};
pub use eval::{Binding, EvalContext, EvalScope};
pub use expr::{Expr, ReferenceScope};
pub use name::Name;
pub use syntax::SyntaxError;
pub use time::AbsTime;
pub use user_tables::{UserTables, install_user_tables};
pub use value::{ListValue, NestedAd, Value};
