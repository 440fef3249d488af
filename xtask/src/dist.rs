//! Builds the .deb and the tarball.

use crate::{arch::Arch, cargo::Profile, packages, shell};
use anyhow::{Context, Result};
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

const NEEDS: &[packages::Need] = &[("dpkg-shlibdeps", "dpkg-dev"), ("strip", "binutils")];
const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNITS: [&str; 2] = ["egress.service", "egress-seal.service"];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/egress"),
    ("fish", "share/fish/vendor_completions.d/egress.fish"),
    ("zsh", "share/zsh/vendor-completions/_egress"),
];
const SCRIPTS: [(&str, &str); 3] = [
    ("postinst", include_str!("debian/postinst")),
    ("prerm", include_str!("debian/prerm")),
    ("postrm", include_str!("debian/postrm")),
];

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

pub fn build(profile: Profile, arch: Arch) -> Result<Packages> {
    packages::install(NEEDS)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let [egress] = profile.build(arch, ["egress"])?;
    // Those of a debug build stay apart, so that nobody ships one.
    let out = egress.with_file_name("dist");
    // The image, which is built apart, stays.
    for entry in fs::read_dir(&out).into_iter().flatten() {
        match entry?.path() {
            path if path.is_dir() => fs::remove_dir_all(path)?,
            path if path.ends_with("egress-image.tar") => {}
            path => fs::remove_file(path)?,
        }
    }
    let (deb, tarball) = (deb(&egress, arch, &out)?, tarball(&egress, arch, &out)?);
    shell::say(&format!("built {} and {}", deb.display(), tarball.display()));
    Ok(Packages { deb, tarball })
}

/// It is unpacked in `/usr/local`.
fn tarball(egress: &Path, arch: Arch, out: &Path) -> Result<PathBuf> {
    let name = format!("egress-{VERSION}-{}-linux", arch.machine());
    let (tree, tarball) = (out.join(&name), out.join(format!("{name}.tar.gz")));
    furnish(egress, arch, &tree, &tree, "/usr/local")?;
    let owners = ["--owner=0", "--group=0", "--sort=name"];
    shell::run(
        Command::new("tar").args(owners).arg("-czf").arg(&tarball).arg(name).current_dir(out),
    )?;
    fs::remove_dir_all(tree)?;
    Ok(tarball)
}

fn deb(egress: &Path, arch: Arch, out: &Path) -> Result<PathBuf> {
    let tree = out.join("tree");
    furnish(egress, arch, &tree.join("usr"), &tree, "/usr")?;
    // It insists on a source package around it.
    write(&out.join("debian/control"), "", 0o644)?;
    fs::create_dir(tree.join("DEBIAN"))?;
    let mut list_libraries = Command::new("dpkg-shlibdeps");
    if !arch.is_native() {
        list_libraries.env("DEB_HOST_ARCH", arch.to_string());
        list_libraries.arg(format!("-l{}/lib", arch.cross_root().display()));
    }
    let libraries =
        shell::output(list_libraries.args(["-O", "tree/usr/bin/egress"]).current_dir(out))?;
    // A cross compiler's libraries stand for the packages that have these names without the suffix.
    let libraries =
        libraries.replace(&format!(":{arch}"), "").replace(&format!("-{arch}-cross"), "");
    let size = shell::output(Command::new("du").arg("-sk").arg(&tree))?;
    let control = include_str!("debian/control")
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", &arch.to_string())
        .replace("@SIZE@", size.split('\t').next().unwrap_or_default())
        .replace("@LIBRARIES@", libraries.strip_prefix("shlibs:Depends=").context("no libraries")?);
    write(&tree.join("DEBIAN/control"), &control, 0o644)?;
    for (name, script) in SCRIPTS {
        write(&tree.join("DEBIAN").join(name), script, 0o755)?;
    }
    let deb = out.join(format!("egress_{VERSION}_{arch}.deb"));
    shell::output(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "-z6", "--build"])
            .args([&tree, &deb]),
    )?;
    [tree, out.join("debian")].iter().try_for_each(fs::remove_dir_all)?;
    Ok(deb)
}

/// Puts the units in `lib` under `root`, and all else under `tree`, which will be at `prefix`.
fn furnish(egress: &Path, arch: Arch, tree: &Path, root: &Path, prefix: &str) -> Result<()> {
    let (binary, pages, docs) =
        (tree.join("bin/egress"), tree.join("share/man/man1"), tree.join("share/doc/egress"));
    [&tree.join("bin"), &docs].into_iter().try_for_each(fs::create_dir_all)?;
    shell::run(arch.strip().arg("-o").arg(&binary).arg(egress))?;
    let run_egress = || {
        if arch.is_native() {
            return anyhow::Ok(Command::new(egress));
        }
        let mut emulator = arch.emulator(&arch.cross_root())?;
        emulator.arg(egress);
        Ok(emulator)
    };
    shell::run(run_egress()?.arg("man").arg(&pages))?;
    shell::run(Command::new("gzip").arg("-9nr").arg(&pages))?;
    for (name, path) in COMPLETIONS {
        let script = shell::output(run_egress()?.args(["completions", name]))?;
        write(&tree.join(path), &format!("{script}\n"), 0o644)?;
    }
    for unit in UNITS {
        let template = fs::read_to_string(Path::new("crates/supervisor/src/systemd").join(unit))?;
        // As `egress install` would write it, so that it knows this one for its own.
        let text = template
            .replace("@EGRESS@", &format!("{prefix}/bin/egress --state-dir /var/lib/egress"));
        write(&root.join("lib/systemd/system").join(unit), &text, 0o644)?;
    }
    let manual =
        ["README.md", "CHANGELOG.md", "SECURITY.md", "LICENSE", "docs", "examples", "deploy"];
    shell::run(Command::new("cp").arg("-r").args(manual).arg(&docs))?;
    Ok(fs::copy("LICENSE", docs.join("copyright")).map(drop)?)
}

fn write(path: &Path, text: &str, mode: u32) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    fs::write(path, text)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}
