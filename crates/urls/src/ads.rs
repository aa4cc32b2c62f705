//! The two files of ads by which a plugin is told what to move, and tells what came of it.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::path::Path;

use eyrie_classad::{EvalContext, Expr, Value, split_line};

/// One ad of a plugin's `-infile`.
#[derive(Clone, PartialEq)]
pub struct PluginRequest {
    pub url: String,
    pub file: String,
}

/// One ad of a plugin's `-outfile`.
#[derive(Default)]
pub struct PluginReport {
    pub url: String,
    pub file: String,
    /// True only if the ad says so.
    pub succeeded: bool,
    pub error: Option<String>,
    pub bytes: u64,
}

/// What a plugin's reports say of its transfers. Each number is an index into the requests.
#[derive(Debug, PartialEq)]
pub enum PluginVerdict {
    AllMoved,
    NoReports,
    Failed { transfer: Option<usize>, error: Option<String> },
    Unreported { transfer: usize },
}

impl PluginRequest {
    /// Ads that describe no file are left out. `None` if the text is no list of ads.
    pub fn read_all(text: &str) -> Option<Vec<Self>> {
        let mut transfers = Vec::new();
        for ad in ads(text) {
            let ad = ad?;
            transfers.extend(ad.string("Url").zip(ad.string("LocalFileName")).map(|(url, file)| Self { url, file }));
        }
        Some(transfers)
    }
}

impl PluginReport {
    /// Reading stops at the first text that is no ad.
    pub fn read_all(text: &str) -> Vec<Self> {
        let report = |ad: PluginAd| Self {
            url: ad.string("TransferUrl").unwrap_or_default(),
            file: ad.string("TransferFileName").unwrap_or_default(),
            succeeded: ad.read("TransferSuccess", |value| value.as_bool()) == Some(true),
            error: ad.string("TransferError"),
            bytes: ad.read("TransferFileBytes", |value| value.as_int()?.try_into().ok()).unwrap_or(0),
        };
        ads(text).map_while(|ad| ad.map(report)).collect()
    }
}

/// Each transfer needs a report of success of its own. A plugin may change a URL or leave it out, so a report is also
/// matched by the file's name, and one that names no transfer stands for any.
pub fn judge_reports(transfers: &[PluginRequest], reports: &[PluginReport]) -> PluginVerdict {
    if reports.is_empty() {
        return PluginVerdict::NoReports;
    }
    let mut by_name = HashMap::<&str, Vec<usize>>::new();
    for (index, transfer) in transfers.iter().enumerate().rev() {
        let base = Path::new(&transfer.file).file_name().and_then(|name| name.to_str());
        for name in [&*transfer.url, &*transfer.file].into_iter().chain(base) {
            by_name.entry(name).or_default().push(index);
        }
    }
    let mut is_reported = vec![false; transfers.len()];
    let mut nameless = 0;
    for report in reports {
        let name = [&*report.url, &*report.file].into_iter().find(|name| by_name.contains_key(name));
        let candidates = name.and_then(|name| by_name.get_mut(name));
        nameless += usize::from(candidates.is_none());
        let transfer = candidates.and_then(|left| std::iter::from_fn(|| left.pop()).find(|index| !is_reported[*index]));
        if !report.succeeded {
            return PluginVerdict::Failed { transfer, error: report.error.clone() };
        }
        if let Some(index) = transfer {
            is_reported[index] = true;
        }
    }
    let mut unreported = (0..transfers.len()).filter(|index| !is_reported[*index]);
    unreported.nth(nameless).map_or(PluginVerdict::AllMoved, |transfer| PluginVerdict::Unreported { transfer })
}

impl Display for PluginRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "[ Url = {}; LocalFileName = {} ]", quoted(&self.url), quoted(&self.file))
    }
}

impl Display for PluginReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { url, file, succeeded, error, bytes } = self;
        let protocol = url.split("://").next().unwrap_or_default();
        write!(f, "[ TransferSuccess = {succeeded}; TransferUrl = {}; ", quoted(url))?;
        write!(f, "TransferFileName = {}; TransferProtocol = {}; ", quoted(file), quoted(protocol))?;
        if let Some(error) = error {
            write!(f, "TransferError = {}; ", quoted(error))?;
        }
        writeln!(f, "TransferFileBytes = {bytes}; TransferTotalBytes = {bytes} ]")
    }
}

/// The text as a string of the language's new syntax.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r"))
}

/// An ad's attributes, in the order written.
pub(crate) struct PluginAd(Vec<(String, Expr)>);

impl PluginAd {
    /// From lines of `Name = value`. Other lines are passed over.
    pub(crate) fn of_lines(text: &str) -> Self {
        let attribute = |(name, value): (&str, &str)| Some((name.to_owned(), Expr::parse(value).ok()?));
        Self(text.lines().filter_map(split_line).filter_map(attribute).collect())
    }

