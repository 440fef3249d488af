//! Charges the tokens of one request, or of one WebSocket, to its sandbox and its record.

use crate::{
    context::RequestContext,
    sandbox::{Budget, TokenCounter},
};
use egress_inspect::model::Tokens;
use egress_policy::Refusal;
use std::{cell::RefCell, rc::Rc, time::Duration};

/// Under a budget, an answer is read on for this long after the worker has left, to learn what it
/// used. Most end by then, and the others count as their worst case.
pub const LISTENING_TIME: Duration = Duration::from_secs(30);

pub struct Meter {
    pub context: Rc<RequestContext>,
    pub budget: RefCell<Budget>,
    /// The worst case of each answer that is awaited, the largest first. There are none without a budget.
    reservations: RefCell<Vec<Tokens>>,
}

impl Meter {
    pub fn new(context: Rc<RequestContext>, budget: Budget) -> Self {
        Self { context, budget: budget.into(), reservations: RefCell::default() }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        self.counter().check(&self.budget.borrow())
    }

    pub async fn reserve(&self, worst_case: Tokens) -> Result<(), Refusal> {
        let budget = self.budget.borrow().clone();
        if budget.is_set() {
            self.counter().reserve(&budget, worst_case.total()).await?;
            self.add_reservation(worst_case);
        }
        Ok(())
    }

    /// Reserves with no wait, for an answer that the provider has begun unasked.
    pub fn reserve_now(&self, worst_case: Tokens) {
        let budget = self.budget.borrow();
        if budget.is_set() {
            self.counter().reserve_now(&budget.credential, worst_case.total());
            self.add_reservation(worst_case);
        }
    }

    pub fn reservations(&self) -> usize {
        self.reservations.borrow().len()
    }

    /// Returns the smallest. Answers may end in any order, so that is the one to give up first.
    pub fn next_reservation(&self) -> Option<Tokens> {
        self.reservations.borrow().last().copied()
    }

    /// Counts what an answer has used, if anything, in place of a reservation.
    pub fn settle(&self, used: Option<Tokens>, is_estimate: bool) {
        let reserved = self.reservations.borrow_mut().pop().unwrap_or_default();
        self.note_reservations();
        self.charge(reserved, used, is_estimate);
    }

    pub fn charge(&self, reserved: Tokens, used: Option<Tokens>, is_estimate: bool) {
        let credential = &self.budget.borrow().credential;
        self.counter().settle(credential, reserved.total(), used.unwrap_or_default().total());
        if let (Some(notes), Some(used)) = (self.context.model.get(), used) {
            notes.used.update(|before| Some(before.unwrap_or_default() + used));
            notes.is_estimate.update(|before| before || is_estimate);
        }
    }

    fn counter(&self) -> &TokenCounter {
        &self.context.downstream.shard.sandbox.tokens
    }

    fn add_reservation(&self, worst_case: Tokens) {
        let place =
            self.reservations.borrow().partition_point(|one| one.total() > worst_case.total());
        self.reservations.borrow_mut().insert(place, worst_case);
        self.note_reservations();
    }

    fn note_reservations(&self) {
        if let Some(notes) = self.context.model.get() {
            let all = self.reservations.borrow();
            notes.reserved.set(all.iter().fold(Tokens::default(), |sum, one| sum + *one));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        while let Some(worst_case) = self.next_reservation() {
            self.settle(self.context.has_been_sent().then_some(worst_case), true);
        }
    }
}
