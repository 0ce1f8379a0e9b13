//! Live progress on standard error. It is drawn only on a terminal, and leaves no trace.

use std::borrow::Cow;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(120);

/// How often a live view asks the center again.
pub(crate) const REFRESH: Duration = Duration::from_millis(200);

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates in this file are valid");
    bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// For work of unknown length.
pub(crate) fn spinner(message: impl Into<Cow<'static, str>>) -> ProgressBar {
    let spinner = styled(ProgressBar::new_spinner(), "{spinner} {wide_msg} {elapsed}").with_message(message);
    spinner.enable_steady_tick(TICK);
    spinner
}

/// For work that is counted.
pub(crate) fn bar(label: impl Into<Cow<'static, str>>) -> ProgressBar {
    styled(ProgressBar::no_length(), "{prefix:>14} [{bar:30.green}] {human_pos}/{human_len} {wide_msg}")
        .with_prefix(label)
}

/// Shows a spinner for as long as `work` takes.
pub(crate) async fn with_spinner<T>(
    message: impl Into<Cow<'static, str>>,
    work: impl Future<Output = T>,
) -> T {
    let _spinner = spinner(message);
    work.await
}
