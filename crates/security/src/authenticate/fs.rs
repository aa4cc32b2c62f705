//! FS: a client on the same host proves who it is by making a directory that the server names.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use eyrie_wire::Stream;
use nix::unistd::{Uid, User};

use crate::authenticate::context::{Authenticator, MethodOutcome, ServerToAuthenticate};
use crate::crypto::random_hex;
use crate::endpoint::LocalEndpoint;
use crate::error::SecurityError;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::settings::methods::FsSettings;

/// Why FS failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum FsError {
    #[error("the client could not make the directory")]
    NotMade,
    #[error("the client dialled another address than this daemon's")]
    DialledAnotherAddress,
    #[error("the client is not on this host, or has another /tmp")]
    ClientIsElsewhere,
    #[error("{} is not a new directory with mode 0700", .0.display())]
    NotNewAndPrivate(PathBuf),
    #[error("user id {0} has no name")]
    UnknownUid(u32),
    /// The thread that was looking at the directory did not finish.
    #[error("{0}")]
    Interrupted(String),
    #[error("FS is not used through a broker's relay")]
    Relayed,
    #[error("cannot make {path}: {cause}")]
    CannotMake { path: String, cause: std::io::Error },
    #[error("the server named a directory that is meant for another server")]
    MeantForAnotherServer,
    #[error("the server is not on this host")]
    ServerIsElsewhere,
}

pub(super) async fn serve(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    local: &LocalEndpoint<'_>,
) -> Result<MethodOutcome<FsError>, SecurityError> {
    let settings = authenticator.settings;
    // The last `_` invites the client to add the address that it dialled, so that nobody can relay the challenge.
    let name = format!("FS_{}_{}_{}_", local.socket.ip(), local.socket.port(), random_hex::<12>()?);
    let path = settings.fs.folder.join(name).to_string_lossy().into_owned();
    stream.send(stream.message().string(&path)).await?;

    let mut answer = stream.receive().await?;
    let made = answer.int()? == 0;
    let dialled = if answer.is_finished() { String::new() } else { answer.string()? };
    let owner = if !made {
        Err(FsError::NotMade)
    } else if !dialled.is_empty() && !is_local_endpoint(&dialled, local) {
        Err(FsError::DialledAnotherAddress)
    } else {
        eyrie_host::spawn_blocking(move || owner(Path::new(&(path + &dialled))))
            .await
            .unwrap_or_else(|error| Err(FsError::Interrupted(error.to_string())))
    };
    stream.send(stream.message().int(if owner.is_ok() { 0 } else { -1 })).await?;
    Ok(owner.map(|owner| {
        let name = match &settings.fs.root_is {
            Some(condor) if owner.uid.is_root() => condor,
            _ => &owner.name,
        };
        let mapped = settings.map.user(AuthMethod::Fs, name, &settings.uid_domain);
        PeerIdentity::new(
            mapped.unwrap_or_else(|| format!("{name}@{}", settings.uid_domain)),
            IdentityProof::Method(AuthMethod::Fs),
        )
    }))
}

/// Whether the address that the client says it dialled is this daemon's.
fn is_local_endpoint(dialled: &str, local: &LocalEndpoint) -> bool {
    let (socket, sock) = dialled.split_once("?sock=").map_or((dialled, None), |(socket, sock)| (socket, Some(sock)));
    let is_ours = |socket: SocketAddr| socket == local.socket || local.address.sockets().contains(&socket);
    !dialled.contains('/') && socket.parse().is_ok_and(is_ours) && (sock.is_none() || sock == local.sock)
}

/// The user who made the directory, if it is new and closed to all others.
fn owner(path: &Path) -> Result<User, FsError> {
    let made = path.symlink_metadata().map_err(|_| FsError::ClientIsElsewhere)?;
    if !made.is_dir() || made.mode() & 0o7777 != 0o700 || made.nlink() > 2 {
        return Err(FsError::NotNewAndPrivate(path.into()));
    }
    User::from_uid(Uid::from_raw(made.uid())).ok().flatten().ok_or(FsError::UnknownUid(made.uid()))
}

pub(super) async fn request(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    server: &ServerToAuthenticate<'_>,
) -> Result<MethodOutcome<FsError>, SecurityError> {
    let path = stream.receive().await?.string()?;
    let sock = server.address.sock().map(|sock| format!("?sock={sock}")).unwrap_or_default();
    let dialled = if path.ends_with('_') { format!("{}{sock}", server.socket) } else { String::new() };
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_for_us =
        !dialled.is_empty() || name.starts_with(&format!("FS_{}_{}_", server.socket.ip(), server.socket.port()));
    let is_old =
        name.matches('_').count() == 1 && authenticator.settings.fs.takes_unbound_challenge_from(server.socket.ip());

    // Through a relay the socket is the broker's, so even a bound challenge could be one that the server passes on.
    let made = if server.is_relayed && authenticator.settings.fs.must_bind != Some(false) {
        Err(FsError::Relayed)
    } else if name.starts_with("FS_") && (is_for_us || is_old) && !sock.contains('/') {
        ChallengeDirectory::create(format!("{path}{dialled}"))
            .map_err(|cause| FsError::CannotMake { path: path.clone(), cause })
    } else {
        Err(FsError::MeantForAnotherServer)
    };
    let mut answer = stream.message();
    answer.int(if made.is_ok() { 0 } else { -1 });
    if !dialled.is_empty() {
        answer.string(&dialled);
    }
    stream.send(&mut answer).await?;
    let accepted = stream.receive().await?.int()? == 0;
    // FS proves nothing about the server.
    Ok(made.and_then(|_| accepted.then(PeerIdentity::unauthenticated).ok_or(FsError::ServerIsElsewhere)))
}

impl FsSettings {
    /// Whether to answer a challenge whose name does not say which server asks. A server elsewhere can only have taken
    /// such a challenge from a daemon of this host, in order to pose as the client there.
    fn takes_unbound_challenge_from(&self, ip: IpAddr) -> bool {
        self.must_bind.map_or_else(|| is_own_address(ip), |must_bind| !must_bind)
    }
}

fn is_own_address(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    ip.is_loopback() || eyrie_host::net::interfaces().iter().any(|(_, own)| *own == ip)
}

/// The directory that a client makes. It is removed however the exchange ends.
struct ChallengeDirectory(String);

impl ChallengeDirectory {
    fn create(path: String) -> std::io::Result<Self> {
        std::fs::DirBuilder::new().mode(0o700).create(&path)?;
        Ok(Self(path))
    }
}

impl Drop for ChallengeDirectory {
    fn drop(&mut self) {
        // An empty directory that stays behind does no harm.
        let _ = std::fs::remove_dir(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unbound_challenge_is_taken_only_from_this_host_unless_the_config_decides() {
        for (must_bind, expected) in [(None, [true, false]), (Some(true), [false; 2]), (Some(false), [true; 2])] {
            let fs = FsSettings { folder: PathBuf::new(), root_is: None, must_bind };
            let servers = [[127, 0, 0, 1], [203, 0, 113, 77]];
            assert_eq!(servers.map(|ip| fs.takes_unbound_challenge_from(ip.into())), expected);
        }
    }
}
