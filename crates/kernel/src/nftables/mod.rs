//! The nftables table that confines interfaces.

pub mod firewall;
pub mod log_group;
mod ruleset;
mod table;
