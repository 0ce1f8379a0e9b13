//! What the deltafan center and relay both need: configuration, TLS, tokens, metrics, shutdown.
