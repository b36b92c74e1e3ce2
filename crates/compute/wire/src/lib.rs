//! What guest and host say to each other, and how it travels.
//!
//! Compute crosses in a [`channel`]: [`message`]s in a shared [`mailbox`], and a doorbell.
//! HTTP crosses in a [`mux`] on one byte stream, which begins with the [`boot`] exchange.
//!
//! Both ends use this crate, and the host's end takes nothing from the other on trust.

#![deny(unsafe_code)]

pub mod boot;
pub mod channel;
#[allow(unsafe_code)]
pub mod mailbox;
pub mod message;
pub mod mux;
pub mod sparse;
