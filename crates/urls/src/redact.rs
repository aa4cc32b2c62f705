//! Keeping the secrets of URLs out of messages. A URL's user, password, query and fragment all count as secret.

/// A shorter text would match by chance in messages that do not quote it.
const SHORTEST_SECRET: usize = 6;

/// The URL's scheme, host and path.
pub fn without_secrets(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return before_query(url).into() };
    // What follows a colon and is no port is a password, which a bare `?` or `#` in it has cut short.
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let port = authority.rsplit(['@', ']']).next().and_then(|host| host.split_once(':')).map(|(_, port)| port);
    let is_cut = port.is_some_and(|port| port.parse::<u16>().is_err());
    let rest = before_query(rest.rsplit_once('@').filter(|_| is_cut).map_or(rest, |(_, rest)| rest));
    // A password with a bare `/` in it moves the `@` into what looks like the path.
    let has_password = rest.split('/').next().is_some_and(|authority| authority.contains(':'));
    let searched = if has_password { rest } else { rest.split('/').next().unwrap_or_default() };
    format!("{scheme}://{}", searched.rfind('@').map_or(rest, |at| &rest[at + 1..]))
}

/// A plugin's `message` without the secrets of any URL in it, nor those of `urls` where it quotes them alone.
pub fn redact<'a>(message: &str, urls: impl IntoIterator<Item = &'a str>) -> String {
    let mut message = message.to_owned();
    let urls = Vec::from_iter(urls);
    for url in &urls {
        if message.contains(url) {
            message = message.replace(url, &without_secrets(url));
        }
    }
    let clean = |word: &str| if word.contains("://") { without_secrets(word) } else { word.into() };
    let mut message = Vec::from_iter(message.split_whitespace().map(clean)).join(" ");
    for secret in urls.into_iter().flat_map(secrets).filter(|secret| secret.len() >= SHORTEST_SECRET) {
        if message.contains(secret) {
            message = message.replace(secret, "...");
        }
    }
    message
}

fn before_query(text: &str) -> &str {
    text.split(['?', '#']).next().unwrap_or_default()
}

/// The wholes come before their parts.
fn secrets(url: &str) -> impl Iterator<Item = &str> {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let query = rest.split_once(['?', '#']).map_or("", |(_, query)| query);
    let user = before_query(rest).split('/').next().and_then(|authority| authority.rsplit_once('@'));
    let user = user.map_or("", |(user, _)| user);
    let values = query.split('&').map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
    [query, user].into_iter().chain(user.split(':')).chain(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_scheme_host_and_path() {
        for (url, expected) in [
            ("https://me:pw@host:8443/a/b?token=hush#more", "https://host:8443/a/b"),
            ("https://host/mail@home?to=a@b", "https://host/mail@home"),
            ("s3://id:se/cret@bucket/key", "s3://bucket/key"),
            ("https://me:pass#word@host/f?q", "https://host/f"),
            ("https://[::1]:8/f?to=a@b", "https://[::1]:8/f"),
            ("osdf:///path?authz=x", "osdf:///path"),
        ] {
            assert_eq!(without_secrets(url), expected);
        }
    }

    #[test]
    fn a_secret_is_removed_however_a_plugin_quotes_it() {
        let url = "https://me:password@host/a file?sig=hush-hush&v=1";
        for (message, expected) in [
            (format!("404 for {url} today"), "404 for https://host/a file today"),
            ("moved to\n'https://other/f?new=secret'".into(), "moved to 'https://other/f"),
            ("GET /f?sig=hush-hush&v=1 as me:password".into(), "GET /f?... as ..."),
            ("bad signature hush-hush; wrong password".into(), "bad signature ...; wrong ..."),
        ] {
            assert_eq!(redact(&message, [url]), expected);
        }
    }
}
