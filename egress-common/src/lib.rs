//! What the eBPF programs and user space share: the layout of every map, and the verdict on a
//! destination. The verdict is a pure function, so user space tests the code that the kernel runs.

#![no_std]

mod address;
mod capture;
mod maps;
mod names;
mod verdict;

pub use address::{Endpoint, Ip, Ipv4, SYNTHETIC_PREFIX_BITS, SYNTHETIC_START};
pub use capture::*;
pub use maps::*;
pub use names::*;
pub use verdict::{Protocol, Reason, Tables, Verdict, decide};
