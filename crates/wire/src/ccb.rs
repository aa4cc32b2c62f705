//! The messages of CCB, the connection broker: what a broker, its targets and their requesters say to each other.

use eyrie_classad::{Ad, Secrets, Value, split_line};

pub use crate::address::CcbContact;
use crate::{Command, Message, OutgoingMessage, WireError};

/// The longest message of the protocol. It has room for the longest address.
pub const MAX_CCB_MESSAGE: usize = 40 << 10;

/// One message of CCB. Each step of the protocol uses a few of the fields; the rest stay empty, and are not sent.
#[derive(Clone, Default)]
pub struct CcbMessage {
    pub command: Option<Command>,
    /// A contact in a registration, and only its number in a request.
    pub ccbid: String,
    /// The cookie of a registration, or the connect id of a request.
    pub secret: String,
    /// Where the target is to connect to.
    pub address: String,
    /// The sender's name, for the peer's log.
    pub name: String,
    pub request: String,
    pub result: Option<bool>,
    pub error: String,
    /// The requester cannot be dialled, so the broker must carry the connection.
    pub wants_relay: bool,
    pub is_relayed: bool,
    /// The further hops of a tunnel.
    pub route: String,
}

impl CcbMessage {
    pub fn of(command: Command) -> Self {
        Self { command: Some(command), ..Self::default() }
    }

    pub fn outcome(outcome: Result<(), String>) -> Self {
        Self { result: Some(outcome.is_ok()), error: outcome.err().unwrap_or_default(), ..Self::default() }
    }

    /// Only constants count, so that a peer cannot have anything evaluated.
    pub fn read(message: &mut Message) -> Result<Self, WireError> {
        if message.remaining() > MAX_CCB_MESSAGE {
            return Err(WireError::TooLong(MAX_CCB_MESSAGE));
        }
        let mut fields = Self::default();
        for line in message.ad_lines()? {
            let line = String::from_utf8_lossy(line);
            let Some((name, text)) = split_line(&line) else { continue };
            let string = || Value::literal(text).and_then(Value::into_str).unwrap_or_default().into_owned();
            let is_true = text.eq_ignore_ascii_case("true");
            match name.to_ascii_lowercase().as_str() {
                "command" => fields.command = text.parse().ok().map(Command),
                "ccbid" => fields.ccbid = string(),
                "claimid" => fields.secret = string(),
                "myaddress" => fields.address = string(),
                "name" => fields.name = printable(&string()),
                "requestid" => fields.request = string(),
                "result" => fields.result = Some(is_true),
                "errorstring" => fields.error = printable(&string()),
                "ccbstreamingrequired" => fields.wants_relay = is_true,
                "proxymode" => fields.is_relayed = is_true,
                "ccbroute" => fields.route = string(),
                _ => {}
            }
        }
        Ok(fields)
    }

    pub fn write<'a>(&self, message: &'a mut OutgoingMessage) -> &'a mut OutgoingMessage {
        let mut ad = Ad::builder();
        if let Some(command) = self.command {
            ad.set("Command", command.0);
        }
        if let Some(result) = self.result {
            ad.set("Result", result);
        }
        let strings = [
            ("CCBID", &self.ccbid),
            ("MyAddress", &self.address),
            ("Name", &self.name),
            ("RequestID", &self.request),
            ("ErrorString", &self.error),
            ("CCBRoute", &self.route),
        ];
        for (name, text) in strings.into_iter().filter(|(_, text)| !text.is_empty()) {
            ad.set(name, text.as_str());
        }
        if self.wants_relay {
            ad.set("CCBStreamingRequired", true);
        }
        if self.is_relayed {
            ad.set("ProxyMode", true);
        }
        let secrets = if self.secret.is_empty() { Secrets::default() } else { Secrets::of("ClaimId", &self.secret) };
        message.ad_with_secrets(&ad.build(), &secrets)
    }
}

/// A number that nobody can guess, for a cookie or part of a connect id.
pub fn random_cookie() -> Result<u64, WireError> {
    let mut bytes = [0; 8];
    eyrie_host::fill_secret(&mut bytes, openssl::rand::rand_bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}

/// As much of a peer's text as is fit for a log, and for another peer's parser.
fn printable(text: &str) -> String {
    text.chars().filter(|c| matches!(c, ' '..='~') && !matches!(c, '"' | '\\')).take(300).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Address;

    fn read(write: impl FnOnce(&mut OutgoingMessage)) -> CcbMessage {
        let mut message = OutgoingMessage::new(None);
        write(&mut message);
        CcbMessage::read(&mut Message::new(message.into_clear_packet()[5..].into(), None).unwrap()).unwrap()
    }

    #[test]
    fn a_request_survives_the_wire() {
        let sent = CcbMessage {
            ccbid: "7".into(),
            secret: "abc".into(),
            wants_relay: true,
            ..CcbMessage::of(Command::CCB_REQUEST)
        };
        let got = read(|message| _ = sent.write(message));
        assert_eq!((got.command, &*got.ccbid, &*got.secret), (Some(Command::CCB_REQUEST), "7", "abc"));
        assert_eq!((got.wants_relay, got.is_relayed, got.result), (true, false, None));
    }

    #[test]
    fn expressions_in_a_message_are_not_evaluated() {
        let got = read(|message| _ = message.int(2).string(r#"ccbid = strcat("4", "2")"#).string(r#"NAME = "a""#));
        assert_eq!((&*got.ccbid, &*got.name), ("", "a"));
    }

    #[test]
    fn contacts_survive_inside_an_address_and_tunnels_are_left_out() {
        let contact = CcbContact::parse("10.0.0.1:9618?addrs=10.0.0.1-9618&noUDP&sock=collector2#17").unwrap();
        let hidden = Address::new("192.168.0.2", 4000).with("CCBID", format!("{contact} 10.0.0.2:9618#1#2 junk"));
        assert_eq!(Address::parse(&hidden.to_string()).unwrap().ccb_contacts(), [contact]);
    }
}
