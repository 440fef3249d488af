//! The commands of several steps that the command line calls.

pub mod attach;
pub mod doctor;
pub mod pod;
mod prober;
pub mod publish;
pub mod setup;
pub mod teardown;
pub mod verify;
