//! Sets the publisher to work: gives it a way to read the job's objects, and the keys that it needs.

use crate::{
    lifecycle,
    pki::Roots,
    proxy::ResolvedConfig,
    secrets::{Job, RefreshHandle, SecretStore, SourceClient, SourceContext},
    state::{Locations, read_config},
};
use anyhow::{Context, Error, Result, bail, ensure};
use egress_ipc::publisher::{
    Destination, LargeFileChannel, Outcome, Proposal, PublishRequest, PublisherChannel,
};
use egress_kernel::mount;
use egress_policy::{Repository, SandboxName};
use egress_sys::{self as sys, DEFAULT_SEARCH_PATH, Helper, Ids};
use std::{
    fs::{self, File, Permissions},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::Path,
    process::{Command, Stdio},
};
use tempfile::TempDir;
use walkdir::WalkDir;

const MAX_HEAD_BYTES: u64 = 4096;

/// `revisions` are the base and the head.
pub fn check(repository: &Path, revisions: [String; 2]) -> Result<Outcome> {
    run(repository, revisions, None)
}

pub fn push(
    locations: &Locations,
    repository: &Path,
    revisions: [String; 2],
    to: Option<Repository>,
    sandbox: Option<SandboxName>,
    proposal: Proposal,
) -> Result<Outcome> {
    let (mut config, environment) = read_config(locations)?;
    let publish = config.publish.take().with_context(|| {
        format!("add [publish] with a `source` to {}", locations.config_path().display())
    })?;
    let of_sandbox = sandbox
        .as_ref()
        .map(|name| lifecycle::policy_of(locations, name))
        .transpose()?
        .and_then(|flags| flags.repository);
    let named: Vec<_> = [to, of_sandbox, publish.repo].into_iter().flatten().collect();
    let to = named
        .first()
        .context("name the repository with --to OWNER/NAME, or as `repo` under [publish]")?;
    if let Some(other) =
        named.iter().find(|other| !other.to_string().eq_ignore_ascii_case(&to.to_string()))
    {
        bail!("the job's one repository is {other}, and not {to}");
    }
    let roots = Roots::read(&config, &environment)?;
    SecretStore::with(|secrets| {
        // The workers' keys are fetched only so that the commits can be searched for them.
        let resolved = ResolvedConfig::new(
            config,
            &[],
            SourceContext::new(locations, environment),
            &roots,
            secrets.clone(),
        )?;
        let job = Job {
            sandbox: sandbox.map_or_else(|| "publish".parse().map_err(Error::msg), Ok)?,
            repository: Some(to.clone()),
        };
        let fetch = || {
            let refresh = RefreshHandle::start(
                SourceClient::new(
                    publish.credential.value.clone(),
                    Some(job),
                    resolved.context.clone(),
                ),
                &secrets,
            )?;
            anyhow::Ok((
                secrets.first_value(refresh.id).map_err(Error::msg)?.secret.clone(),
                refresh,
            ))
        };
        let (token, _revoked_when_dropped) =
            fetch().with_context(|| format!("{}: [publish]", publish.credential.place))?;
        let destination = Destination {
            route: resolved.node.route.clone(),
            api: publish.api_url,
            git: publish.git_url,
            repository: to.clone(),
            token,
            secrets: secrets.keys().guarded.into_iter().map(|one| one.secret).collect(),
            proposal,
        };
        run(repository, revisions, Some(destination))
    })
}

