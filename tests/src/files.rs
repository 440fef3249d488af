//! The lab's own view of the machine's files. Nothing that it writes there reaches the machine.

use crate::{ALICE, BOB, Pki, RUST, TEAM, TOOLS, WORKSPACE, address};
use rustix::{
    fs::CWD,
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags},
};
use std::{
    ffi::CString,
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{PermissionsExt, chown, symlink},
    path::Path,
};

/// Call it in a new mount namespace.
pub fn furnish(scratch: &Path, egress: &Path, pki: &Pki) {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let directory = |name: &str, mode| {
        let path = scratch.join(name.replace('/', "_"));
        fs::create_dir(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        path
    };
    for target in ["/etc", "/var/lib"] {
        let (upper, work) = (directory(target, 0o755), directory(&format!("{target}.work"), 0o755));
        let options =
            format!("lowerdir={target},upperdir={},workdir={}", upper.display(), work.display());
        mount::mount(
            "overlay",
            target,
            "overlay",
            MountFlags::empty(),
            CString::new(options).unwrap().as_c_str(),
        )
        .expect(
            "cannot overlay the machine's files; set TMPDIR to a directory on ext4, XFS or Btrfs",
        );
    }
    // All are taken before any is attached, since one may cover the scratch directory or the binary.
    let take = |path: &Path| {
        mount::open_tree(
            CWD,
            path,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )
        .unwrap()
    };
    let attach = |tree, target| {
        mount::move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap()
    };
    let binary = take(egress);
    // `cargo xtask test` installs the first beside the directory of the binary.
    let tools = [
        (egress.parent().map(|path| path.with_file_name("tools")), TOOLS),
        (Path::new(env!("CARGO")).ancestors().nth(2).map(Path::to_owned), RUST),
    ];
    let tools = tools
        .map(|(path, target)| (path.filter(|path| path.exists()).as_deref().map(take), target));
    let empty = [
        ("/home", 0o755),
        ("/mnt", 0o755),
        ("/opt", 0o755),
        ("/root", 0o700),
        ("/srv", 0o755),
        ("/usr/local/bin", 0o755),
        ("/tmp", 0o1777),
        ("/run", 0o755),
    ];
    for (tree, target) in empty.map(|(target, mode)| (take(&directory(target, mode)), target)) {
        attach(tree, target);
    }
    File::create("/usr/local/bin/egress").unwrap();
    attach(binary, "/usr/local/bin/egress");
    fs::create_dir(WORKSPACE).unwrap();
    for (tree, target) in tools {
        fs::create_dir(target).unwrap();
        tree.into_iter().for_each(|tree| attach(tree, target));
    }
    if crate::has_current_docker() {
        attach(take(&directory("/usr/local/lib", 0o755)), "/usr/local/lib");
        link_current_docker();
    }
    configure(pki);
}

/// Puts its programs ahead of Debian's, on the PATH and among the CLI's plugins.
fn link_current_docker() {
    const PLUGINS: &str = "/usr/local/lib/docker/cli-plugins";
    fs::create_dir_all(PLUGINS).unwrap();
    for (from, names, to) in [
        ("engine/usr/sbin", "dockerd docker-proxy", "/usr/local/bin"),
        (
            "engine/usr/bin",
            "containerd containerd-shim-runc-v2 docker-init rootlesskit",
            "/usr/local/bin",
        ),
        ("containers/bin", "docker docker-compose runc", "/usr/local/bin"),
        ("containers/bin", "docker-buildx docker-compose", PLUGINS),
    ] {
        for name in names.split(' ') {
            let program = Path::new(TOOLS).join(from).join(name);
            assert!(program.exists(), "{program:?} is missing; run `cargo xtask containers`");
            symlink(program, Path::new(to).join(name)).unwrap();
        }
    }
}

fn configure(pki: &Pki) {
    let replace = |path: &str, text: &str| {
        let _ = fs::remove_file(path);
        fs::write(path, text).unwrap();
    };
    let append = |path: &str, text: String| {
        File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap()
    };
    for own in
        ["/etc/egress", "/var/lib/egress"].map(Path::new).into_iter().filter(|path| path.exists())
    {
        fs::remove_dir_all(own).unwrap();
    }
    replace("/etc/resolv.conf", &format!("nameserver {}\n", address::RESOLVER));
    replace(
        "/etc/hosts",
        &format!(
            "127.0.0.1 localhost {}\n::1 localhost\n",
            rustix::system::uname().nodename().to_str().unwrap()
        ),
    );
    replace("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n");
    replace(
        "/etc/sudoers",
        "Defaults env_reset, use_pty, secure_path=/usr/sbin:/usr/bin\nroot ALL=(ALL) ALL\nalice ALL=(ALL) NOPASSWD: ALL\n",
    );
    fs::set_permissions("/etc/sudoers", Permissions::from_mode(0o440)).unwrap();
    append("/etc/ssl/certs/ca-certificates.crt", pki.root_pem());
    append("/etc/group", format!("team:x:{TEAM}:alice\n"));
    for (name, id) in [("alice", ALICE), ("bob", BOB)] {
        append("/etc/passwd", format!("{name}:x:{id}:{id}::/home/{name}:/bin/sh\n"));
        append("/etc/shadow", format!("{name}:*:20000::::::\n"));
        append("/etc/group", format!("{name}:x:{id}:\n"));
        for directory in [format!("/home/{name}"), format!("/home/{name}/project")] {
            fs::create_dir(&directory).unwrap();
            chown(directory, Some(id), Some(id)).unwrap();
        }
    }
}
