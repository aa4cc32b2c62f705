//! Which proxy a request goes through, by curl's rules for the environment.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use super::PluginEnvironment;
use super::failure::HttpError;

/// curl's port for an `http://` proxy that names none.
const DEFAULT_PORT: u16 = 1080;

/// A variable that cannot be used is an error, since a direct connection may be what the site forbids.
pub(super) fn choose(target: &Uri, environment: &PluginEnvironment) -> Result<Option<Proxy>, HttpError> {
    let first = |names: &[&'static str]| names.iter().find_map(|name| Some((*name, environment.get(name)?)));
    let names: &[_] = match target.scheme_str() {
        Some("https") => &["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ if environment.number("CURL_IGNORE_HTTP_PROXY").is_some_and(|on| on > 0) => &["all_proxy", "ALL_PROXY"],
        // A web server sets HTTP_PROXY from a request's header, so curl never reads that one.
        _ => &["http_proxy", "all_proxy", "ALL_PROXY"],
    };
    let host = target.host().unwrap_or_default();
    if first(&["no_proxy", "NO_PROXY"]).is_some_and(|(_, list)| is_exempt(host, list)) {
        return Ok(None);
    }
    first(names).map(|(name, value)| parse(value).ok_or(HttpError::BadProxy(name))).transpose()
}

fn parse(value: &str) -> Option<Proxy> {
    let (scheme, rest) = value.split_once("://").unwrap_or(("http", value));
    let authority = rest.split('/').next()?;
    let proxy = Proxy::new(&format!("{scheme}://{authority}")).ok()?;
    match proxy.protocol() {
        ProxyProtocol::Http if proxy.uri().port().is_none() => {
            Proxy::new(&format!("http://{authority}:{DEFAULT_PORT}")).ok()
        }
        ProxyProtocol::Http | ProxyProtocol::Https => Some(proxy),
        _ => None,
    }
}

/// A name covers its subdomains. An address is compared as one, with or without a prefix length.
fn is_exempt(host: &str, list: &str) -> bool {
    let bare = |text: &str| text.trim_matches(['[', ']']).trim_matches('.').to_ascii_lowercase();
    let host = bare(host);
    let covers = |entry: String| match host.parse::<IpAddr>() {
        Ok(address) => entry.parse() == Ok(address) || entry.parse::<IpNet>().is_ok_and(|net| net.contains(&address)),
        Err(_) => host.strip_suffix(&entry).is_some_and(|start| start.is_empty() || start.ends_with('.')),
    };
    list == "*" || list.split([',', ' ', '\t']).map(bare).filter(|entry| !entry.is_empty()).any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proxies_are_chosen_as_curl_chooses_them() {
        for (url, variables, expected) in [
            ("http://h/", "http_proxy=p:1|https_proxy=q:2|all_proxy=r:3", "p:1"),
            ("https://h/", "http_proxy=p:1|https_proxy=q:2|HTTPS_PROXY=r:3", "q:2"),
            ("https://h/", "http_proxy=p:1", "direct"),
            ("http://h/", "HTTP_PROXY=p:1|https_proxy=q:2", "direct"),
            ("https://h/", "https_proxy=|ALL_PROXY=http://me:pw@r/", "r:1080"),
            ("http://h/", "http_proxy=p:1|CURL_IGNORE_HTTP_PROXY=1", "direct"),
            ("http://h/", "all_proxy=socks5://p:1", "refused"),
            ("http://h/", "all_proxy=p:1|no_proxy=*", "direct"),
            ("http://a.site.example/", "all_proxy=p:1|no_proxy=x, SITE.example", "direct"),
            ("http://site.example./", "all_proxy=p:1|NO_PROXY=.site.example", "direct"),
            ("http://website.example/", "all_proxy=p:1|no_proxy=site.example,*", "p:1"),
            ("http://192.0.2.7/", "all_proxy=p:1|no_proxy=192.0.2.0/24", "direct"),
            ("http://192.0.2.7/", "all_proxy=p:1|no_proxy=2.7", "p:1"),
            ("http://[::1]:80/", "all_proxy=p:1|no_proxy=0::1", "direct"),
        ] {
            let pairs = variables.split('|').filter_map(|pair| pair.split_once('='));
            let chosen = match choose(&url.parse().unwrap(), &pairs.collect()) {
                Ok(Some(proxy)) => format!("{}:{}", proxy.host(), proxy.port()),
                Ok(None) => "direct".into(),
                Err(_) => "refused".into(),
            };
            assert_eq!(chosen, expected, "{url} with {variables}");
        }
    }
}
