//! Runs the end-to-end tests on another kernel, in QEMU.
//!
//! The guest has no network device. It sees this machine's files read-only over 9p, and has an
//! ext4 disk for its own writes and the labs' files, which outlasts a reboot. A guest of another
//! architecture cannot run this machine's programs, so its root is a disk of Debian's packages.

use crate::{
    apt::{self, Apt},
    arch::Arch,
    cargo::{Built, Profile},
    dist,
    lab::EndToEnd,
    packages::{self, Need},
    shell, workspace,
};
use anyhow::{Context, Result, ensure};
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
    ("fakeroot", "fakeroot"),
    ("mkfs.ext4", "e2fsprogs"),
    ("python3", "python3"),
];

const MODULES: &str = "virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4 veth \
    br_netfilter tun nfnetlink_log nft_chain_nat nft_ct nft_fib_inet nft_log nft_nat nft_objref nft_reject_inet \
    sch_ingress cls_u32 act_mirred nft_fwd_netdev macvlan";
const PASSED: &str = "xtask: the tests passed in the guest";
const REBOOTING: &str = "xtask: the guest reboots";
/// Those that depend on what the kernel can do, and that are quick enough under emulation.
const KERNEL_TESTS: [&str; 15] = [
    "--include-ignored",
    "a_socket_that_egress_has_not_seen",
    "kernel::",
    // The guest lacks the modules for a Docker daemon, which the test of its filter needs.
    "can_only_connect_to_the_network",
    "the_relay_can_reach_nothing",
    "on_loopback",
    // The third test of a flush is of a guard that needs Linux 6.4.
    "after_a_flush_nothing_gets_out",
    "a_bridge_that_is_made_after_a_flush",
    "connections_from_before",
    "a_cgroup_that_is_made_anew",
    "forged_source",
    "the_flags_set_the_limits",
    "see_each_others_commits",
    "a_file_that_the_host_replaces",
    "roots_own_tools",
];
/// Those that a guest of another architecture runs too: a key's way through the proxy, and the
/// system calls that a job is refused or that are made for it.
const FOREIGN_TESTS: [&str; 7] = [
    "a_placeholder_is_swapped_in_its_headers",
    "with_no_config_the_providers_keys",
    "the_apis_http_can_open_nothing",
    "the_users_keyring",
    "cannot_leave_a_way_to_root",
    "calls_on_ordinary_files",
    "openat2_works",
];
/// The test programs, which need no lab, of the crates that have vector code or raw system calls.
const FOREIGN_UNIT_TESTS: [&str; 4] =
    ["egress_sys", "egress_kernel", "egress_inspect", "properties"];
const TIME_LIMIT: &str = "3600";

