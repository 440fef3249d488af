//! The connections to the API, and those of commands that read without root.
//!
//! Each has a thread here, which knows who is calling. One to the API also has a jailed process, which reads the HTTP.

use crate::{
    node::{Node, Peer},
    operations::{NOT_A_READER, Operator, Records},
    state::{Locations, READERS_SOCKET, account},
};
use anyhow::{Context, Result, ensure};
use egress_api::{ApiError, Code, Operation, RecordBatch, Reply, routes};
use egress_sys::{self as sys, Channel, Helper, Ids};
use std::{
    fs::{self, Permissions},
    mem,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    thread::{self, JoinHandle},
    time::Duration,
};

const SOCKETS: [&str; 2] = [routes::SOCKET, READERS_SOCKET];
const BATCH_BYTES: usize = 256 << 10;
/// A caller with no rights is kept only for as long as it takes to tell it so.
const STRANGER_TIME: Duration = Duration::from_secs(5);

type Caller = Channel<Result<Reply, ApiError>, Operation>;

pub struct Sessions {
    listeners: [UnixListener; 2],
    locations: Locations,
    open: Vec<(Rights, JoinHandle<()>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Rights {
    All,
    Read,
    None,
}

struct Session {
    rights: Rights,
    /// Why it may do no more than that.
    limit: String,
    operator: Operator,
    records: Option<Records>,
}

impl Sessions {
    /// Anyone may connect, so that a caller hears why it is refused, and the group may be made later.
    pub fn listen(locations: Locations) -> Result<Self> {
        let [api, readers] = SOCKETS.map(|path| {
            let listener = sys::listen_for_root(path.as_ref())?;
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            anyhow::Ok(listener)
        });
        Ok(Self { listeners: [api?, readers?], locations, open: Vec::new() })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.listeners.each_ref().map(AsFd::as_fd)
    }

    /// `is_called` goes with [`Self::descriptors`]. A failure concerns only that caller.
    pub fn accept(&mut self, is_called: [bool; 2], node: &Node) {
        for index in (0..SOCKETS.len()).filter(|index| is_called[*index]) {
            match self.listeners[index].accept() {
                Ok((socket, _)) => drop(self.start(socket, SOCKETS[index] == routes::SOCKET, node)),
                // Most likely there is no descriptor left, and the caller is still waiting.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn start(&mut self, socket: UnixStream, speaks_http: bool, node: &Node) -> Result<()> {
        let peer = node.identify(&socket);
        let name = peer.as_ref().map(|peer| account::name_of(peer.uid, None)).unwrap_or_default();
        let (mut rights, mut limit) = match peer {
            Ok(Peer { uid: 0, .. }) => (Rights::All, String::new()),
            Ok(Peer { is_reader: true, .. }) => {
                (Rights::Read, "the group `egress` may only read; this needs root".into())
            }
            Ok(_) => (Rights::None, NOT_A_READER.into()),
            Err(objection) => (Rights::None, objection.message),
        };
        self.open.retain(|(_, thread)| !thread.is_finished());
        let has_room = |rights: Rights| {
            self.open.iter().filter(|(own, _)| *own == rights).count() < rights.max_sessions()
        };
        if !has_room(rights) {
            (rights, limit) = (
                Rights::None,
                format!("at most {} connections may be open; close some", rights.max_sessions()),
            );
        }
        ensure!(has_room(rights), "too many strangers are calling");
        let session = Session {
            rights,
            limit,
            operator: Operator { locations: self.locations.clone(), name },
            records: None,
        };
        let serve = move || {
            drop(if speaks_http {
                session.serve_http(socket)
            } else {
                session.serve(socket.into())
            })
        };
        self.open
            .push((rights, thread::Builder::new().name("egress-session".into()).spawn(serve)?));
        Ok(())
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        for path in SOCKETS {
            // One that stays only refuses connections.
            let _ = fs::remove_file(path);
        }
    }
}

impl Rights {
    /// Each has a number of its own, so that none can keep out those who have more.
    fn max_sessions(self) -> usize {
        match self {
            Self::All => 512,
            Self::Read => 64,
            Self::None => 16,
        }
    }
}

impl Session {
    fn serve_http(self, client: UnixStream) -> Result<()> {
        let (channel, theirs) = Channel::<Ids, ()>::pair()?;
        let _helper = Helper::spawn("api", theirs)?;
        channel.send(&account::user()?, &[client.as_fd()])?;
        drop(client);
        self.serve(channel.as_fd().try_clone_to_owned()?)
    }

    fn serve(mut self, socket: OwnedFd) -> Result<()> {
        let caller = Caller::from(socket);
        let caller = &if self.rights == Rights::All { caller } else { caller.for_small_messages() };
        if self.rights == Rights::None {
            caller.set_timeout(STRANGER_TIME)?;
            // What it sends is never read.
            sys::wait_readable([caller.as_fd()], Some(STRANGER_TIME))?;
            caller.send(&Err(Code::Forbidden.because(&self.limit)), &[])?;
            return Ok(sys::wait_for(
                [(caller.as_fd(), rustix::event::PollFlags::empty())],
                Some(STRANGER_TIME),
            )
            .map(drop)?);
        }
        while let Some((operation, _)) = caller.receive()? {
            let reply = self.carry_out(operation, caller);
            caller.send(&reply.map_err(ApiError::from), &[])?;
        }
        Ok(())
    }

    fn carry_out(&mut self, operation: Operation, caller: &Caller) -> Result<Reply> {
        ensure!(
            self.rights == Rights::All || operation.only_reads(),
            Code::Forbidden.because(&self.limit)
        );
        let records = match operation {
            Operation::Records(query) => {
                self.records.insert(Records::open(&self.operator.locations.state_dir, &query)?)
            }
            Operation::MoreRecords => {
                self.records.as_mut().context("no records have been asked for")?
            }
            other => return self.operator.perform(other),
        };
        let (mut batch, mut bytes) = (RecordBatch::default(), 0);
        let warnings = records.read(|record, line, position| {
            batch.lines.push((position.cursor(record), String::from_utf8_lossy(line).into()));
            bytes += line.len();
            if bytes < BATCH_BYTES {
                return Ok(());
            }
            bytes = 0;
            caller.send(&Ok(Reply::Records(mem::take(&mut batch))), &[])
        })?;
        Ok(Reply::Records(RecordBatch { is_last: true, warnings, ..batch }))
    }
}
