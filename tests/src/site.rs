//! What a lab makes on the machine itself: a directory and its cgroups.

use procfs_core::{FromRead, ProcessCGroups, process::MountInfos};
use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// Runs when its input ends, so after a Ctrl-C or a kill of the tests too.
const CLEAN_UP: &str = r#"
read -r nothing
scratch=$1; shift
echo 1 > "$1/cgroup.kill"
for cgroup; do
    for attempt in $(seq 2000); do
        find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null && break
        sleep 0.01
    done
done
rm -rf "$scratch"
for cgroup; do test ! -e "$cgroup" || exit; done
"#;

pub struct Site {
    pub scratch: PathBuf,
    pub cgroup: PathBuf,
    /// Where the machine has the memory and pids controllers in cgroup v1: a cgroup in each.
    pub v1_cgroups: Vec<PathBuf>,
    cleaner: Child,
}

impl Site {
    pub fn new() -> Self {
        // `/tmp` may be a tmpfs, which has ID-mapped mounts only from Linux 6.3.
        let parent = env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
        let scratch =
            tempfile::Builder::new().prefix("egress-lab-").tempdir_in(parent).unwrap().keep();
        let name = scratch.file_name().unwrap();
        let cgroup = own_cgroup(None).expect("the lab needs cgroup v2").join(name);
        let in_v1 =
            ["memory", "pids"].into_iter().filter_map(|controller| own_cgroup(Some(controller)));
        let v1_cgroups: Vec<_> = in_v1.map(|own| own.join(name)).collect();
        let mut cleaner = Command::new("sh");
        cleaner
            .args(["-c", CLEAN_UP, "sh"])
            .args([&scratch, &cgroup])
            .args(&v1_cgroups)
            .stdin(Stdio::piped())
            .process_group(0);
        let cleaner = cleaner.spawn().unwrap();
        v1_cgroups.iter().chain([&cgroup]).for_each(|cgroup| fs::create_dir(cgroup).unwrap());
        Self { scratch, cgroup, v1_cgroups, cleaner }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // Waiting closes its input.
        assert!(self.cleaner.wait().unwrap().success(), "{} is still there", self.cgroup.display());
    }
}

/// In the hierarchy of v1 that has `controller`, or else in v2.
fn own_cgroup(controller: Option<&str>) -> Option<PathBuf> {
    let own =
        ProcessCGroups::from_file("/proc/self/cgroup").unwrap().into_iter().find(|cgroup| {
            controller.map_or(cgroup.hierarchy == 0, |name| {
                cgroup.controllers.iter().any(|own| own == name)
            })
        })?;
    let mount =
        MountInfos::from_file("/proc/self/mountinfo").unwrap().into_iter().find(|mount| {
            controller.map_or(mount.fs_type == "cgroup2", |name| {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(name)
            })
        })?;
    Some(mount.mount_point.join(Path::new(&own.pathname).strip_prefix(mount.root).unwrap()))
}