pub fn test(
    arch: Arch,
    kernel: Option<PathBuf>,
    kvm: bool,
    systemd: bool,
    arguments: &[String],
) -> Result<()> {
    ensure!(!kvm || arch.is_native(), "KVM cannot run a guest for {arch} here; leave out --kvm");
    packages::install(NEEDS)?;
    if arch.is_native() {
        EndToEnd::build()?;
    }
    let built = Built::everything_for(arch)?;
    let guest = Guest::prepare(arch, kernel, kvm)?;
    let egress = format!("EGRESS_BIN={}", guest.path(&built.program("egress")?));
    if !systemd {
        let mut command = vec![egress.clone(), guest.path(&built.test("e2e")?)];
        command.extend_from_slice(arguments);
        if arguments.is_empty() {
            let foreign = if arch.is_native() { &[][..] } else { &FOREIGN_TESTS };
            command.extend(KERNEL_TESTS.iter().chain(foreign).map(|name| name.to_string()));
        }
        guest.run(false, &command)?;
    }
    if !systemd && arguments.is_empty() && !arch.is_native() {
        let mut command =
            ["sh", "-ec", r#"for each; do "$each" -q; done"#, "sh"].map(String::from).to_vec();
        for name in FOREIGN_UNIT_TESTS {
            command.push(guest.path(&built.test(name)?));
        }
        guest.run(false, &command)?;
    }
    if arguments.is_empty() {
        let script = guest.path(&workspace().join("tests/under-systemd.sh"));
        guest.run(true, &[egress, script, guest.path(&dist::build(Profile::Debug, arch)?.deb)])?;
    }
    Ok(())
}

struct Guest {
    arch: Arch,
    kvm: bool,
    /// Holds its kernel and its disks.
    dir: PathBuf,
    kernel: Kernel,
    qemu: Vec<String>,
}

impl Guest {
    fn prepare(arch: Arch, kernel: Option<PathBuf>, kvm: bool) -> Result<Self> {
        let dir = workspace().join(format!("target/vm/{arch}"));
        fs::create_dir_all(&dir)?;
        let apt = (!arch.is_native()).then(|| Apt::updated(arch)).transpose()?;
        let package = kernel.map_or_else(|| download_kernel(arch, apt.as_ref(), &dir), Ok)?;
        if let Some(apt) = &apt {
            make_root(apt, &dir)?;
        }
        Ok(Self { arch, kvm, kernel: Kernel::unpack(&package, &dir)?, qemu: qemu(arch)?, dir })
    }

    /// Where the guest finds a file of this machine.
    fn path(&self, path: &Path) -> String {
        format!("{}{}", if self.arch.is_native() { "" } else { "/host" }, path.display())
    }

    /// Runs `command` on a new disk, and fails if it does.
    fn run(&self, under_systemd: bool, command: &[String]) -> Result<()> {
        let busybox = if self.arch.is_native() {
            "/bin/busybox".into()
        } else {
            self.dir.join("root.busybox")
        };
        make_initramfs(&self.kernel, &busybox, &self.dir, &init_script(under_systemd, command))?;
        let disk = self.dir.join("disk");
        fs::File::create(&disk)?.set_len(4 << 30)?;
        shell::run(Command::new("/usr/sbin/mkfs.ext4").args(["-q", "-F"]).arg(disk))?;
        while boot(self)? == End::Reboot {}
        Ok(())
    }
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

/// Makes the disk `root`, and puts its busybox beside it. Both are kept until the recipe changes.
fn make_root(apt: &Apt, dir: &Path) -> Result<()> {
    let list = fs::read_to_string("tests/guest-packages.txt")?;
    let script = [apt::UNPACK_ALL, include_str!("vm-root.sh")].concat();
    let (recipe, stamp) = (format!("{list}{script}"), dir.join("root.recipe"));
    if fs::read_to_string(&stamp).is_ok_and(|made| made == recipe) {
        return Ok(());
    }
    shell::say("making the guest's root from tests/guest-packages.txt");
    fs::write(&stamp, "")?;
    let files = apt.download(&Vec::from_iter(list.lines()))?;
    shell::run(
        Command::new("fakeroot")
            .args(["sh", "-ec", &format!("umask 022\n{script}"), "sh"])
            .args([files.path().join("root"), dir.join("root")])
            .current_dir(&files),
    )?;
    Ok(fs::write(stamp, recipe)?)
}

/// With the machine's own apt, unless another is given.
fn download_kernel(arch: Arch, apt: Option<&Apt>, dir: &Path) -> Result<PathBuf> {
    let apt = |program| apt.map_or_else(|| Command::new(program), |apt| apt.command(program));
    let current = format!("linux-image-{arch}");
    let depends = shell::output(apt("apt-cache").args(["depends", &current]))?;
    let name = (depends.split_whitespace().skip_while(|word| *word != "Depends:").nth(1))
        .with_context(|| {
            format!("apt knows no {current}; run `apt-get update` or pass --kernel")
        })?;
    let downloaded = || {
        (fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path())).find(|path| {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            file.starts_with(name) && file.ends_with(".deb")
        })
    };
    if downloaded().is_none() {
        shell::say(&format!("downloading {name}, without installing it"));
        shell::run(apt("apt-get").args(["download", "-qq", name]).current_dir(dir))?;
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

fn make_initramfs(kernel: &Kernel, busybox: &Path, dir: &Path, init: &str) -> Result<()> {
    let tree = dir.join("initramfs");
    if tree.exists() {
        fs::remove_dir_all(&tree)?;
    }
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy(busybox, tree.join("busybox"))?;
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
    let pack = "find . | /bin/busybox cpio -o -H newc > ../initramfs.cpio";
    shell::run(Command::new("sh").args(["-c", pack]).current_dir(tree))
}

/// The words that start QEMU. Where the machine has none, Debian's is unpacked and not installed,
/// since its package would remove a `qemu-utils` of another version.
fn qemu(arch: Arch) -> Result<Vec<String>> {
    let program = format!("qemu-system-{}", arch.machine());
    if packages::is_present(&program) {
        return Ok(vec![program]);
    }
    let (package, directory) = match arch {
        Arch::Amd64 => ("qemu-system-x86", "qemu"),
        Arch::Arm64 => ("qemu-system-arm", "qemu-arm"),
    };
    let root = workspace().join("target/tools").join(directory);
    packages::unpack(package, &root)?;
    let (root, libraries) = (root.display(), format!("lib/{}", Arch::NATIVE.gnu_triple()));
    let mut words = vec![
        "env".into(),
        format!("LD_LIBRARY_PATH={root}/usr/{libraries}:{root}/{libraries}"),
        format!("QEMU_MODULE_DIR={root}/usr/{libraries}/qemu"),
        format!("{root}/usr/bin/{program}"),
    ];
    for firmware in ["qemu", "seabios"] {
        words.extend(["-L".into(), format!("{root}/usr/share/{firmware}")]);
    }
    Ok(words)
}

fn boot(Guest { arch, kvm, dir, kernel, qemu }: &Guest) -> Result<End> {
    let (machine, cpu, console) = match arch {
        Arch::Amd64 => ("pc", "max", "ttyS0"),
        Arch::Arm64 if *kvm => ("virt,gic-version=max", "host", "ttyAMA0"),
        // That of Graviton2 and Ampere Altra. Emulating the pointer authentication of `max` is slow.
        Arch::Arm64 => ("virt", "neoverse-n1", "ttyAMA0"),
    };
    let root = ["-drive", "file=root,format=raw,if=virtio,readonly=on"];
    let mut qemu = shell::as_root("timeout", "let the guest read this machine's files")
        .args(["--foreground", TIME_LIMIT])
        .args(qemu)
        .args(["-machine", machine, "-accel", if *kvm { "kvm" } else { "tcg" }, "-cpu", cpu])
        .args(["-smp", "2", "-m", "3G"])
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
        .args(if arch.is_native() { &[][..] } else { &root })
        .args(["-append", &format!("console={console} quiet panic=-1"), "-kernel"])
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
