//! Giving freed memory back to the system. This is the project's only `unsafe`.
//!
//! While a large update is on its way, each TLS connection with a full socket holds an encrypted
//! record. glibc keeps those pages when they are freed: after 1 MiB to 15,000 TLS edges the relay
//! stayed at 38 KiB an edge, against 9 KiB before.

#![allow(unsafe_code)]

pub(super) fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: It takes no pointer, locks the allocator itself, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
