//! Carries out operations: in this process, or through the agent for a member of the group `egress`.

use anyhow::{Context, Result, ensure};
use egress_api::{Operation, RecordQuery, Reply, Session};
use egress_audit::LogLine;
use egress_supervisor::{
    node::OTHER_VERSION,
    operations::{Operator, Records},
    state::{Locations, READERS_SOCKET, account, directory::DEFAULT_PATH},
};
use egress_sys as sys;
use rustix::process;
use std::os::{fd::OwnedFd, unix::net::UnixStream};

pub struct Client {
    operator: Operator,
    /// It takes the operations that only read.
    agent: Option<Session>,
}

/// The records that a command has asked for.
pub enum RecordStream<'c> {
    Own(Box<Records>),
    /// With the operation that gets the next ones.
    FromAgent(&'c Session, Operation),
}

impl Client {
    /// Makes one that has only this process's own rights.
    pub fn direct(locations: &Locations) -> Self {
        let name = account::name_of(process::geteuid().as_raw(), std::env::var("SUDO_USER").ok());
        Self { operator: Operator { locations: locations.clone(), name }, agent: None }
    }

    pub fn new(locations: &Locations) -> Result<Self> {
        let mut groups = process::getgroups()?.into_iter().chain([process::getegid()]);
        let is_reader =
            account::readers().is_some_and(|readers| groups.any(|gid| gid.as_raw() == readers));
        let needs_agent =
            is_reader && locations.state_dir.read_dir().is_err() && !process::geteuid().is_root();
        let agent = needs_agent.then(|| UnixStream::connect(READERS_SOCKET).ok()).flatten();
        let client = Self {
            agent: agent.map(|socket| OwnedFd::from(socket).into()),
            ..Self::direct(locations)
        };
        if client.agent.is_some() && locations.state_dir != *DEFAULT_PATH {
            let theirs = client.call(Operation::Status, Reply::try_as_status)?.state_dir;
            ensure!(
                theirs.as_ref() == Some(&locations.state_dir),
                "the agent has another state directory; run this with sudo"
            );
        }
        Ok(client)
    }

    /// `expected` takes the answer out of the reply that this operation gets.
    pub fn call<T>(
        &self,
        operation: Operation,
        expected: impl FnOnce(Reply) -> Option<T>,
    ) -> Result<T> {
        let reply = match self.agent.as_ref().filter(|_| operation.only_reads()) {
            Some(agent) => {
                // If the agent has refused this process already, that is what comes next.
                let _ = agent.send(&operation, &[]);
                agent.expect("the agent")?.0?
            }
            None => self.operator.perform(operation)?,
        };
        expected(reply).context(OTHER_VERSION)
    }

    pub fn records(&self, query: RecordQuery) -> Result<RecordStream<'_>> {
        Ok(match &self.agent {
            Some(agent) => RecordStream::FromAgent(agent, Operation::Records(query)),
            None => {
                RecordStream::Own(Records::open(&self.operator.locations.state_dir, &query)?.into())
            }
        })
    }
}

impl RecordStream<'_> {
    /// Hands `each` those that are new, with their lines, and says what it has had to pass over.
    pub fn read(&mut self, each: impl FnMut(&LogLine, &[u8]) -> Result<()>) -> Result<()> {
        self.read_quietly(each).map(|warnings| warnings.iter().for_each(sys::warn))
    }

    /// The same, but it returns what it would have said.
    pub fn read_quietly(
        &mut self,
        mut each: impl FnMut(&LogLine, &[u8]) -> Result<()>,
    ) -> Result<Vec<String>> {
        let (agent, next) = match self {
            Self::Own(records) => return records.read(|record, line, _| each(record, line)),
            Self::FromAgent(agent, next) => {
                (agent, std::mem::replace(next, Operation::MoreRecords))
            }
        };
        let _ = agent.send(&next, &[]);
        loop {
            let batch = agent.expect("the agent")?.0?.try_as_records().context(OTHER_VERSION)?;
            for (_, line) in &batch.lines {
                each(&LogLine::parse(line.as_bytes()).context(OTHER_VERSION)?, line.as_bytes())?;
            }
            if batch.is_last {
                return Ok(batch.warnings);
            }
        }
    }
}
