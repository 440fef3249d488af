//! The job's own home: an empty directory on disk, with the user's tools and settings in it.

use crate::{
    Setup,
    overlay::{self, Changes},
    stage::Stage,
    store::{self, Claimed, Owner},
    tree,
};
use anyhow::{Context, Result};
use egress_init::Mount;
use egress_kernel::mount;
use egress_sys::{self as sys, Ids};
use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// Where changes to the tools go if the state directory cannot hold an overlay's.
const FALLBACK_OPTIONS: &str = "mode=700,size=25%";
const MAX_SEARCH_DEPTH: usize = 16;

pub struct Home {
    kept: Option<Claimed>,
    /// One run at a time keeps what it adds to the tools and caches.
    kept_changes: Option<Claimed>,
    /// The job's directory, or the kept one.
    directory: PathBuf,
    /// Each directory of the job's own, and its mount in which no symlink can be followed.
    own: Vec<(PathBuf, PathBuf)>,
}

impl Home {
    pub fn prepare(
        setup: &Setup,
        job: &Path,
        stage: &mut Stage,
        mounts: &mut Vec<Mount>,
    ) -> Result<Self> {
        let owner = Owner { uid: setup.worker.ids.uid, project: setup.workspace.clone() };
        let kept =
            setup.home.is_kept.then(|| store::kept_home(&setup.state_dir, &owner)).transpose()?;
        let directory = kept.as_ref().map_or(job, |kept| &kept.path).to_owned();
        fs::create_dir_all(directory.join("tools"))?;
        let kept_changes = kept.as_ref().and_then(|kept| store::try_lock(&kept.path.join("tools")));
        let mut home = Self { kept, kept_changes, directory, own: Vec::new() };
        for target in setup.home.path.iter().chain(&setup.home.empty) {
            let is_home = setup.home.path.as_ref() == Some(target);
            let source =
                home.directory.join(if is_home { "home".into() } else { store::name_for(target) });
            make_own(&source, setup.worker.ids)?;
            mounts.push(Mount::own(stage.add(tree::open(&source)?)?, target));
            home.own.push((
                target.clone(),
                stage.add(mount::copy_without_symlinks(mount::locate(&source)?)?)?,
            ));
        }
        for (path, text) in &setup.home.settings {
            home.provide(path, text, setup.worker.ids)
                .with_context(|| format!("cannot give the job its own {}", path.display()))?;
        }
        home.show_tools(setup, job, stage, mounts)?;
        Ok(home)
    }

    /// Where the changes that are held back from the workspace are kept, if the home is.
    pub fn kept_holds(&self) -> Option<PathBuf> {
        self.kept.as_ref().map(|kept| kept.path.join("held"))
    }

