//! Runs the end-to-end tests on another kernel, in QEMU.
//!
//! The guest has no network device. It sees this machine's files read-only over 9p, and has an
//! ext4 disk for its own writes and the labs' files, which outlasts a reboot.

use crate::{
    cargo::Profile,
    dist,
    lab::EndToEnd,
    packages::{self, Need},
    shell, workspace,
};
use anyhow::{Context, Result};
use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

const NEEDS: &[Need] = &[
    ("/usr/share/doc/busybox-static/copyright", "busybox-static"),
    ("depmod", "kmod"),
    ("mkfs.ext4", "e2fsprogs"),
];

const MODULES: &str = "virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4 veth \
    br_netfilter tun nfnetlink_log nft_chain_nat nft_ct nft_fib_inet nft_log nft_nat nft_objref nft_reject_inet \
    sch_ingress cls_u32 act_mirred nft_fwd_netdev macvlan";
const PASSED: &str = "xtask: the tests passed in the guest";
const REBOOTING: &str = "xtask: the guest reboots";
/// Those that depend on what the kernel can do, and that are quick enough under emulation.
const KERNEL_TESTS: [&str; 14] = [
    "--include-ignored",
    "a_socket_that_egress_has_not_seen",
    "kernel::",
    // The guest lacks the modules for a Docker daemon, which the test of its filter needs.
    "can_only_connect_to_the_network",
    "the_relay_can_reach_nothing",
    "on_loopback",
    "after_a_flush",
    "connections_from_before",
    "a_cgroup_that_is_made_anew",
    "forged_source",
    "the_flags_set_the_limits",
    "see_each_others_commits",
    "a_file_that_the_host_replaces",
    "roots_own_tools",
];
const TIME_LIMIT: &str = "3600";

pub fn test(kernel: Option<PathBuf>, kvm: bool, systemd: bool, arguments: &[String]) -> Result<()> {
    packages::install(NEEDS)?;
    let built = EndToEnd::build()?;
    let dir = workspace().join("target/vm");
    fs::create_dir_all(&dir)?;
    let package = kernel.map_or_else(|| download_kernel(&dir), Ok)?;
    let kernel = Kernel::unpack(&package, &dir)?;
    let qemu = qemu()?;
    let egress = format!("EGRESS_BIN={}", built.egress.display());
    let run = |under_systemd, command: Vec<String>| {
        make_initramfs(&kernel, &dir, &init_script(under_systemd, &command))?;
        fs::File::create(dir.join("disk"))?.set_len(4 << 30)?;
        shell::run(Command::new("/usr/sbin/mkfs.ext4").args(["-q", "-F"]).arg(dir.join("disk")))?;
        while boot(&qemu, &kernel, kvm, &dir)? == End::Reboot {}
        anyhow::Ok(())
    };
    if !systemd {
        let names = if arguments.is_empty() { &KERNEL_TESTS.map(String::from) } else { arguments };
        run(false, [&[egress.clone(), built.tests.display().to_string()], names].concat())?;
    }
    if arguments.is_empty() {
        let paths = [workspace().join("tests/under-systemd.sh"), dist::build(Profile::Debug)?.deb];
        run(
            true,
            [egress].into_iter().chain(paths.map(|path| path.display().to_string())).collect(),
        )?;
    }
    Ok(())
}

#[derive(PartialEq)]
enum End {
    Passed,
    Reboot,
}

struct Kernel {
    root: PathBuf,
    release: String,
}

impl Kernel {
    fn unpack(package: &Path, dir: &Path) -> Result<Self> {
        let root = dir.join(package.file_stem().context("the kernel package has no name")?);
        let unpacked = root.join("unpacked");
        if !unpacked.exists() {
            shell::run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&root))?;
        }
        let modules = fs::read_dir(root.join("lib/modules"))?.next();
        let release = modules.context("the package has no modules")??.file_name();
        let release = release.to_string_lossy().into_owned();
        if !unpacked.exists() {
            shell::run(Command::new("/usr/sbin/depmod").arg("-b").arg(&root).arg(&release))?;
            fs::write(unpacked, "")?;
        }
        Ok(Self { root, release })
    }
}

