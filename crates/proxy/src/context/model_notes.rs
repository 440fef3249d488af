//! What a request to a model adds to its record.

use egress_audit::ModelUse;
use egress_inspect::model::{Inspected, Tokens};
use egress_policy::VariableName;
use std::{
    cell::{Cell, OnceCell},
    collections::BTreeSet,
};

pub struct ModelNotes {
    credential: VariableName,
    pub model: OnceCell<String>,
    removed_tools: OnceCell<String>,
    narrowed_tools: OnceCell<String>,
    /// `None` until something has been counted.
    pub used: Cell<Option<Tokens>>,
    /// What it counts as besides, if it is interrupted now.
    pub reserved: Cell<Tokens>,
    pub is_estimate: Cell<bool>,
}

impl ModelNotes {
    pub fn new(credential: VariableName) -> Self {
        Self {
            credential,
            model: OnceCell::new(),
            removed_tools: OnceCell::new(),
            narrowed_tools: OnceCell::new(),
            used: Cell::default(),
            reserved: Cell::default(),
            is_estimate: Cell::default(),
        }
    }

    /// Of the messages of a WebSocket, the first that names a model or changes a tool counts.
    pub fn add(&self, inspected: &Inspected) {
        if let Some(model) = &inspected.model {
            self.model.get_or_init(|| model.clone());
        }
        let note = |cell: &OnceCell<String>, names: &BTreeSet<&str>| {
            if !names.is_empty() {
                cell.get_or_init(|| Vec::from_iter(names.iter().copied()).join(","));
            }
        };
        note(&self.removed_tools, &inspected.removed_tools);
        note(&self.narrowed_tools, &inspected.narrowed_tools);
    }

    pub fn for_record(&self) -> ModelUse<'_> {
        let reserved = Some(self.reserved.get()).filter(|tokens| tokens.total() > 0);
        let tokens = [self.used.get(), reserved].into_iter().flatten().reduce(|a, b| a + b);
        ModelUse {
            credential: self.credential.as_str(),
            model: self.model.get().map(String::as_str),
            tokens_in: tokens.map(|tokens| tokens.input),
            tokens_out: tokens.map(|tokens| tokens.output),
            is_estimate: self.is_estimate.get() || reserved.is_some(),
            removed_tools: self.removed_tools.get().map(String::as_str),
            narrowed_tools: self.narrowed_tools.get().map(String::as_str),
        }
    }
}
