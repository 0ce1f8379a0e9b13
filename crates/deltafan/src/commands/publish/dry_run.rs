//! Describes what a publish would do.

use deltafan_api::DryRun;

use crate::commands::{diff, reasons};
use crate::terminal::table;
use crate::terminal::text::count;

pub(super) fn describe(forecast: &DryRun) -> String {
    let DryRun { diff, online, offline, waves, .. } = forecast;
    if diff.added + diff.changed + diff.deleted == 0 {
        return format!("{} would not change. Nothing was published.", diff.channel);
    }
    let mut sections = vec![diff::describe(diff)];
    sections.push(format!(
        "It would go to {} online, and {offline} more on their return.",
        count(*online, "edge")
    ));
    if !waves.is_empty() {
        let rows = waves.iter().map(|wave| {
            [wave.wave.to_string(), wave.edges.to_string(), reasons::examples(&wave.examples, wave.edges)]
        });
        sections.push(table(["WAVE", "ADDS", "EDGES"], rows));
    }
    sections.push("Nothing was published.".into());
    sections.join("\n")
}
