//! Asks the person at a run's own terminal.

mod dialog;
mod screen;

pub use screen::{Screen, SharedScreen};

use super::{client::Client, pending};
use crate::report::{Escaped, question};
use egress_api::{Question, SandboxFilter};
use egress_policy::SandboxName;
use egress_sys::{self as sys, warn as say};
use jiff::Timestamp;
use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Ctrl-], as a terminal sends it plainly, with kitty's keyboard protocol (also with Num Lock), and with xterm's.
const ESCAPE_KEYS: [&[u8]; 4] = [b"\x1d", b"\x1b[93;5u", b"\x1b[93;133u", b"\x1b[27;5;93~"];

#[derive(Clone)]
pub struct Asker {
    client: Arc<Client>,
    filter: SandboxFilter,
    /// The policy file that an answer can be saved in.
    save_in: Option<PathBuf>,
}

/// The announcements stop when this is dropped.
pub struct Announcer(#[expect(dead_code, reason = "only its closing counts")] mpsc::Sender<()>);

impl Asker {
    pub fn new(client: Client, sandbox: SandboxName, save_in: Option<PathBuf>) -> Self {
        Self { client: client.into(), filter: SandboxFilter { sandbox: Some(sandbox) }, save_in }
    }

    /// Tells of each question that comes, on the screen or else on standard error.
    pub fn announce(&self, screen: Option<SharedScreen>) -> Announcer {
        let (asker, (announcer, stopped)) = (self.clone(), mpsc::channel());
        thread::spawn(move || {
            // A job can make a question come and go, and it is announced only once.
            let mut told = BTreeMap::new();
            while stopped.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                let waiting = asker.waiting();
                let new = Vec::from_iter(waiting.iter().filter(|one| !told.contains_key(&one.id)));
                if tell(screen.as_ref(), &waiting, &new) {
                    told.retain(|_, until| *until > Timestamp::now());
                    told.extend(waiting.into_iter().map(|one| (one.id, one.until)));
                }
            }
        });
        Announcer(announcer)
    }

    /// Nothing waits while the agent is down.
    fn waiting(&self) -> Vec<Question> {
        pending::list(&self.client, &self.filter).unwrap_or_default()
    }
}

/// Returns where the key that opens a question is among `keys`.
pub fn find_escape_key(keys: &[u8]) -> Option<usize> {
    ESCAPE_KEYS.iter().filter_map(|key| memchr::memmem::find(keys, key)).min()
}

/// Returns false if it has to be done later.
fn tell(screen: Option<&SharedScreen>, waiting: &[Question], new: &[&Question]) -> bool {
    if let Some(mut screen) =
        screen.map(|screen| sys::lock(screen)).filter(|screen| screen.has_keyboard)
    {
        let notice = |one: &Question| {
            format!("egress: {} waits; press Ctrl-] to answer", Escaped(&one.host))
        };
        return screen.notify(
            new.first().copied().or(waiting.first()).map(notice).as_deref(),
            !new.is_empty(),
        );
    }
    for one in new {
        let (request, flag, id) = (question::request(one), question::flag(one), &one.id);
        let warnings = String::from_iter(one.warnings.iter().map(|warning| format!(" {warning}")));
        say(format_args!(
            "{request} waits. `egress approve {id}` grants {flag}, and `egress reject {id}` refuses it.{warnings}"
        ));
    }
    true
}
