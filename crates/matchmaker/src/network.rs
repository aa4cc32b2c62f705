//! Whether a schedd could reach a startd.

/// The IP versions of one daemon. The default stands for both.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IpProtocols {
    lacks_v4: bool,
    lacks_v6: bool,
}

impl IpProtocols {
    /// Reads an address such as `<10.0.0.1:9618?addrs=10.0.0.1-9618+[2001-db8--1]-9618>`. A host name may have either
    /// version.
    pub fn of(address: &str) -> Self {
        let address = address.trim_start_matches('<');
        let (first, params) = address.split_once('?').unwrap_or((address, ""));
        let others = params.split(['&', ';', '>']).find_map(|param| param.strip_prefix("addrs=")).unwrap_or("");
        let hosts = || others.split('+').chain([first]);
        let v4 = hosts().any(|host| host.starts_with(|first: char| first.is_ascii_digit()));
        let v6 = hosts().any(|host| host.starts_with('['));
        Self { lacks_v4: v6 && !v4, lacks_v6: v4 && !v6 }
    }

    /// Whether the two have an IP version in common.
    pub fn overlap(self, other: Self) -> bool {
        !(self.lacks_v4 || other.lacks_v4) || !(self.lacks_v6 || other.lacks_v6)
    }
}
