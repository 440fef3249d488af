//! The node's CA and, during a rotation, the one before it.
//!
//! A running worker has its roots in memory, or in a copy. So a sandbox goes on being signed for by
//! the CA that it began with, while its files come to hold both.

use crate::state::directory::{CA_CERTIFICATE, CA_KEY, OLD_CA, StateDir};
use anyhow::{Context, Result, ensure};
use egress_ipc::ca::{Ca, CaId};
use jiff::Timestamp;
use std::time::SystemTime;
use zeroize::Zeroizing;

#[derive(Clone, PartialEq)]
pub struct CaSet {
    pub current: Ca,
    pub old: Option<Ca>,
}

impl CaSet {
    /// The first use makes a CA, and a use near its expiry the next.
    pub fn load(state: &StateDir) -> Result<Self> {
        match Self::read(state)? {
            Some(found) if found.is_due(Timestamp::now()) => found.succeed(state),
            Some(found) => {
                let expiry = found.current.expiry();
                ensure!(
                    Timestamp::now() < expiry,
                    "the CA expired at {expiry}; set the clock, or run `egress setup --retire-ca` to make room for the next"
                );
                Ok(found)
            }
            None => Self::make(state),
        }
    }

    /// Changes nothing.
    pub fn read(state: &StateDir) -> Result<Option<Self>> {
        // The certificate is written last, so a key without one has never signed anything.
        let Some(certificate) = state.read_public(CA_CERTIFICATE)? else { return Ok(None) };
        let place = state.shown().display();
        let key = Zeroizing::new(state.read_private(CA_KEY)?.unwrap_or_default());
        let current = Ca::parse(certificate, &key);
        let current = current.with_context(|| {
            format!(
                "cannot use the CA in {place}; restore it, or remove ca.crt to have a new one made"
            )
        })?;
        ensure!(
            current.start() <= Timestamp::now(),
            "the CA in {place} is valid only from {}; set the clock, or remove ca.crt to have a new one made",
            current.start()
        );
        let old = state.read_private(OLD_CA)?.map(Zeroizing::new).map(|both| {
            let (certificate, key) = both.split_once("\n\n").unwrap_or_default();
            Ca::parse(format!("{certificate}\n"), key)
        });
        let old = old.transpose().with_context(|| {
            format!("cannot use {place}/{OLD_CA}; restore it, or run `egress setup --retire-ca`")
        })?;
        // A rotation was cut short.
        let old = old.filter(|old| old.id != current.id);
        Ok(Some(Self { current, old }))
    }

    pub fn rotate(state: &StateDir) -> Result<Self> {
        let Some(before) = Self::read(state)? else { return Self::make(state) };
        ensure!(
            before.old.is_none(),
            "the last rotation is not finished; restart the workers that are older than it, and run `egress setup --retire-ca`"
        );
        before.succeed(state)
    }

    pub fn retire_old(state: &StateDir) -> Result<()> {
        state.remove(OLD_CA)
    }

    /// For a sandbox that began when `first` was the current one. It is `None` for one that was
    /// stored without that.
    pub fn signer(&self, first: Option<&CaId>, now: Timestamp) -> &Ca {
        let is_older = first != Some(&self.current.id);
        self.old.as_ref().filter(|old| is_older && now < old.expiry()).unwrap_or(&self.current)
    }

    /// The old one is never displaced unasked: it may only be the clock that is wrong.
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.old.is_none() && self.current.is_due_for_renewal(now)
    }

    pub fn all(&self) -> Vec<&Ca> {
        [&self.current].into_iter().chain(&self.old).collect()
    }

    /// A kill at any point leaves this CA as the current one, or as the old one with none after it.
    fn succeed(self, state: &StateDir) -> Result<Self> {
        let Ca { certificate, key, .. } = &self.current;
        let both = Zeroizing::new([certificate.trim(), "\n\n", key.to_pem()?.expose()].concat());
        state.write_private(OLD_CA, &both)?;
        state.remove(CA_CERTIFICATE)?;
        Self::make(state)
    }

    fn make(state: &StateDir) -> Result<Self> {
        let ca = Ca::generate(SystemTime::now())?;
        state.write_private(CA_KEY, ca.key.to_pem()?.expose())?;
        state.write_public(CA_CERTIFICATE, &ca.certificate)?;
        Self::read(state)?.context("the new CA has gone")
    }
}
