//! What a handler knows of its request's connection.

use std::net::SocketAddr;

use tokio::sync::Notify;

/// One connection, which carries one request.
pub(crate) struct HttpConnection {
    pub(crate) from: SocketAddr,
    /// Each notification gives it more time.
    pub(crate) progress: Notify,
}
