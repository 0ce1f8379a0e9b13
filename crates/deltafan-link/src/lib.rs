//! The messages between a deltafan center and its relays, and their QUIC transport.
