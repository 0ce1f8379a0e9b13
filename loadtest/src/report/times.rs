//! Distributions of times.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The percentiles that every report shows, with their names.
pub(super) const PERCENTILES: [(&str, f64); 5] =
    [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("p999", 99.9), ("max", 100.0)];

/// Kept in microseconds, to three significant digits.
pub(crate) struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are within the library's range"))
    }
}

impl Times {
    pub(crate) fn record(&mut self, time: Duration, count: u32) {
        self.0.record_n(time.as_micros() as u64, count.into()).expect("the histogram grows to fit");
    }

    /// Records one of a series of calls that were due every `period`. A call that took longer also stands
    /// for those that it kept from being made, so that a stall weighs as much as it lasted.
    pub(crate) fn record_in_series(&mut self, time: Duration, period: Duration) {
        let recorded = self.0.record_correct(time.as_micros() as u64, period.as_micros() as u64);
        recorded.expect("the histogram grows to fit");
    }

    pub(crate) fn percentile_ms(&self, percent: f64) -> f64 {
        self.0.value_at_percentile(percent) as f64 / 1e3
    }

    pub(crate) fn median_ms(&self) -> f64 {
        self.percentile_ms(50.0)
    }
}

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(durations: I) -> Self {
        let mut times = Self::default();
        durations.into_iter().for_each(|time| times.record(time, 1));
        times
    }
}
