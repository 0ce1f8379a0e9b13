//! The requests and answers of the deltafan center's HTTP API.