fn download_kernel(dir: &Path) -> Result<PathBuf> {
    let depends = shell::output(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let name = (depends.split_whitespace().skip_while(|word| *word != "Depends:").nth(1))
        .context("apt knows no linux-image-amd64; run `apt-get update` or pass --kernel")?;
    let downloaded = || {
        (fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path())).find(|path| {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            file.starts_with(name) && file.ends_with(".deb")
        })
    };
    if downloaded().is_none() {
        shell::say(&format!("downloading {name}, without installing it"));
        shell::run(Command::new("apt-get").args(["download", "-qq", name]).current_dir(dir))?;
    }
    downloaded().context("apt-get downloaded nothing")
}

fn init_script(systemd: bool, command: &[String]) -> String {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let command: Vec<_> = command.iter().map(|word| quote(word)).collect();
    include_str!("vm-init.sh")
        .replace("@PASSED@", PASSED)
        .replace("@REBOOTING@", REBOOTING)
        .replace("@UNDER_SYSTEMD@", &systemd.to_string())
        .replace("@COMMAND@", &command.join(" "))
}

fn make_initramfs(kernel: &Kernel, dir: &Path, init: &str) -> Result<()> {
    let tree = dir.join("initramfs");
    if tree.exists() {
        fs::remove_dir_all(&tree)?;
    }
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy("/bin/busybox", tree.join("busybox"))?;
    fs::write(tree.join("init"), init)?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    let plan = shell::output(
        Command::new("/usr/sbin/modprobe")
            .args(["--show-depends", "--all", "--set-version", &kernel.release, "--dirname"])
            .arg(&kernel.root)
            .args(MODULES.split(' ')),
    )?;
    let mut modules = Vec::new();
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        // The plan repeats shared dependencies, and offers CPU-specific ones that may not load.
        if !modules.contains(&module) && !module.contains("/arch/") {
            fs::copy(module, tree.join(format!("modules/{:02}.ko", modules.len())))?;
            modules.push(module);
        }
    }
    let pack = "find . | ./busybox cpio -o -H newc > ../initramfs.cpio";
    shell::run(Command::new("sh").args(["-c", pack]).current_dir(tree))
}

/// The words that start QEMU. Where the machine has none, Debian's is unpacked and not installed,
/// since its package would remove a `qemu-utils` of another version.
fn qemu() -> Result<Vec<String>> {
    const PROGRAM: &str = "qemu-system-x86_64";
    if packages::is_present(PROGRAM) {
        return Ok(vec![PROGRAM.into()]);
    }
    let root = workspace().join("target/tools/qemu");
    packages::unpack("qemu-system-x86", &root)?;
    let (root, libraries) = (root.display(), "lib/x86_64-linux-gnu");
    let mut words = vec![
        "env".into(),
        format!("LD_LIBRARY_PATH={root}/usr/{libraries}:{root}/{libraries}"),
        format!("QEMU_MODULE_DIR={root}/usr/{libraries}/qemu"),
        format!("{root}/usr/bin/{PROGRAM}"),
    ];
    for firmware in ["qemu", "seabios"] {
        words.extend(["-L".into(), format!("{root}/usr/share/{firmware}")]);
    }
    Ok(words)
}

fn boot(qemu: &[String], kernel: &Kernel, kvm: bool, dir: &Path) -> Result<End> {
    let mut qemu = shell::as_root("timeout", "let the guest read this machine's files")
        .args(["--foreground", TIME_LIMIT])
        .args(qemu)
        .args(["-accel", if kvm { "kvm" } else { "tcg" }, "-cpu", "max", "-smp", "2", "-m", "3G"])
        .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
        .args([
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ])
        .args([
            "-drive",
            "file=disk,format=raw,if=virtio,cache=unsafe",
            "-initrd",
            "initramfs.cpio",
        ])
        .args(["-append", "console=ttyS0 quiet panic=-1", "-kernel"])
        .arg(kernel.root.join(format!("boot/vmlinuz-{}", kernel.release)))
        .current_dir(dir)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut end = None;
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        end = end
            .or(line.ends_with(PASSED).then_some(End::Passed))
            .or(line.ends_with(REBOOTING).then_some(End::Reboot));
        println!("{line}");
    }
    qemu.wait()?;
    end.with_context(|| format!("the tests failed on Linux {}", kernel.release))
}
