//! What the commands show: results on standard output, progress and remarks on standard error.

pub(crate) mod progress;
pub(crate) mod text;

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::presets::NOTHING;
use comfy_table::{ContentArrangement, Table};
use serde::Serialize;

use self::text::one_line;

/// Standard output took no more. When its reader has just left, as `head` does, that is no failure.
#[derive(Debug, thiserror::Error)]
#[error("cannot write to standard output")]
pub(crate) struct OutputError(#[source] io::Error);

impl OutputError {
    pub(crate) fn is_closed_pipe(&self) -> bool {
        self.0.kind() == io::ErrorKind::BrokenPipe
    }
}

/// Writes bytes exactly as they are.
pub(crate) fn print_bytes(bytes: &[u8]) -> Result<(), OutputError> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(OutputError)
}

/// Writes text and a newline. Users' text in it has been through [`one_line`].
pub(crate) fn print(text: impl Display) -> Result<(), OutputError> {
    print_bytes(format!("{text}\n").as_bytes())
}

/// Writes one line of JSON.
pub(crate) fn print_json(value: &impl Serialize) -> Result<(), OutputError> {
    let json = serde_json::to_string(value).map_err(|error| OutputError(error.into()))?;
    print(text::escape_json(&json))
}

/// Writes a remark to standard error, which must never fail a command.
pub(crate) fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Lays rows out in aligned columns, one line each, so that `grep` and `awk` work on them.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_content_arrangement(ContentArrangement::Disabled).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    #[test]
    fn table_keeps_each_row_on_one_line() {
        let rows = [["a".to_owned(), "one\ntwo".to_owned()], ["longer".to_owned(), "-".to_owned()]];
        assert_eq!(super::table(["KEY", "REASON"], rows), "KEY     REASON\na       one\\ntwo\nlonger  -");
    }
}
