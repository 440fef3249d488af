//! Which limit a sandbox that is short of memory has reached.

use egress_policy::Limit;
use egress_sys::Account;

pub fn memory_limit(account: &Account) -> Limit {
    if account.is_bound_by_node() { Limit::NodeMemoryMib } else { Limit::MemoryMib }
}
