//! Giving freed memory back to the system. This is the project's only `unsafe`.
//!
//! glibc keeps the pages that a thread has freed, and other threads do not reuse them. Without this module, a
//! relay that has sent 1 MiB to 15,000 TLS edges stays at 38 KiB an edge, where it used 9 KiB before. A center
//! that reads its ledger on some threads and changes it on another stays at 427 bytes an edge, and not 239.

#![allow(unsafe_code)]

use std::time::Duration;

const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// Releasing holds up other threads for a moment, so it is done only after the process has grown by this much.
const GROWTH_WORTH_RELEASING: usize = 8 << 20;
/// A large process must also have grown by one part in this many.
const PARTS_OF_THE_PROCESS: usize = 32;

/// Gives the system every page that the allocator holds free. It blocks.
pub fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: It takes no pointer, locks the allocator itself, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Releases free pages whenever the process has grown. Give it a thread of its own: it returns only if it
/// cannot read `/proc`.
pub fn release_after_growth() -> Option<()> {
    let mut lowest = resident_bytes()?;
    loop {
        std::thread::sleep(CHECK_PERIOD);
        let resident = resident_bytes()?;
        lowest = lowest.min(resident);
        if resident - lowest > GROWTH_WORTH_RELEASING.max(lowest / PARTS_OF_THE_PROCESS) {
            release_free_pages();
            lowest = resident_bytes()?;
        }
    }
}

fn resident_bytes() -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    // The first field is the total size, and the second the resident size.
    let pages: usize = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}
