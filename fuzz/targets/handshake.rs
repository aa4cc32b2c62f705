//! A real client and server, and a tamperer between them who changes one packet. No command may then get through.
//!
//! The input is: the method, the direction, the packet's number, two bytes of offset, how many bytes to cut out, and
//! the bytes to put in their place.
#![no_main]

use std::net::SocketAddr;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use eyrie_config::{Config, ConfigSource};
use eyrie_security::{AccessLevel, CommandTable, DialTarget, LocalEndpoint, Security, SecurityError, SecuritySettings};
use eyrie_wire::{Address, Command, Stream};
use openssl::asn1::Asn1Time;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::x509::{X509, X509Name};
use tempfile::TempDir;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

const METHODS: [&str; 4] = ["PASSWORD", "IDTOKENS", "SSL", "CLAIMTOBE, ANONYMOUS"];
const COMMAND: Command = Command::DC_NOP_WRITE;
const STREAM_TIMEOUT: Duration = Duration::from_secs(5);
const NOW: i64 = 1_800_000_000;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    eyrie_security::create_key(&folder.path().join("keys/POOL")).unwrap();
    certify(&folder.path().join("host.pem")).unwrap();
    folder
});
static HOSTS: LazyLock<[Security; 4]> = LazyLock::new(|| METHODS.map(host));

/// Replaces `cut` bytes at `offset` in the packet of this number with `bytes`.
struct PacketEdit<'a> {
    packet: u8,
    offset: usize,
    cut: usize,
    bytes: &'a [u8],
}

struct OneCommand;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[method, direction, packet, high, low, cut], bytes)) = input.split_first_chunk() else { return };
    let edit =
        PacketEdit { packet: packet % 10, offset: u16::from_be_bytes([high, low]).into(), cut: cut.into(), bytes };
    let is_upstream = direction % 2 == 0;
    let host = &HOSTS[usize::from(method) % METHODS.len()];
    // Time leaps ahead whenever both ends wait.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (client, near) = io::duplex(1 << 16);
    let (far, server) = io::duplex(1 << 16);
    let (from_client, to_client) = io::split(near);
    let (from_server, to_server) = io::split(far);
    let (called, served, changed_up, changed_down) = runtime.block_on(async {
        let up = relay(from_client, to_server, is_upstream.then_some(&edit));
        let down = relay(from_server, to_client, (!is_upstream).then_some(&edit));
        tokio::join!(call(host.sibling(), client), serve(host.sibling(), server), up, down)
    });
    assert_eq!(served.is_ok(), !changed_up && !changed_down, "{called:?}, {served:?}");
});

async fn call(security: Security, link: DuplexStream) -> Result<(), SecurityError> {
    let mut stream = Stream::new(link, STREAM_TIMEOUT);
    let address = Address::of(socket(), &[]);
    security
        .start(
            &mut stream,
            &DialTarget { address: &address, socket: socket(), is_relayed: false, reply_to: None },
            COMMAND,
            None,
        )
        .await?;
    Ok(stream.send(stream.message().int(1)).await?)
}

async fn serve(security: Security, link: DuplexStream) -> Result<(), SecurityError> {
    let mut stream = Stream::new(link, STREAM_TIMEOUT);
    let address = Address::of(socket(), &[]);
    let mut first = stream.receive().await?;
    let local = LocalEndpoint { socket: socket(), sock: None, address: &address, is_relayed: false };
    security.accept(&mut stream, (first.command()?, first), socket(), &local, &OneCommand).await?;
    Ok(stream.receive().await.map(drop)?)
}

/// Passes packets on, with the edit applied to one of them. Says whether that changed any byte.
async fn relay(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    edit: Option<&PacketEdit<'_>>,
) -> bool {
    let mut has_changed = false;
    for number in 0.. {
        let packet = async {
            let flag = from.read_u8().await?;
            let mut body = vec![0; from.read_u32().await? as usize];
            from.read_exact(&mut body).await?;
            if let Some(edit) = edit.filter(|edit| edit.packet == number) {
                let start = edit.offset % (body.len() + 1);
                let cut = body.splice(start..body.len().min(start + edit.cut), edit.bytes.iter().copied());
                has_changed = Vec::from_iter(cut) != edit.bytes;
            }
            to.write_all(&[&[flag][..], &(body.len() as u32).to_be_bytes(), &body].concat()).await
        };
        if packet.await.is_err() {
            break;
        }
    }
    // The other end may have hung up already.
    let _ = to.shutdown().await;
    has_changed
}

fn host(methods: &str) -> Security {
    let folder = FOLDER.path().display();
    let files =
        ["SERVER_CAFILE", "CLIENT_CAFILE", "SERVER_CERTFILE", "SERVER_KEYFILE", "CLIENT_CERTFILE", "CLIENT_KEYFILE"];
    let text = files.map(|file| format!("AUTH_SSL_{file} = {folder}/host.pem\n")).concat()
        + &format!(
            "LOCAL_DIR = {folder}
            SEC_PASSWORD_DIRECTORY = {folder}/keys
            SEC_TOKEN_DIRECTORY = {folder}/tokens
            SEC_SYSTEM_KNOWN_HOSTS = {folder}/known_hosts
            SSL_SKIP_HOST_CHECK = true
            SEC_DEFAULT_AUTHENTICATION = REQUIRED
            SEC_DEFAULT_ENCRYPTION = REQUIRED
            SEC_DEFAULT_CRYPTO_METHODS = AES
            SEC_DEFAULT_AUTHENTICATION_METHODS = {methods}
            ALLOW_WRITE = *"
        );
    Security::new(
        SecuritySettings::read(&Config::load(&ConfigSource::text(&text), "COLLECTOR", None).unwrap()).unwrap(),
        || NOW,
    )
}

/// A key, and a certificate that it has signed for itself.
fn certify(path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let key = PKey::ec_gen("P-256")?;
    let mut name = X509Name::builder()?;
    let mut builder = X509::builder()?;
    name.append_entry_by_text("CN", "localhost")?;
    let name = name.build();
    builder.set_subject_name(&name)?;
    builder.set_issuer_name(&name)?;
    builder.set_not_before(&*Asn1Time::from_unix(0)?)?;
    builder.set_not_after(&*Asn1Time::from_unix(2 * NOW)?)?;
    builder.set_pubkey(&key)?;
    builder.sign(&key, MessageDigest::sha256())?;
    Ok(std::fs::write(path, [builder.build().to_pem()?, key.private_key_to_pem_pkcs8()?].concat())?)
}

fn socket() -> SocketAddr {
    ([127, 0, 0, 1], 9618).into()
}

impl CommandTable for OneCommand {
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]> {
        (command == COMMAND).then_some(&[AccessLevel::Write])
    }

    fn all(&self) -> Vec<(Command, &'static [AccessLevel])> {
        vec![(COMMAND, &[AccessLevel::Write])]
    }
}