    /// Names what the job has put in a home that is not kept, but for tools' own directories.
    pub fn discarded(&self, setup: &Setup) -> Vec<String> {
        let Some((home, staged)) =
            self.own.first().filter(|_| setup.home.path.is_some() && self.kept.is_none())
        else {
            return Vec::new();
        };
        let is_tools = |path: &Path| {
            setup.home.tools.iter().any(|tool| tool.starts_with(path)) || path == home.join("go")
        };
        let has_work = |top: &Path| {
            let mut entries = WalkDir::new(top).max_depth(MAX_SEARCH_DEPTH).into_iter().flatten();
            entries
                .any(|entry| entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0))
        };
        let names: BTreeSet<_> = staged
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name())
            .collect();
        let plain = names.iter().filter(|name| !name.as_encoded_bytes().starts_with(b"."));
        plain
            .filter(|name| !is_tools(&home.join(name)) && has_work(&staged.join(name)))
            .map(|name| format!("discarded {:?} with the job's home; to keep it, name it with --rw, or pass --keep-home", home.join(name)))
            .collect()
    }

    /// In a kept home, the job's own version of the file stays until the host's changes.
    fn provide(&self, path: &Path, text: &[u8], user: Ids) -> Result<()> {
        let places = self
            .own
            .iter()
            .filter_map(|(target, staged)| Some((staged, path.strip_prefix(target).ok()?)));
        let Some((staged, relative)) = places.min_by_key(|(_, relative)| relative.iter().count())
        else {
            return Ok(());
        };
        let (place, given) =
            (staged.join(relative), self.directory.join("settings").join(store::name_for(path)));
        if self.kept.is_some() && place.exists() && fs::read(&given).is_ok_and(|last| last == text)
        {
            return Ok(());
        }
        let parent = mount::make_place(
            File::open(staged)?,
            relative.parent().unwrap_or(Path::new("")),
            true,
            Some(user),
        )?;
        let place = sys::path_of(&parent).join(relative.file_name().unwrap_or_default());
        sys::as_user(user, || {
            let permissions = fs::Permissions::from_mode(0o644);
            let mut file = tempfile::Builder::new()
                .permissions(permissions)
                .tempfile_in(sys::path_of(&parent))?;
            io::Write::write_all(&mut file, text)?;
            file.persist(place).map(drop).map_err(io::Error::from)
        })?;
        if self.kept.is_some() {
            fs::create_dir_all(self.directory.join("settings"))
                .and_then(|()| fs::write(given, text))?;
        }
        Ok(())
    }

    fn show_tools(
        &self,
        setup: &Setup,
        job: &Path,
        stage: &mut Stage,
        mounts: &mut Vec<Mount>,
    ) -> Result<()> {
        let home = &setup.home;
        let mapping = home
            .owner
            .filter(|_| !home.tools.is_empty())
            .and_then(|owner| tree::swapping(owner, setup.worker.ids).ok());
        let uppers = self.kept_changes.as_ref().map_or(job.join("tools"), |kept| kept.path.clone());
        let mut in_memory = None;
        let tools = overlay::with_mounts_beneath(&home.tools)?;
        for tool in tools
            .iter()
            .filter(|tool| tool.is_dir() && !setup.hidden.iter().any(|path| tool.starts_with(path)))
        {
            let mut source = tool.clone();
            if let Some(mapping) =
                mapping.as_ref().filter(|_| home.path.iter().any(|home| tool.starts_with(home)))
            {
                let copy = tree::open(tool)?;
                // Without such mounts, the worker reads as much of it as any user may.
                let _ = mount::map_owners(&copy, mapping);
                source = stage.add(copy)?;
            }
            let absent: Vec<_> =
                setup.hidden.iter().filter_map(|path| path.strip_prefix(tool).ok()).collect();
            let (place, name) = (stage.place(), store::name_for(tool));
            let changes = |uppers: &Path, works: &Path, is_volatile| Changes {
                upper: uppers.join(&name),
                work: works.join("work").join(&name),
                is_volatile,
            };
            let on_disk = changes(&uppers, job, self.kept_changes.is_none());
            if in_memory.is_none()
                && overlay::mount(&source, &absent, Some(&on_disk), &place).is_err()
            {
                let memory = in_memory.insert(stage.place());
                fs::create_dir(&*memory)?;
                mount::new("tmpfs", memory, rustix::mount::MountFlags::NODEV, FALLBACK_OPTIONS)?;
            }
            let shown = in_memory.as_ref().map_or(Ok(()), |memory| {
                overlay::mount(&source, &absent, Some(&changes(memory, memory, true)), &place)
            });
            mounts.push(Mount::new(
                match shown {
                    Ok(()) => place,
                    Err(_) if absent.is_empty() => stage.add(tree::open_read_only(&source)?)?,
                    Err(error) => {
                        return Err(error.context(format!(
                            "cannot show {} without its secrets",
                            tool.display()
                        )));
                    }
                },
                tool,
            ));
        }
        Ok(())
    }
}

pub(super) fn make_own(directory: &Path, user: Ids) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    chown(directory, Some(user.uid), Some(user.gid))
}