fn run(
    repository: &Path,
    revisions: [String; 2],
    destination: Option<Destination>,
) -> Result<Outcome> {
    let (view, git_dir, owner) = view_of(repository)
        .with_context(|| format!("cannot use the repository {}", repository.display()))?;
    let is_root = rustix::process::geteuid().is_root();
    let mut git = Command::new("git");
    git.args(["cat-file", "--batch"])
        .current_dir(&view)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    git.env_clear().envs([
        ("PATH", DEFAULT_SEARCH_PATH),
        ("GIT_DIR", "."),
        ("GIT_CONFIG_NOSYSTEM", "1"),
        ("GIT_NO_REPLACE_OBJECTS", "1"),
    ]);
    let mut git = sys::run_as(&mut git, is_root.then_some(owner))
        .spawn()
        .context("cannot run git; install it")?;
    let outcome = git.stdin.take().zip(git.stdout.take()).context("git has no pipes").and_then(
        |(questions, answers)| {
            let (channel, theirs) = PublisherChannel::pair()?;
            let _publisher = Helper::spawn("publisher", theirs)?;
            let request = PublishRequest {
                user: is_root.then(crate::state::account::user).transpose()?,
                revisions,
                destination,
            };
            let (store, their_store) = LargeFileChannel::pair()?;
            channel.send(&request, &[questions.as_fd(), answers.as_fd(), their_store.as_fd()])?;
            drop((request, questions, answers, their_store));
            serve_large_files(&store, &git_dir, owner)?;
            channel.expect("the publisher")?.0.map_err(Error::msg)
        },
    );
    git.kill().and_then(|()| git.wait())?;
    outcome
}

/// Opens the files of Git LFS that the publisher asks for, as their owner, until it has no more to ask.
fn serve_large_files(store: &LargeFileChannel, git_dir: &File, owner: Ids) -> Result<()> {
    while let Some((id, _)) = store.receive()? {
        let open = || {
            let place = File::from(mount::locate_beneath(git_dir, &id.path()).ok()?);
            place.metadata().ok()?.is_file().then(|| File::open(sys::path_of(&place)).ok())?
        };
        let file = sys::as_user(owner, open);
        store.send(&(), file.as_ref().map(AsFd::as_fd).as_slice())?;
    }
    Ok(())
}

/// A repository of our own that has the job's objects and refs, and nothing else of its. Also the
/// job's git directory, and its owner.
fn view_of(repository: &Path) -> Result<(TempDir, File, Ids)> {
    let top = repository.canonicalize()?;
    let theirs = match top.join(".git").symlink_metadata() {
        Ok(found) if found.is_dir() => top.join(".git"),
        Ok(_) => bail!("its .git leads elsewhere; name the repository that it leads to"),
        Err(_) => top,
    };
    ensure!(
        ["HEAD", "objects", "refs"].iter().all(|name| theirs.join(name).exists()),
        "it is not the top of a git repository"
    );
    ensure!(
        !theirs.join("reftable").exists(),
        "its refs are in a reftable; run `git refs migrate --ref-format=files` in the sandbox"
    );
    // Either could pass off another repository of the host's as the job's.
    ensure!(
        theirs.join("objects/info/alternates").symlink_metadata().is_err(),
        "it borrows objects from elsewhere; clone it with --dissociate"
    );
    let view = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
    for name in ["HEAD", "objects", "packed-refs", "refs", "shallow"] {
        let path = theirs.join(name);
        if path.symlink_metadata().is_err() {
            continue;
        }
        for entry in WalkDir::new(&path).follow_root_links(false) {
            let entry = entry?;
            ensure!(
                entry.file_type().is_dir() || entry.file_type().is_file(),
                "{:?} is a link or a special file",
                entry.path()
            );
        }
        // As a symlink, it would be taken for the name of a branch.
        if name != "HEAD" {
            symlink(path, view.path().join(name))?;
        }
    }
    // A commit graph is believed without being checked.
    let config = "[core]\nbare = true\ncommitGraph = false\nmultiPackIndex = false\n";
    for (name, text) in
        [("HEAD", &*sys::read_text(&theirs.join("HEAD"), MAX_HEAD_BYTES)?), ("config", config)]
    {
        let path = view.path().join(name);
        fs::write(&path, text)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))?;
    }
    fs::set_permissions(&view, Permissions::from_mode(0o755))?;
    let owner = theirs.metadata()?;
    Ok((view, File::open(theirs)?, Ids { uid: owner.uid(), gid: owner.gid() }))
}
