//! What the commands show: results on standard output, progress and remarks on standard error.

pub(crate) mod progress;
pub(crate) mod text;

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::presets::NOTHING;
use comfy_table::{ContentArrangement, Table};
use serde::Serialize;

use self::text::one_line;

const COLUMN_GAP: u16 = 2;

/// Standard output refused a write. The command does not fail if the reader has only left early, as `head` does.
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

/// Writes text and a newline. The caller must have escaped any users' text in it, as with [`one_line`].
pub(crate) fn print(text: impl Display) -> Result<(), OutputError> {
    print_bytes(format!("{text}\n").as_bytes())
}

/// Writes one line of JSON.
pub(crate) fn print_json(value: &impl Serialize) -> Result<(), OutputError> {
    let json = serde_json::to_string(value).map_err(|error| OutputError(error.into()))?;
    print(text::escape_json(&json))
}

/// Writes a remark to standard error. A failure to do so is ignored, since it must not fail the command.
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
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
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
