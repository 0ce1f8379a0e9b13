//! Names, content, digests and the edge protocol of deltafan, without I/O.
