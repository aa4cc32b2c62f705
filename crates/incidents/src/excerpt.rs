//! Shortening a peer's text.

use std::fmt::{self, Display, Write};

/// At most `most_bytes` of a peer's text, and an ellipsis if there was more. The rest is never formatted, however long
/// it is.
pub fn excerpt(text: impl Display, most_bytes: usize) -> String {
    struct BoundedText {
        text: String,
        most_bytes: usize,
    }

    impl Write for BoundedText {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            let end = piece.floor_char_boundary(self.most_bytes - self.text.len());
            self.text.push_str(&piece[..end]);
            if end == piece.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut out = BoundedText { text: String::new(), most_bytes };
    if write!(out, "{text}").is_err() {
        out.text.push('…');
    }
    out.text
}
