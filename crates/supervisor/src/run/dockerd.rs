//! `--docker`: a rootless daemon for one job.
//!
//! It is a second worker: in the job's cgroup and network namespace, with the same view of the files,
//! under a process 1 of its own. So neither it nor a container can reach more than the worker can.

use super::{boundary::Boundary, sandbox::Setting};
use crate::{
    docker::{
        filter::{self, DockerFilter},
        runc,
    },
    pki::trust::{self, JAVA_OPTIONS},
    records::Recorder,
    state::directory::DOCKER_DATA,
};
use anyhow::{Context, Result, bail};
use egress_init::{Control, ControlChannel, Launch, Mount, Spec, SpecChannel};
use egress_ipc::docker::{self, Scope, Setup};
use egress_kernel::{SUBORDINATE_IDS, UserMode};
use egress_policy::SandboxName;
use egress_sys::{self as sys, DEFAULT_SEARCH_PATH, Environment, Helper};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, statfs};
use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File},
    os::{
        fd::AsFd,
        unix::{
            fs::{DirBuilderExt, chown},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

/// Each with the Debian package that has it.
const PROGRAMS: [(&str, &str); 7] = [
    ("runc", "docker.io"),
    ("dockerd", "docker.io"),
    ("iptables", "iptables"),
    ("ip", "iproute2"),
    ("newuidmap", "uidmap"),
    ("rootlesskit", "rootlesskit"),
    ("slirp4netns", "slirp4netns"),
];

/// These three are as the daemon sees them.
const DATA: &str = "/run/egress/docker/data";
const CONFIG: &str = "/run/egress/docker/daemon.json";
const OWN_SOCKET: &str = "/run/daemon.sock";

const START_TIME: Duration = Duration::from_secs(120);

/// The fields are dropped in this order.
pub struct Dockerd {
    pub filter: DockerFilter,
    init: Helper,
    _lifelines: (SpecChannel, ControlChannel),
    listener: UnixListener,
    mounts: File,
    pub data_dir: DockerDataDir,
}

/// What outlasts the daemon's processes. If it is just dropped, its data is removed.
pub struct DockerDataDir {
    directory: PathBuf,
}

impl Dockerd {
    /// Also gives `worker` the filter's socket.
    pub fn start(worker: &mut Spec, setting: &mut Setting, first_id: u32) -> Result<Self> {
        let boundary = &mut *setting.boundary;
        let [runc, ..] = &PROGRAMS.into_iter().map(find).collect::<Result<Vec<_>>>()?[..] else {
            bail!("there is no runc")
        };
        let directory = directory_of(&boundary.state_dir.canonicalize()?, &boundary.name);
        remove_data(&boundary.state_dir, &boundary.name)?;
        boundary.lock.add(&directory)?;
        let data_dir = DockerDataDir { directory: directory.clone() };
        DirBuilder::new().recursive(true).mode(0o700).create(directory.join("data"))?;
        chown(directory.join("data"), Some(worker.user.uid), Some(worker.user.gid))?;
        let listener = filter::listen(&directory.join("socket"))?;
        worker.mounts.push(Mount::read_only(directory.join("socket"), docker::SOCKET.as_ref()));

        let spec = daemon_spec(worker, boundary, runc, &directory, first_id)?;
        let (log, (control, for_init)) =
            (File::create(directory.join("log"))?, ControlChannel::pair()?);
        let streams =
            [for_init, File::open("/dev/null")?.into(), log.try_clone()?.into(), log.into()];
        let (init, lifeline) = setting.start_init(&spec, streams)?;
        let boundary = &mut *setting.boundary;
        control.expect("the daemon's first process")?;
        control.send(&Control::Start { in_foreground: false }, &[])?;
        let mounts = File::open(format!("/proc/{}/ns/mnt", init.pid()))?;
        let setup = Setup {
            user: worker.user,
            daemon: OWN_SOCKET.into(),
            scope: Scope::Own { workspace: worker.workspace.clone() },
        };
        let filter = DockerFilter::start(setup, &listener, Some(&mounts))?;
        let (name, [is_ready, _]) = (
            boundary.name.clone(),
            sys::wait_readable([filter.as_fd(), control.as_fd()], Some(START_TIME))?,
        );
        if !is_ready || !filter.handle_events(&name, &boundary.recorder) {
            let log = String::from_utf8_lossy(&fs::read(directory.join("log"))?).into_owned();
            let last: Vec<_> = log.lines().rev().take(6).collect();
            bail!(
                "--docker: the daemon did not start. Its last words:\n  {}",
                last.into_iter().rev().collect::<Vec<_>>().join("\n  ")
            );
        }
        Ok(Self { filter, init, _lifelines: (lifeline, control), listener, mounts, data_dir })
    }

    /// Call it when the filter reads as readable.
    pub fn handle_events(&mut self, sandbox: &SandboxName, recorder: &Recorder) -> Result<()> {
        if !self.filter.handle_events(sandbox, recorder) {
            self.filter =
                DockerFilter::start(self.filter.setup.clone(), &self.listener, Some(&self.mounts))?;
        }
        Ok(())
    }

    /// Its containers, networks and mounts all end with its first process.
    pub fn kill(self, sandbox: &SandboxName, recorder: &Recorder) -> DockerDataDir {
        self.filter.stop(sandbox, recorder);
        drop(self.init);
        self.data_dir
    }
}

impl DockerDataDir {
    pub fn remove_data(&self) -> Result<()> {
        remove(&self.directory)
    }
}

impl Drop for DockerDataDir {
    fn drop(&mut self) {
        // The run's lock names it, so that a failure is tried again.
        let _ = self.remove_data();
    }
}

/// Returns whether there was any.
pub fn remove_data(state_dir: &Path, sandbox: &SandboxName) -> Result<bool> {
    let directory = directory_of(state_dir, sandbox);
    directory.exists().then(|| remove(&directory)).transpose().map(|removed| removed.is_some())
}

fn remove(directory: &Path) -> Result<()> {
    sys::remove_tree(directory).with_context(|| format!("cannot remove {}", directory.display()))
}

fn directory_of(state_dir: &Path, sandbox: &SandboxName) -> PathBuf {
    state_dir.join(format!("{sandbox}{DOCKER_DATA}"))
}

/// Not on the caller's PATH, which may lead into the workspace.
fn find((program, package): (&str, &str)) -> Result<PathBuf> {
    let found = std::env::split_paths(DEFAULT_SEARCH_PATH)
        .map(|directory| directory.join(program))
        .find(|path| path.exists());
    found.with_context(|| format!("--docker needs {program}; install the package {package}"))
}

/// From Docker 29 on, the default image store takes overlays for granted, and no container starts
/// where they fail. The classic store tries each driver in turn.
fn daemon_config(directory: &Path) -> Result<&'static str> {
    let holds_overlays = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC]
        .contains(&statfs(directory)?.filesystem_type());
    Ok(if holds_overlays { "{}" } else { r#"{"features": {"containerd-snapshotter": false}}"# })
}

fn daemon_spec(
    worker: &Spec,
    boundary: &Boundary,
    runc: &Path,
    directory: &Path,
    first_id: u32,
) -> Result<Spec> {
    let mut spec = worker.clone();
    let inside = |text: &str| text.replace(trust::DIRECTORY, runc::TRUST_INSIDE);
    let mut variables = trust::variables(&boundary.terms.credentials);
    variables.insert(JAVA_OPTIONS.0.into(), JAVA_OPTIONS.1.into());
    let mut files: Vec<(PathBuf, Vec<u8>)> = (spec.files.iter())
        .filter_map(|(path, bytes)| {
            Some((
                Path::new(runc::TRUST).join(path.strip_prefix(trust::DIRECTORY).ok()?),
                bytes.clone(),
            ))
        })
        .collect();
    // These two read no variable for their roots. Covering the image's own bundle would break its updates.
    for (variable, name, text) in [
        ("APT_CONFIG", "apt.conf", format!("Acquire::https::CAInfo \"{}\";\n", trust::BUNDLE_FILE)),
        ("SYSTEM_WGETRC", "wgetrc", format!("ca_certificate = {}\n", trust::BUNDLE_FILE)),
    ] {
        variables.insert(variable.into(), format!("{}/{name}", trust::DIRECTORY));
        files.push((Path::new(runc::TRUST).join(name), inside(&text).into()));
    }
    variables.values_mut().for_each(|value| *value = inside(value));
    let settings =
        runc::Settings { runc: runc.into(), workspace: spec.workspace.clone(), variables };
    files.extend([
        (runc::SETTINGS.into(), serde_json::to_vec(&settings)?),
        (CONFIG.into(), daemon_config(directory)?.into()),
    ]);
    for table in ["/etc/subuid", "/etc/subgid"] {
        let real = Path::new(table)
            .canonicalize()
            .with_context(|| format!("--docker needs {table}; an empty file will do"))?;
        files.push((real, format!("root:1:{SUBORDINATE_IDS}\n").into()));
    }
    spec.files.extend(files);
    spec.mounts.extend([
        Mount::new(directory.join("data"), DATA.as_ref()),
        Mount::read_only(std::env::current_exe()?, runc::WRAPPER.as_ref()),
    ]);
    let wrappers = Path::new(runc::WRAPPER).parent().unwrap_or(Path::new("/")).display();
    let environment = [
        ("PATH", &*format!("{wrappers}:{DEFAULT_SEARCH_PATH}")),
        // The worker can write its own, where the daemon would look for plugins.
        ("HOME", "/run"),
        ("USER", "root"),
        ("XDG_RUNTIME_DIR", "/run"),
        ("SSL_CERT_FILE", trust::BUNDLE_FILE),
    ]
    .map(|(name, value)| (name.into(), value.into()));
    let arguments = format!(
        "--state-dir=/run/rootlesskit --net=slirp4netns --mtu=65520 --slirp4netns-sandbox=auto --slirp4netns-seccomp=auto \
         --disable-host-loopback --port-driver=builtin --propagation=rslave \
         dockerd --rootless --config-file={CONFIG} --data-root={DATA} --host=unix://{OWN_SOCKET} --log-level=warn"
    );
    let arguments = arguments.split_whitespace().map(|word| OsStr::new(word).into()).collect();
    spec.launch = Launch {
        program: "rootlesskit".into(),
        arguments,
        umask: 0o022,
        timeout: None,
        terminal: None,
    };
    (spec.environment, spec.user_mode) =
        (Environment(environment.into()), UserMode::Daemon { first_id });
    Ok(spec)
}
