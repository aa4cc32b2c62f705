//! URLs as users and servers write them, made fit for a request.

use std::fmt::Write;

use ureq::http::Uri;

use super::failure::HttpError;

/// Bytes that no URL may hold, such as the spaces of a file's name, are percent-encoded.
pub(super) fn parse(url: &[u8]) -> Result<Uri, HttpError> {
    let mut encoded = String::new();
    for &byte in url.iter().take_while(|byte| **byte != b'#') {
        if byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte) {
            encoded.push(byte.into());
        } else {
            let _ = write!(encoded, "%{byte:02X}");
        }
    }
    let uri: Uri = encoded.parse().map_err(|_| HttpError::BadUrl)?;
    match uri.scheme_str() {
        Some("http" | "https") => Ok(uri),
        Some(scheme) if scheme.contains('+') => Err(HttpError::NeedsCredential),
        _ => Err(HttpError::BadUrl),
    }
}

/// Where a redirect's `Location` leads (RFC 3986, section 5.2). The user and password stay with their own server.
pub(super) fn resolve(base: &Uri, location: &[u8]) -> Result<Uri, HttpError> {
    let scheme = base.scheme_str().unwrap_or_default();
    let origin = format!("{scheme}://{}", base.authority().map_or("", |authority| authority.as_str()));
    let has_scheme = location.iter().find(|byte| b":/?#".contains(byte)) == Some(&b':');
    let start = match location {
        _ if has_scheme => String::new(),
        [b'/', b'/', ..] => format!("{scheme}:"),
        [b'/', ..] => origin.clone(),
        [b'?', ..] => format!("{origin}{}", base.path()),
        _ => format!("{origin}{}/", base.path().rsplit_once('/').map_or("", |(folder, _)| folder)),
    };
    let joined = parse(&[start.as_bytes(), location].concat())?;
    let is_same_server = (joined.scheme(), joined.host(), joined.port()) == (base.scheme(), base.host(), base.port());
    let authority = joined.authority().map_or("", |authority| authority.as_str());
    let origin = if is_same_server && !authority.contains('@') {
        origin
    } else {
        format!("{}://{authority}", joined.scheme_str().unwrap_or_default())
    };
    let query = joined.query().map_or(String::new(), |query| format!("?{query}"));
    parse(format!("{origin}{}{query}", without_dots(joined.path())).as_bytes())
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_are_resolved_and_carry_a_password_to_no_other_server() {
        let base = parse(b"https://me:pw@a/b/c/d?q#f").unwrap();
        for (location, expected) in [
            ("g h", "https://me:pw@a/b/c/g%20h"),
            ("../../../g?x=../y:z", "https://me:pw@a/g?x=../y:z"),
            ("..", "https://me:pw@a/b/"),
            ("?y", "https://me:pw@a/b/c/d?y"),
            ("https://a/g", "https://me:pw@a/g"),
            ("http://a/g", "http://a/g"),
            ("//other/g", "https://other/g"),
        ] {
            assert_eq!(resolve(&base, location.as_bytes()).unwrap().to_string(), expected);
        }
        assert!(resolve(&base, b"file://host/etc/passwd").is_err());
    }
}
