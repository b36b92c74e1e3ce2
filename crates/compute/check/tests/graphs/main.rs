//! Sends graphs, good and bad, through the checker's public API.

#[allow(dead_code, reason = "other crates' tests use the rest")]
mod builder;
mod faults;
mod kernels;
mod properties;
mod samples;
mod slices;
