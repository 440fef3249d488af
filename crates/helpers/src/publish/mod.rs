//! The publication gate: an unprivileged process that reads a job's commits, and may push them.
//!
//! git only looks objects up. Each is hashed here before it is believed, and only those that were
//! checked are sent, so nothing else in the repository has a say.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gate;
mod github;
mod large_files;
mod lfs;
mod objects;
mod protected;
mod trees;
mod workflows;

use self::{gate::Gate, large_files::LargeFiles, objects::Objects};
use anyhow::Result;
use egress_ipc::publisher::{Outcome, PublishRequest};
use egress_sys::{
    self as sys, Channel,
    jail::{self, Jail},
};

pub fn main() -> Result<()> {
    let supervisor = Channel::<Result<Outcome, String>, PublishRequest>::from_stdin()?;
    let (PublishRequest { user, revisions, destination }, descriptors) =
        supervisor.expect("the supervisor")?;
    user.map(sys::leave_root).transpose()?;
    jail::enter(Jail::Client)?;
    let [questions, answers, store] = sys::take(descriptors)?;
    let mut objects = Objects::new([questions, answers]);
    let outcome = Gate::new(&mut objects, &revisions).and_then(|gate| match destination {
        None => gate.check(),
        Some(destination) => gate.push(&destination, &LargeFiles(store.into())),
    });
    supervisor.send(&outcome.map_err(|error| format!("{error:#}")), &[])
}
