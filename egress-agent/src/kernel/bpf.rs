//! Loads the eBPF object, and attaches it to sandboxes.

use super::{Cgroup, ProxyMaps};
use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{HashMap, LpmTrie, Map, MapData, lpm_trie::Key},
    programs::{CgroupAttachMode, CgroupSkbAttachType, Program},
};
use aya_log::EbpfLogger;
use egress_common::{Ipv4, PortKey, Sandbox};
use ipnet::Ipv4Net;
use std::os::fd::{AsFd, OwnedFd};

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("egress.bpf.o");

/// Each program with the number of its hook in the kernel's `enum bpf_attach_type`.
/// The packet hook comes first, so that the rest never run without it.
const PROGRAMS: [(&str, u32); 10] = [
    ("packet_egress", 1),
    ("sock_create", 2),
    ("connect4", 10),
    ("connect6", 11),
    ("sendmsg4", 14),
    ("sendmsg6", 15),
    ("recvmsg4", 19),
    ("recvmsg6", 20),
    ("getpeername4", 29),
    ("getpeername6", 30),
];

const NEEDS: &str = "egress needs Linux 6.1 or later with CONFIG_BPF_SYSCALL and CONFIG_CGROUP_BPF, \
                     and real root: a container must be privileged";

/// The loaded programs. They stay attached for as long as this value lives.
pub struct Programs {
    object: Ebpf,
}

impl Programs {
    pub fn load(denied: impl IntoIterator<Item = Ipv4Net>) -> Result<Self> {
        let mut programs = Self::load_object()
            .with_context(|| format!("cannot load the eBPF programs ({NEEDS})"))?;
        let mut trie = LpmTrie::<_, Ipv4, u8>::try_from(programs.map("DENIED")?)?;
        for range in denied {
            let key = Key::new(range.prefix_len().into(), Ipv4(range.network().octets()));
            trie.insert(&key, 1, 0)
                .with_context(|| format!("cannot deny {range} in the kernel"))?;
        }
        Ok(programs)
    }

    /// Confines `cgroup` and all beneath it. `ports` go to the proxy, besides 80 and 443.
    pub fn attach(&mut self, cgroup: &Cgroup, sandbox: Sandbox, ports: &[u16]) -> Result<()> {
        let mut named = HashMap::<_, PortKey, u8>::try_from(self.map("PORTS")?)?;
        for port in ports {
            named.insert(PortKey { sandbox: sandbox.id, port: (*port).into() }, 1, 0)?;
        }
        for (name, hook) in PROGRAMS {
            self.attach_program(name, cgroup)
                .with_context(|| format!("cannot attach the eBPF program {name} ({NEEDS})"))?;
            self.store(cgroup, hook, sandbox)?;
        }
        Ok(())
    }

    /// Prints what the programs log, from a thread of its own, if `EGRESS_LOG` asks for it.
    pub fn forward_diagnostics(&mut self) -> Result<()> {
        if !log::log_enabled!(target: "egress_ebpf", log::Level::Debug) {
            return Ok(());
        }
        let mut logger = EbpfLogger::init(&mut self.object)?;
        std::thread::spawn(move || {
            while crate::sys::wait_readable([logger.as_fd()], None).is_ok() {
                logger.flush();
            }
        });
        Ok(())
    }

    /// The descriptors for [`ProxyMaps::open`]. None of these maps can widen what a sandbox reaches.
    pub fn maps_for_proxy(&mut self) -> Result<Vec<OwnedFd>> {
        let descriptor = |name| {
            let (Map::LruHashMap(data) | Map::HashMap(data) | Map::RingBuf(data)) =
                self.map(name)?
            else {
                bail!("the eBPF map {name} has an unexpected type");
            };
            Ok(MapData::fd(data).as_fd().try_clone_to_owned()?)
        };
        ProxyMaps::NAMES.into_iter().map(descriptor).collect()
    }

    fn load_object() -> Result<Self> {
        // The verifier skips log statements below this level as dead code.
        let level = log::max_level() as u8;
        let mut object = EbpfLoader::new()
            .btf(None)
            .override_global(aya_log::LEVEL, &level, true)
            .load(OBJECT)?;
        for (name, program) in object.programs_mut() {
            match program {
                Program::CgroupSkb(program) => program.load(),
                Program::CgroupSock(program) => program.load(),
                Program::CgroupSockAddr(program) => program.load(),
                _ => bail!("{name} has an unexpected type"),
            }
            .with_context(|| format!("the kernel refused {name}"))?;
        }
        Ok(Self { object })
    }

    fn attach_program(&mut self, name: &str, cgroup: &Cgroup) -> Result<()> {
        // The mode for links: they share a hook with other programs, and a child cannot override them.
        let mode = CgroupAttachMode::Single;
        match self.object.program_mut(name) {
            Some(Program::CgroupSkb(program)) => {
                program.attach(cgroup, CgroupSkbAttachType::Egress, mode).map(drop)?
            }
            Some(Program::CgroupSock(program)) => program.attach(cgroup, mode).map(drop)?,
            Some(Program::CgroupSockAddr(program)) => program.attach(cgroup, mode).map(drop)?,
            _ => bail!("the object has no such program"),
        }
        Ok(())
    }

    #[expect(deprecated, reason = "the successor of this map type needs Linux 6.2")]
    fn store(&mut self, cgroup: &Cgroup, hook: u32, sandbox: Sandbox) -> Result<()> {
        use aya::maps::{CgroupStorage, CgroupStorageKey};
        let mut storage = CgroupStorage::try_from(self.map("SANDBOXES")?)?;
        Ok(storage.insert(CgroupStorageKey::new(cgroup.id()?, hook), sandbox, 0)?)
    }

    fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.object.map_mut(name).with_context(|| format!("the eBPF object has no map {name}"))
    }
}
