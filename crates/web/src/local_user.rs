//! Which user of this host is at the other end of a loopback connection.

use std::net::{IpAddr, SocketAddr};

/// The owner of the socket at `from` that is connected to `port`. It reads the kernel's list of sockets, and blocks.
pub(crate) fn owner_of(from: SocketAddr, port: u16) -> Option<u32> {
    // A socket of IPv6 may have connected to an IPv4 address.
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().find_map(|table| {
        let sockets = std::fs::read_to_string(table).ok()?;
        sockets.lines().find_map(|line| owner_in(line, from, port))
    })
}

/// The columns are in proc_net(5).
fn owner_in(line: &str, from: SocketAddr, port: u16) -> Option<u32> {
    let columns = Vec::from_iter(line.split_ascii_whitespace());
    let [_, local, remote, _, _, _, _, uid, _, inode, ..] = columns[..] else { return None };
    // A socket that its process has closed has no inode, and is listed as root's.
    let is_wanted = parse_socket(local)? == from && parse_socket(remote)?.port() == port && inode != "0";
    uid.parse().ok().filter(|_| is_wanted)
}

/// The address is in hexadecimal words of 32 bits, each in the host's byte order.
fn parse_socket(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&*bytes) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_has_an_owner_only_while_it_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let client = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let (_server, from) = listener.accept().unwrap();
        assert_eq!(owner_of(from, port), Some(nix::unistd::geteuid().as_raw()));
        drop(client);
        assert_eq!(owner_of(from, port), None);
    }
}
