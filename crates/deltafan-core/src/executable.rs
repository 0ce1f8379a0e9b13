//! How a channel says which of its files are executable: in a key, so that it is signed and versioned with them.

/// Its value lists the keys of those files, one a line.
pub const KEY: &str = ".deltafan-executable";

/// The value of [`KEY`] for these keys.
pub fn list<'a>(keys: impl IntoIterator<Item = &'a str>) -> String {
    keys.into_iter().flat_map(|key| [key, "\n"]).collect()
}

/// The keys in a list, which may also have been written by hand.
pub fn keys_in(list: &str) -> impl Iterator<Item = &str> {
    list.trim_start_matches('\u{feff}').split(['\r', '\n']).filter(|line| !line.is_empty())
}
