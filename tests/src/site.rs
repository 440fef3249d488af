//! The two things that a lab makes on the machine itself: a directory and a cgroup.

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
echo 1 > "$1/cgroup.kill"
for attempt in $(seq 2000); do
    find "$1" -depth -type d -exec rmdir {} + 2>/dev/null && break
    sleep 0.01
done
rm -rf "$2"
test ! -e "$1"
"#;

pub struct Site {
    pub scratch: PathBuf,
    pub cgroup: PathBuf,
    cleaner: Child,
}

impl Site {
    pub fn new() -> Self {
        // `/tmp` may be a tmpfs, which has ID-mapped mounts only from Linux 6.3.
        let parent = env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
        let scratch =
            tempfile::Builder::new().prefix("egress-lab-").tempdir_in(parent).unwrap().keep();
        let cgroup = own_cgroup().join(scratch.file_name().unwrap());
        let mut cleaner = Command::new("sh");
        cleaner
            .args(["-c", CLEAN_UP, "sh"])
            .args([&cgroup, &scratch])
            .stdin(Stdio::piped())
            .process_group(0);
        let cleaner = cleaner.spawn().unwrap();
        fs::create_dir(&cgroup).unwrap();
        Self { scratch, cgroup, cleaner }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // Waiting closes its input.
        assert!(self.cleaner.wait().unwrap().success(), "{} is still there", self.cgroup.display());
    }
}

fn own_cgroup() -> PathBuf {
    let own = ProcessCGroups::from_file("/proc/self/cgroup")
        .unwrap()
        .into_iter()
        .find(|cgroup| cgroup.hierarchy == 0);
    let mount = MountInfos::from_file("/proc/self/mountinfo")
        .unwrap()
        .into_iter()
        .find(|mount| mount.fs_type == "cgroup2");
    let (own, mount) = own.zip(mount).expect("the lab needs cgroup v2");
    mount.mount_point.join(Path::new(&own.pathname).strip_prefix(mount.root).unwrap())
}
