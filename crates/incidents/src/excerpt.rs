//! Shortening a peer's text.

use std::fmt::{self, Display, Write};

/// As much of a peer's text as a report may hold. The rest is never printed, however long it is.
pub fn excerpt(text: impl Display, most_bytes: usize) -> String {
    struct BoundedText(String, usize);

    impl Write for BoundedText {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            let end = piece.floor_char_boundary(self.1 - self.0.len());
            self.0.push_str(&piece[..end]);
            if end == piece.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut out = BoundedText(String::new(), most_bytes);
    if write!(out, "{text}").is_err() {
        out.0.push('…');
    }
    out.0
}
