//! Names of channels, edges, regions and relays. They share one grammar.

use crate::Invalid;

const MAX_NAME_BYTES: usize = 200;
const MAX_RELEASE_BYTES: usize = 64;

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b':' | b'-')
}

fn check_name(what: &str, text: &str) -> Result<(), Invalid> {
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
    if starts_well && text.len() <= MAX_NAME_BYTES && text.bytes().all(is_name_byte) {
        return Ok(());
    }
    Err(Invalid::new(what, text, "use 1 to 200 letters, digits and . _ : -, starting with a letter or digit"))
}

/// Defines a cheaply cloned text that has passed `$check`.
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(std::sync::Arc<str>);

        impl $name {
            /// The text itself.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let check: fn(&str) -> Result<(), $crate::Invalid> = $check;
                check(text).map(|()| Self(text.into()))
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::Invalid;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad(&self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, out)
            }
        }
    };
}
pub(crate) use checked_text;

checked_text!(
    /// The name of an independently versioned set of keys.
    ChannelName,
    |text| check_name("channel name", text)
);
checked_text!(
    /// The id under which the center tracks a subscriber.
    EdgeId,
    |text| check_name("edge id", text)
);
checked_text!(
    /// Where a relay stands, and with it its edges.
    Region,
    |text| check_name("region", text)
);
checked_text!(
    /// What the center calls a relay, across its restarts.
    RelayName,
    |text| check_name("relay name", text)
);
checked_text!(
    /// The id by which a token is revoked and its use is counted. A renewal keeps it.
    TokenId,
    |text| check_name("token id", text)
);
checked_text!(
    /// The program that a relay or an edge runs, such as `0.2.0` or `rust/0.2.0`.
    Release,
    |text| {
        let is_plain = text.bytes().all(|byte| is_name_byte(byte) || matches!(byte, b'/' | b'+'));
        if is_plain && (1..=MAX_RELEASE_BYTES).contains(&text.len()) {
            return Ok(());
        }
        Err(Invalid::new("release", text, "use 1 to 64 letters, digits and . _ : - / +"))
    }
);
