//! The file system as the worker sees it.

use super::{PRIVATE_DIRECTORIES, PRIVATE_HOME, Spec, guard::Guards, mount, workspace::Workspace};
use anyhow::{Context, Result};
use rustix::{
    fs::Mode,
    mount::{MountFlags, MountPropagationFlags},
};
use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, chown},
    },
    path::{Path, PathBuf},
};

/// Root's own corner of the private `/run`, for the files that are mounted elsewhere.
const STAGING: &str = "/run/egress/staging";

pub struct View {
    pub guards: Guards,
    /// The workspace's files are stored under another ID than the worker's.
    pub writes_as_another: bool,
}

/// Call it in a new mount namespace.
pub fn build(spec: &Spec) -> Result<View> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // A mount that the host made later would arrive writable.
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // What the worker could write outside its workspace, the host would later run. This covers the
    // cgroups too, some of which a user may own. The workspace is taken first, to stay as it is.
    let workspace = Workspace::detach(spec)?;
    mount::make_read_only(mount::locate(Path::new("/"))?)
        .context("cannot make the host's files read-only")?;
    mount::new("proc", Path::new("/proc"), MountFlags::NODEV | MountFlags::NOEXEC, "")?;
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    for (directory, mode) in
        PRIVATE_DIRECTORIES.map(|(directory, mode)| (Path::new(directory), mode))
    {
        if is_directory(directory) {
            mount::empty_directory(directory, mode)?;
        }
    }
    for (kind, directory, options) in
        [("devpts", "/dev/pts", "ptmxmode=0666"), ("mqueue", "/dev/mqueue", "")]
    {
        if is_directory(Path::new(directory)) {
            mount::new(kind, Path::new(directory), MountFlags::NOEXEC, options)?;
        }
    }
    fs::create_dir_all(PRIVATE_HOME)?;
    chown(PRIVATE_HOME, Some(spec.user.uid), Some(spec.user.gid))?;
    fs::DirBuilder::new().mode(0o700).create(STAGING)?;
    if let Some(home) = &spec.home {
        overlay(home).with_context(|| {
            format!(
                "cannot overlay {}; pass `--env HOME={PRIVATE_HOME}` to do without it",
                home.display()
            )
        })?;
        // Beside the workspace, as in `../.git`, a write should fail and not seem to work.
        let top = spec.workspace.ancestors().skip(1).find(|parent| parent.parent() == Some(home));
        top.map(mount::locate).transpose()?.map(|top| mount::cover(&top, &top)).transpose()?;
    }
    let writes_as_another = workspace.attach(spec)?;
    for (index, (path, text)) in spec.files.iter().enumerate() {
        provide(path, text, &Path::new(STAGING).join(index.to_string()))
            .with_context(|| format!("cannot give the worker its own {}", path.display()))?;
    }
    for home in spec.home.iter().map(PathBuf::as_path).chain([Path::new(PRIVATE_HOME)]) {
        provide_nss(home, spec).context("cannot give the worker its NSS database")?;
    }
    Ok(View { guards: Guards::place(spec, Path::new(STAGING))?, writes_as_another })
}

/// Lets tools write their caches to `home`, in memory and for this job only. The overlay also has
/// inodes of its own, so no socket there leads to the host's, whenever it was made.
fn overlay(home: &Path) -> Result<()> {
    let lower = File::from(mount::locate(home)?);
    let found = lower.metadata()?;
    let (upper, work) = (format!("{STAGING}/home"), format!("{STAGING}/work"));
    fs::create_dir(&work)?;
    fs::create_dir(&upper)?;
    fs::set_permissions(&upper, found.permissions())?;
    chown(&upper, Some(found.uid()), Some(found.gid()))?;
    // By descriptor, since a comma or a colon in its name would be taken for a separator.
    let options = format!(
        "lowerdir=/proc/self/fd/{},upperdir={upper},workdir={work},redirect_dir=on",
        lower.as_raw_fd()
    );
    mount::new("overlay", home, MountFlags::NODEV, &options)
}

/// In place of the user's own, whose private keys are then out of sight too.
fn provide_nss(home: &Path, Spec { user, nss_database, workspace, .. }: &Spec) -> Result<()> {
    let own = |path: &Path| chown(path, Some(user.uid), Some(user.gid));
    let (parent, directory) = (home.join(".pki"), home.join(".pki/nssdb"));
    for place in [&parent, &directory] {
        match place.symlink_metadata() {
            // It could lead anywhere, and what is made in the workspace would outlast the job.
            Ok(found) if !found.is_dir() || workspace.starts_with(place) => return Ok(()),
            Ok(_) => {}
            Err(_) => fs::create_dir(place).and_then(|()| own(place))?,
        }
    }
    mount::empty_directory(&directory, 0o700)?;
    let copy = directory.join(nss_database.file_name().unwrap_or_default());
    fs::copy(nss_database, &copy)?;
    Ok(own(&copy).and(own(&directory))?)
}

fn provide(path: &Path, text: &[u8], staged: &Path) -> Result<()> {
    if path.starts_with("/run") {
        path.parent().map(fs::create_dir_all).transpose()?;
        return Ok(fs::write(path, text)?);
    }
    fs::write(staged, text)?;
    Ok(mount::cover(mount::locate(staged)?, mount::locate(path)?)?)
}
