//! Giving freed memory back to the system. This is the project's only `unsafe`.
//!
//! glibc keeps the pages that a thread has freed, and other threads do not reuse them. After 1 MiB to
//! 15,000 TLS edges, a relay stayed at 38 KiB an edge, against 9 KiB before. A center that had read its
//! ledger on some threads and changed it on another stayed at 427 bytes an edge, against 239.

#![allow(unsafe_code)]

use std::time::Duration;

const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// Releasing holds up other threads for a moment, so it waits for this much growth.
const GROWTH_WORTH_RELEASING: usize = 8 << 20;

/// Gives the system every page that the allocator holds free. It blocks.
pub fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: It takes no pointer, locks the allocator itself, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Releases free pages whenever the process has grown. It blocks for good, unless there is no `/proc`.
pub fn release_after_growth() -> Option<()> {
    let mut lowest = resident_bytes()?;
    loop {
        std::thread::sleep(CHECK_PERIOD);
        let resident = resident_bytes()?;
        lowest = lowest.min(resident);
        if resident - lowest > GROWTH_WORTH_RELEASING.max(lowest / 32) {
            release_free_pages();
            lowest = resident_bytes()?;
        }
    }
}

fn resident_bytes() -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages: usize = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}
