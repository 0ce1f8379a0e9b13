//! Finding names by a part of them.

/// Text to look for in names, whatever the case of their letters. It is kept in lower case.
pub(super) struct Search(String);

impl Search {
    /// Without text, it finds every name.
    pub(super) fn new(text: Option<&str>) -> Self {
        Self(text.unwrap_or_default().to_lowercase())
    }

    pub(super) fn finds(&self, name: &str) -> bool {
        let part = self.0.as_bytes();
        if part.is_empty() {
            true
        } else if name.is_ascii() {
            // One search may pass over a million names, so an ASCII name is compared without an allocation.
            name.as_bytes().windows(part.len()).any(|window| window.eq_ignore_ascii_case(part))
        } else {
            name.to_lowercase().contains(&self.0)
        }
    }
}
