//! The deltafan relay: its cache, its link to the center and the fan-out to edges.
