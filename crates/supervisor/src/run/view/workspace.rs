//! Which directories may be a workspace. The worker can write all of one, whoever owns it.

use std::path::{Path, PathBuf};

/// Why `workspace` would expose the host, if it would. All paths have their symlinks resolved.
pub fn objection(workspace: &Path, homes: &[PathBuf], state_dir: &Path) -> Option<&'static str> {
    let parts: Vec<_> =
        workspace.iter().skip(1).map(|part| part.to_str().unwrap_or_default()).collect();
    let is_home = |path: &Path| {
        path == "/root"
            || path.parent() == Some(Path::new("/home"))
            || homes.iter().any(|home| home == path)
    };
    let is_system = match parts[..] {
        ["usr", "src", _, ..]
        | ["usr", "local", "src", _, ..]
        | ["run", "media", _, _, ..]
        | ["dev", "shm", _, ..] => false,
        []
        | ["home" | "media" | "mnt" | "opt" | "srv" | "tmp" | "var"]
        | ["var", _]
        | ["var", "lib", _] => true,
        ["var", "cache" | "log" | "run" | "spool", ..]
        | ["var", "lib", "dpkg" | "rpm" | "systemd", ..] => true,
        [
            "bin" | "boot" | "dev" | "etc" | "lib" | "lib32" | "lib64" | "proc" | "run" | "sbin"
            | "sys" | "usr",
            ..,
        ] => true,
        _ => false,
    };
    if is_system {
        Some("a system directory")
    } else if is_home(workspace) {
        Some("a whole home directory")
    } else if homes.iter().any(|home| home.starts_with(workspace)) {
        Some("above a home directory")
    } else if workspace.parent().is_some_and(is_home)
        && parts.last().is_some_and(|name| name.starts_with('.'))
    {
        Some("where a user's keys and settings are kept")
    } else if workspace.starts_with(state_dir) {
        Some("in the state directory")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_is_a_workspace_and_the_host_is_not() {
        let objection = |path: &str| {
            objection(Path::new(path), &["/data/people/ann".into()], Path::new("/state"))
        };
        for path in "/ /etc /etc/ssh /usr/local/bin /tmp /var/tmp /var/lib/docker /var/spool/cron /run/user/1000 \
                     /home /home/bob /root /root/.ssh /data /data/people/ann /state/job"
            .split(' ')
        {
            assert!(objection(path).is_some(), "{path}");
        }
        for path in "/work /tmp/job /home/bob/app /root/app /usr/src/app /var/lib/jenkins/workspace/app /var/www/site \
                     /data/people/ann/app /home/bob/.cache/worktrees/app /stately"
            .split(' ')
        {
            assert_eq!(objection(path), None, "{path}");
        }
    }
}
