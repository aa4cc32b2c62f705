//! Reads the XML of a reply. The endpoint is a user's choice, so a reply's size and depth are bounded.

use roxmltree::{Document, Node, ParsingOptions};

use crate::error::Ec2Error;

const MAX_NODES: u32 = 2_000_000;
const MAX_TEXT: usize = 16 << 10;
/// A real reply has fewer than twenty levels. The parser uses the stack for each.
const MAX_DEPTH: usize = 100;

/// Gives what `read` makes of a successful reply's root element, or else the error that the reply stands for.
pub(crate) fn interpret<T>(
    action: &str,
    http_status: u16,
    body: &str,
    read: impl Fn(Node) -> T,
) -> Result<T, Ec2Error> {
    let options = ParsingOptions { nodes_limit: MAX_NODES, ..ParsingOptions::default() };
    if is_shallow(body)
        && let Ok(document) = Document::parse_with_options(body, options)
    {
        let root = document.root_element();
        if http_status == 200 && root.tag_name().name().strip_suffix("Response") == Some(action) {
            return Ok(read(root));
        }
        if let Some(error) = root.descendants().find(|node| node.tag_name().name() == "Error") {
            return Err(Ec2Error::from_code(action, http_status, &text(error, "Code"), &text(error, "Message")));
        }
    }
    let message = format!("{action} got HTTP status {http_status}, and no answer of the EC2 API; check the URL");
    Err(match http_status {
        // These two are a timeout and too many requests, which pass.
        408 | 429 => Ec2Error::Unsure(message),
        300..500 => Ec2Error::NoAccess(message),
        _ => Ec2Error::Unsure(message),
    })
}

pub(crate) fn child<'a, 'i>(node: Node<'a, 'i>, name: &str) -> Option<Node<'a, 'i>> {
    node.children().find(|child| child.tag_name().name() == name)
}

/// The text of the child with this name, or the empty string.
pub(crate) fn text(node: Node, name: &str) -> String {
    let text = child(node, name).and_then(|child| child.text()).unwrap_or_default().trim();
    text[..text.floor_char_boundary(MAX_TEXT)].into()
}

/// The elements of the list that is the child named `set`.
pub(crate) fn items<'a, 'i>(node: Node<'a, 'i>, set: &str) -> impl Iterator<Item = Node<'a, 'i>> + use<'a, 'i> {
    child(node, set).into_iter().flat_map(|set| set.children()).filter(Node::is_element)
}

/// Whether the XML nests no deeper than [`MAX_DEPTH`]. It errs towards no:
/// the API's replies have no comments, and no empty elements with attributes.
fn is_shallow(xml: &str) -> bool {
    let step = |depth: usize, tag: &str| match tag.split_once('>').map_or(tag, |(tag, _)| tag) {
        tag if tag.starts_with('/') => depth.checked_sub(1),
        tag if tag.starts_with('!') => None,
        tag if tag.starts_with('?') || tag.ends_with('/') && !tag.contains(['"', '\'']) => Some(depth),
        _ => Some(depth + 1).filter(|depth| *depth <= MAX_DEPTH),
    };
    xml.split('<').skip(1).try_fold(0, step).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_refusal_counts_as_having_had_no_effect() {
        let coded = |code| {
            format!("<Response><Errors><Error><Code>{code}</Code><Message>m</Message></Error></Errors></Response>")
        };
        let cases = [
            (503, coded("RequestLimitExceeded"), "Err(Throttled"),
            (500, coded("InsufficientInstanceCapacity"), "Err(SoldOut"),
            (400, coded("InsufficientFreeAddressesInSubnet"), "Err(SoldOut"),
            (400, coded("RequestExpired"), "Err(Deferred"),
            (401, coded("AuthFailure"), "Err(NoAccess"),
            (400, coded("InvalidAMIID.NotFound"), "Err(Refused"),
            (400, coded("IdempotentParameterMismatch"), "Err(Unsure"),
            (500, coded("InternalError"), "Err(Unsure"),
            (200, "<html/>".into(), "Err(Unsure"),
            (200, "<RunResponse><id>".into(), "Err(Unsure"),
            (200, "<a>".repeat(1_000_000), "Err(Unsure"),
            (200, r#"<a b="/>">"#.repeat(1_000_000), "Err(Unsure"),
            (
                200,
                r#"<?xml version="1.0"?><RunResponse xmlns="urn:x"><id> 7 </id><none/></RunResponse>"#.into(),
                r#"Ok("7")"#,
            ),
        ];
        for (status, body, expected) in cases {
            let outcome = format!("{:?}", interpret("Run", status, &body, |root| text(root, "id")));
            assert!(outcome.starts_with(expected), "{outcome}");
        }
    }
}
