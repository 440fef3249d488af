//! All that a job is given of the host's files. It starts empty.

use super::{
    paths::{self, Named},
    repositories::Repositories,
    settings::UserSettings,
    toolchains::{Places, Toolchains, is_within},
};
use crate::run::{Job, identity::Identity};
use egress_files::{Home, Setup, Tree, Worker};
use egress_init::PRIVATE_HOME;
use egress_policy::SandboxName;
use egress_sys::{self as sys, Ids};
use std::path::{Path, PathBuf};

/// Where Chromium looks for the roots that its user trusts.
const NSS_DATABASE: &str = ".pki/nssdb/cert9.db";

pub struct Given {
    pub named: Named,
    pub trees: Vec<Tree>,
    pub home: PathBuf,
    home_owner: Ids,
    pub settings: UserSettings,
    pub toolchains: Toolchains,
    pub repositories: Repositories,
}

impl Given {
    pub fn find(job: &Job, user: &Identity, client: Ids, named: Named, homes: &[PathBuf]) -> Self {
        let (home, home_owner) =
            paths::home(job, user, client).unwrap_or((PRIVATE_HOME.into(), user.ids));
        let (places, visible) =
            (Places { home: &home, environment: &job.environment }, named.all());
        let repositories =
            Repositories::find(&named.writable, &visible, homes, places, &job.locations.state_dir);
        let git_dir = repositories.own.as_ref().map(|own| own.common.join(&own.own));
        // A user's symlink must not have root read a file for them.
        let own_config = repositories.own.as_ref().map(|own| own.common.join("config"));
        let settings = sys::as_user(home_owner, || {
            UserSettings::read(
                places,
                &visible,
                &job.workspace,
                git_dir.as_deref().zip(own_config.as_deref()),
                &repositories.nested,
            )
        });
        let mut toolchains = Toolchains::find(places, &visible, &named.writable);
        for store in settings.stores.iter().filter(|store| !is_within(store, &visible)) {
            match store.canonicalize() {
                Ok(real) if real == *store && !toolchains.show(store) => {
                    toolchains.tools.push(real)
                }
                Err(_) if !store.starts_with(&home) && !toolchains.show(store) => {
                    toolchains.empty.push(store.clone())
                }
                _ => {}
            }
        }
        let stated_home = job.environment.get("HOME").map(PathBuf::from);
        job.options
            .writable
            .iter()
            .chain(&job.options.read_only)
            .chain(&stated_home)
            .for_each(|path| toolchains.link_to(path));
        let trees = [named.trees(), repositories.trees.clone()].concat();
        Self { named, trees, home, home_owner, settings, toolchains, repositories }
    }

    /// Whether the job has the host's file at this real path.
    pub fn has(&self, path: &Path) -> bool {
        let is_gits = self.repositories.private.iter().any(|one| path.starts_with(&one.common));
        self.trees.iter().any(|tree| path.starts_with(&tree.path))
            || self.toolchains.show(path)
            || is_gits
    }

    /// The directories around the workspace in which a write is to fail, and not to seem to work.
    pub fn ways(&self, workspace: &Path) -> Vec<PathBuf> {
        let top = self.repositories.own.as_ref().map(|own| own.top.as_path());
        let is_free = |way: &&Path| {
            let is_used = self
                .toolchains
                .tools
                .iter()
                .chain(self.settings.files.keys())
                .chain(&self.toolchains.empty)
                .any(|path| path.starts_with(way));
            let is_own =
                [Path::new("/tmp"), Path::new("/var/tmp"), Path::new("/dev/shm"), &self.home]
                    .iter()
                    .any(|own| own.starts_with(way));
            !self.has(way) && !is_used && !is_own
        };
        let ways: std::collections::BTreeSet<_> =
            workspace.parent().into_iter().chain(top).filter(is_free).collect();
        ways.into_iter().map(Into::into).collect()
    }

    pub fn setup(
        &self,
        job: &Job,
        name: &SandboxName,
        user: &Identity,
        nss_database: &[u8],
        guarded: [Vec<PathBuf>; 2],
    ) -> std::io::Result<Setup> {
        let [hidden, read_only] = guarded;
        let own_home = Some(self.home.clone())
            .filter(|home| !self.trees.iter().any(|tree| home.starts_with(&tree.path)));
        // `--env HOME=…` may name this one.
        let spare = Some(PathBuf::from(PRIVATE_HOME)).filter(|spare| *spare != self.home);
        let trusted = own_home
            .iter()
            .chain(&spare)
            .map(|home| (home.join(NSS_DATABASE), nss_database.into()));
        let settings =
            self.settings.files.iter().map(|(path, text)| (path.clone(), text.as_bytes().into()));
        Ok(Setup {
            sandbox: name.to_string(),
            state_dir: job.locations.state_dir.canonicalize()?,
            worker: Worker { ids: user.ids, callers_groups: user.callers_groups.clone() },
            umask: job.launch.umask,
            workspace: job.workspace.clone(),
            trees: self.trees.clone(),
            given: self.named.writable[1..].into(),
            system: self.toolchains.system.clone(),
            home: Home {
                settings: settings.chain(trusted).collect(),
                path: own_home,
                is_kept: job.options.keeps_home == Some(true),
                owner: Some(self.home_owner).filter(|owner| owner.uid != user.ids.uid),
                tools: self.toolchains.tools.clone(),
                empty: self.toolchains.empty.iter().cloned().chain(spare).collect(),
            },
            repositories: self.repositories.private.clone(),
            obeyed: self.repositories.obeyed.clone(),
            git_configs: self.repositories.direct_configs.clone(),
            on_commit: self.settings.on_commit.clone(),
            hidden,
            read_only,
        })
    }
}
