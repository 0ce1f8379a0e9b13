//! The results for a terminal.

use comfy_table::{CellAlignment, Table, presets};

use super::times::PERCENTILES;
use super::{Figure, Report, Rounded};

pub(crate) fn render(report: &Report) -> String {
    let mut sections = vec![format!("{}: {}", report.scenario_name(), report.workload())];
    if !report.figures.is_empty() {
        let mut table = plain_table(["measure", "value", "target", ""], 1..2);
        sections.push(table.add_rows(report.figures.iter().map(Figure::cells)).trim_fmt());
    }
    if !report.deliveries.is_empty() {
        let header = ["publish → an edge has it, ms"].into_iter().chain(PERCENTILES.map(|(name, _)| name));
        let mut table = plain_table(header, 1..1 + PERCENTILES.len());
        for (name, times) in &report.deliveries {
            let values = PERCENTILES.map(|(_, percent)| Rounded(times.percentile_ms(percent)).to_string());
            table.add_row([name.clone()].into_iter().chain(values));
        }
        sections.push(table.trim_fmt());
    }
    let closing: Vec<_> = report.notes.iter().cloned().chain([report.outcome()]).collect();
    // A failure may quote what a server sent.
    sections
        .push(closing.join("\n").replace(|character: char| character.is_control() && character != '\n', " "));
    sections.join("\n\n")
}

fn plain_table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    numeric_columns: std::ops::Range<usize>,
) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header.into_iter().collect::<Vec<_>>());
    for column in table.column_iter_mut().filter(|column| numeric_columns.contains(&column.index)) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}
