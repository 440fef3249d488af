//! The tokens that a sandbox has used, and those that its open requests may yet use.

use egress_policy::{Reason, Refusal, VariableName};
use egress_sys as sys;
use std::{collections::BTreeMap, pin::pin, sync::Mutex};
use tokio::sync::Notify;

pub struct TokenCounter {
    by_credential: Mutex<BTreeMap<String, Tally>>,
    has_settled: Notify,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    spent: u64,
    reserved: u64,
}

/// The limits on the requests with one credential.
#[derive(Clone)]
pub struct Budget {
    pub credential: VariableName,
    pub of_credential: Option<u64>,
    pub of_sandbox: Option<u64>,
}

impl Budget {
    pub fn is_set(&self) -> bool {
        self.of_credential.or(self.of_sandbox).is_some()
    }
}

impl TokenCounter {
    pub fn new(spent: BTreeMap<String, u64>) -> Self {
        let tallies = spent.into_iter().map(|(name, spent)| (name, Tally { spent, reserved: 0 }));
        Self { by_credential: Mutex::new(tallies.collect()), has_settled: Notify::new() }
    }

    pub fn check(&self, budget: &Budget) -> Result<(), Refusal> {
        has_room(&sys::lock(&self.by_credential), budget).map(drop)
    }

    /// Waits while the open requests could use up the budget. So only the last one can pass it.
    pub async fn reserve(&self, budget: &Budget, tokens: u64) -> Result<(), Refusal> {
        loop {
            let mut has_settled = pin!(self.has_settled.notified());
            has_settled.as_mut().enable();
            {
                let mut tallies = sys::lock(&self.by_credential);
                if has_room(&tallies, budget)? {
                    tallies.entry(budget.credential.to_string()).or_default().reserved += tokens;
                    return Ok(());
                }
            }
            has_settled.await;
        }
    }

    pub fn reserve_now(&self, credential: &VariableName, tokens: u64) {
        sys::lock(&self.by_credential).entry(credential.to_string()).or_default().reserved +=
            tokens;
    }

    pub fn settle(&self, credential: &VariableName, reserved: u64, used: u64) {
        let mut tallies = sys::lock(&self.by_credential);
        let tally = tallies.entry(credential.to_string()).or_default();
        tally.reserved = tally.reserved.saturating_sub(reserved);
        tally.spent = tally.spent.saturating_add(used);
        self.has_settled.notify_waiters();
    }
}

/// Returns false if that depends on what the open requests will use.
fn has_room(tallies: &BTreeMap<String, Tally>, budget: &Budget) -> Result<bool, Refusal> {
    let name = &budget.credential;
    let own = tallies.get(name.as_str()).copied().unwrap_or_default();
    let all = tallies.values().fold(Tally::default(), |sum, one| Tally {
        spent: sum.spent.saturating_add(one.spent),
        reserved: sum.reserved.saturating_add(one.reserved),
    });
    let mut has_room = true;
    for (limit, tally, is_own) in
        [(budget.of_sandbox, all, false), (budget.of_credential, own, true)]
    {
        let Some(limit) = limit else { continue };
        if tally.spent >= limit {
            let setting = if is_own {
                format!("`max_tokens` under [credentials.{name}] in the config")
            } else {
                "`--max-tokens`".into()
            };
            return Err(Reason::BudgetExhausted.because(format!(
                "This sandbox has used {} tokens, and its budget is {limit}. To go on, raise {setting}.",
                tally.spent
            )));
        }
        has_room &= tally.spent.saturating_add(tally.reserved) < limit;
    }
    Ok(has_room)
}
