//! The ClassAd language, in which HTCondor describes jobs, slots and daemons, and writes its policies.
//!
//! An [`Ad`] is a set of attributes, each a [`Name`] with an [`Expr`]. An expression evaluates to a [`Value`] in an
//! [`EvalContext`], which says which ads `MY` and `TARGET` stand for, and what time it is. The crate does no I/O.
//!
//! ```
//! use eyrie_classad::{Ad, EvalContext, Name};
//!
//! let job = Ad::builder().set_text("Requirements", "TARGET.Memory >= 2048").build();
//! let slot = Ad::builder().set("Memory", 4096).build();
//! let context = EvalContext::new(0).my(&job).target(&slot);
//! assert!(context.attribute(&Name::new("Requirements")).is_true());
//! ```
//!
//! The modules, in the order in which to read them:
//!
//! | Module | What it holds |
//! |---|---|
//! | `expr`, `value` | The expression tree, and the values that it evaluates to |
//! | `syntax` | The lexer, parser and printer, for old and new ClassAd syntax |
//! | `eval` | The evaluator: how a name finds its attribute, and what an evaluation may cost |
//! | `operator`, `functions` | The operators, and the built-in functions |
//! | `ad` | How ads are stored, edited and archived, and how private attributes are kept apart |
//! | `name`, `intern` | Attribute names, and the table that keeps one copy of each name and long value |
//! | `number`, `time`, `bytes` | Numbers, times and strings that are not UTF-8, as HTCondor reads and prints them |
//! | `json` | Values in the form of `condor_status -json` |
//! | `user_tables` | The map files and user directory behind `userMap` and `userHome` |
//! | `limits` | The bounds on stack, time and memory that hold for any input |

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