    pub(crate) fn read<T>(&self, name: &str, convert: impl FnOnce(Value) -> Option<T>) -> Option<T> {
        let (_, expr) = self.0.iter().rfind(|(written, _)| written.eq_ignore_ascii_case(name))?;
        convert(expr.eval(&EvalContext::for_policy(0)))
    }

    fn string(&self, name: &str) -> Option<String> {
        self.read(name, |value| value.as_str().map(String::from))
    }
}

/// Plugins write either syntax: ads in brackets, or lines with an empty one after each ad. `None` is text that is no ad.
fn ads(text: &str) -> impl Iterator<Item = Option<PluginAd>> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\0');
        if rest.is_empty() {
            return None;
        }
        let is_bracketed = rest.starts_with('[');
        let end = if is_bracketed { end_of_brackets(rest) } else { rest.find("\n\n") };
        let (ad, after) = rest.split_at(end.unwrap_or(rest.len()));
        rest = after;
        if !is_bracketed {
            let ad = PluginAd::of_lines(ad);
            return Some((!ad.0.is_empty()).then_some(ad));
        }
        let attributes = |ad: Expr| {
            Some(PluginAd(ad.as_record()?.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()))
        };
        Some(Expr::parse_new(ad).ok().and_then(attributes))
    })
}

/// The length of the bracketed text with which `text` begins.
fn end_of_brackets(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    let mut depth = 0_usize;
    let mut quote = None;
    while let Some((at, byte)) = bytes.next() {
        match (quote, byte) {
            (Some(_), b'\\') => {
                bytes.next();
            }
            (Some(open), _) if open == byte => quote = None,
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'[') => depth += 1,
            (None, b']') if depth == 1 => return Some(at + 1),
            (None, b']') => depth -= 1,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_needs_its_own_report_of_success() {
        let transfers =
            ["a", "b"].map(|name| PluginRequest { url: format!("x://{name}"), file: format!("/dir/{name}") });
        let good = |url| format!("[ TransferSuccess = true; TransferUrl = \"{url}\"; Data = [ Note = \"]\" ] ]");
        let failed = |transfer, error: Option<&str>| PluginVerdict::Failed { transfer, error: error.map(String::from) };
        for (text, expected) in [
            (good("x://b") + &good("x://a") + "   ", PluginVerdict::AllMoved),
            (good("changed") + &good("x://a"), PluginVerdict::AllMoved),
            (
                "TransferSuccess = true\n\nTransferSuccess = true\nTransferFileName = \"a\"\n".into(),
                PluginVerdict::AllMoved,
            ),
            (good("x://a"), PluginVerdict::Unreported { transfer: 1 }),
            (good("x://b") + &good("x://b"), PluginVerdict::Unreported { transfer: 0 }),
            (good("x://a") + "[ TransferSuccess = true; Transfer", PluginVerdict::Unreported { transfer: 1 }),
            (good("x://a") + r#"[ TransferFileName = "b" ]"#, failed(Some(1), None)),
            (r#"[ transfersuccess = false; TransferError = "full" ]"#.into(), failed(None, Some("full"))),
            (r#"[ TransferSuccess = "true" ]"#.into(), failed(None, None)),
            ("  \n".into(), PluginVerdict::NoReports),
            ("this is no ad".into(), PluginVerdict::NoReports),
            ("[".repeat(100_000), PluginVerdict::NoReports),
        ] {
            assert_eq!(judge_reports(&transfers, &PluginReport::read_all(&text)), expected, "{text:.200}");
        }
    }

    #[test]
    fn any_names_survive_both_files_and_no_cut_makes_a_success() {
        let mut random = fastrand::Rng::with_seed(1);
        let letters = Vec::from_iter("ab[]\"'\\\n\r;= é".chars());
        let mut text = || String::from_iter((0..random.usize(1..12)).map(|_| letters[random.usize(..letters.len())]));
        for _ in 0..300 {
            let transfers = [(); 3].map(|()| PluginRequest { url: format!("x://{}", text()), file: text() });
            let listed = String::from_iter(transfers.iter().map(PluginRequest::to_string));
            assert!(PluginRequest::read_all(&listed).unwrap() == transfers, "{listed}");
            let report = |PluginRequest { url, file }| {
                PluginReport { url, file, succeeded: true, ..PluginReport::default() }.to_string()
            };
            let reported = String::from_iter(transfers.clone().map(report));
            assert_eq!(judge_reports(&transfers, &PluginReport::read_all(&reported)), PluginVerdict::AllMoved);
            let cut = &reported[..reported.floor_char_boundary(text().len() * 37 % (reported.len() - 2))];
            assert_ne!(judge_reports(&transfers, &PluginReport::read_all(cut)), PluginVerdict::AllMoved, "{cut}");
        }
    }
}
