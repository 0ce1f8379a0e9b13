//! Faults done to real processes, paths and disks. No answered publish may be lost, and all must converge.

mod firewalls;
mod full_disk;
mod network;
mod signals;
