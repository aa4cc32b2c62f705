//! Authentication, security sessions and authorization, as HTCondor does them. What Eyrie cannot check, it refuses.
//!
//! Every command starts in the same way. The two ends *negotiate* whether to authenticate, encrypt and check
//! integrity. They try their common *authentication methods* until one names the client. The server then *authorizes*
//! that name at the command's level. Both keep the result as a *security session*, which a later connection resumes.
//! Read [`Security::accept`] for the server's side of this, and [`Security::start`] for the client's.
//!
//! Each module imports only those in its own row and in the rows below it.
//!
//! | Subject | Modules |
//! |---|---|
//! | The start of a command | `server`, `client`, `handshake_limiter` |
//! | Other calls on [`Security`] | `authorize`, `bearer`, `claim_sessions`, `saved`, `token_commands` |
//! | The state of one daemon | `security`, `family`, `token_requests`, `token_grant`, `claim_id`, `session` |
//! | Authentication methods | `authenticate` (a file for each method), `scitoken` |
//! | Knobs, and what `eyrie doctor` says of them | `settings`, `review`, `user_tables` |
//! | What the knobs describe | `policy`, `access_list`, `map_file`, `idtoken`, `keyring`, `tls`, `bootstrap` |
//! | Plain data | `peer`, `token_claims`, `method`, `endpoint`, `command_table`, `security_ad` |
//! | Foundations | `crypto`, `host_names`, `key_reader`, `shared`, `error`, `level` |

mod access_list;
mod authenticate;
mod authorize;
mod bearer;
mod bootstrap;
mod claim_id;
mod claim_sessions;
mod client;
mod command_table;
mod crypto;
mod endpoint;
mod error;
mod family;
mod handshake_limiter;
mod host_names;
mod idtoken;
mod key_reader;
mod keyring;
mod level;
mod map_file;
mod method;
mod peer;
mod policy;
mod review;
mod saved;
mod scitoken;
mod security;
mod security_ad;
mod server;
mod session;
mod settings;
mod shared;
#[cfg(test)]
mod tests;
mod tls;
mod token_claims;
mod token_commands;
mod token_grant;
mod token_requests;
mod user_tables;

pub use bearer::BearerError;
pub use claim_id::ClaimId;
pub use claim_sessions::{EXECUTE_SIDE_USER, negotiators_pool};
pub use command_table::CommandTable;
pub use crypto::new_secret;
pub use endpoint::{DialTarget, LocalEndpoint};
pub use error::{AccessDenied, PolicyMismatch, SecurityError};
pub use family::{new_family_session, shared_port_cookie};
pub use idtoken::TokenSpec;
pub use key_reader::{KeyReadError, KeyReader, OwnRightsReader, install_key_reader};
pub use keyring::create_key;
pub use level::AccessLevel;
pub use map_file::UserMap;
pub use peer::Peer;
pub use saved::SavedSessions;
pub use security::Security;
pub use server::AuthorizedCommand;
pub use settings::{HeldTokenError, SecuritySettings};
pub use token_claims::TokenError;
pub use user_tables::DaemonUserTables;
