//! Live progress on standard error. It is drawn only on a terminal, and leaves no trace.

use std::borrow::Cow;
use std::time::Duration;

use deltafan_client::publisher::Publisher;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(120);

/// How often a live view asks the center again.
pub(crate) const REFRESH: Duration = Duration::from_millis(200);

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates in this file are valid");
    bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// A spinner, for work of unknown length.
pub(crate) fn spinner(message: impl Into<Cow<'static, str>>) -> ProgressBar {
    let spinner = styled(ProgressBar::new_spinner(), "{spinner} {wide_msg} {elapsed}").with_message(message);
    spinner.enable_steady_tick(TICK);
    spinner
}

/// A bar for work that is counted.
pub(crate) fn bar(label: impl Into<Cow<'static, str>>) -> ProgressBar {
    styled(ProgressBar::no_length(), "{prefix:>14} [{bar:30.green}] {human_pos}/{human_len} {wide_msg}")
        .with_prefix(label)
}

/// A bar for bytes that are read or sent.
pub(crate) fn byte_bar(label: &'static str, total_bytes: u64) -> ProgressBar {
    let template = "{prefix:>14} [{bar:30.green}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    styled(ProgressBar::new(total_bytes), template).with_prefix(label)
}

/// Returns a clone of `publisher` that turns `spinner` into a bar while it uploads large values.
pub(crate) fn show_uploads(spinner: &ProgressBar, publisher: &Publisher) -> Publisher {
    spinner.set_prefix("uploading");
    let spinning = spinner.style();
    let uploading = byte_bar("", 0).style();
    // The reference is weak, so that the caller can clear the spinner by dropping it.
    let weak = spinner.downgrade();
    let report = move |done_bytes, total_bytes| {
        let Some(progress) = weak.upgrade() else { return };
        progress.set_style(if done_bytes < total_bytes { uploading.clone() } else { spinning.clone() });
        progress.set_length(total_bytes);
        progress.set_position(done_bytes);
    };
    publisher.reporting_uploads(report)
}

/// Shows a spinner for as long as `work` takes.
pub(crate) async fn with_spinner<T>(
    message: impl Into<Cow<'static, str>>,
    work: impl Future<Output = T>,
) -> T {
    let _spinner = spinner(message);
    work.await
}
