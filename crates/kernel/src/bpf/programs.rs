//! Loads the eBPF object, and attaches it to sandboxes.

use super::{
    Pins,
    diagnostics::{Diagnostics, is_logging},
    netfilter,
};
use crate::cgroup::Cgroup;
use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader, Pod,
    maps::{HashMap, LpmTrie, Map, MapData, SkStorage, lpm_trie::Key},
    programs::{CgroupAttachMode, CgroupSkbAttachType, Program, links::FdLink},
};
use aya_log::EbpfLogger;
use egress_common::{Note, PortKey, Sandbox};
use egress_sys as sys;
use ipnet::Ipv4Net;
use std::{
    collections::{BTreeMap, HashSet},
    hash::Hash,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("egress.bpf.o");

/// Each program with the number of its hook in the kernel's `enum bpf_attach_type`.
/// The packet hook comes first, so that the rest never run without it.
const PROGRAMS: [(&str, u32); 14] = [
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
    ("bind4", 8),
    ("bind6", 9),
    ("getsockname4", 31),
    ("getsockname6", 32),
];

const HOST_INGRESS: &str = "host_ingress";

/// Room for the paths of attached cgroups, and for the names in them.
const MAX_CGROUP_NAMES: u32 = 16_384;

/// Room for the last names of some thousand cgroups that workers are in.
const MAX_ANCESTORS: u32 = 4096;

/// Room for the connections that are open to containers, and for their services and listed ports.
const MAX_INBOUND: u32 = 32_768;
const MAX_TRANSIENT: u32 = 8192;
const MAX_OPENINGS: u32 = 65_536;

/// They are pinned, and each agent takes over the last one's, with the refusals and the connections made in between.
const LASTING_MAPS: [&str; 6] =
    ["DENIALS", "OVERFLOW", "LAST_RESORT", "RECORDED", "INBOUND", "TRANSIENT"];

const NEEDS: &str = "egress needs Linux 6.1 or later with CONFIG_BPF_SYSCALL and CONFIG_CGROUP_BPF, \
                     and real root: a container must be privileged";

/// Shared by all sandboxes of one supervisor.
pub struct Programs {
    pub(super) object: Ebpf,
}

/// The programs stay attached for as long as one of these or a pin holds them.
#[derive(Default)]
pub struct Links {
    pub(crate) of_cgroups: Vec<FdLink>,
    pub(crate) of_netfilter: Vec<OwnedFd>,
}

/// Whom the programs are loaded for.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Run,
    Agent { reads_names: bool },
}

impl Programs {
    /// For the one sandbox of a run.
    pub fn load() -> Result<Self> {
        Self::load_object(Owner::Run).with_context(cannot_load)
    }

    /// For an agent on a kernel that lets no program read names.
    pub fn load_for_agent() -> Result<Self> {
        Self::load_object(Owner::Agent { reads_names: false }).with_context(cannot_load)
    }

    /// Call it once anything is pinned, so that what the pinned programs refuse is kept for the next agent.
    pub fn pin_denials(&mut self) -> Result<()> {
        for name in LASTING_MAPS {
            let path = Pins::path_of_map(name);
            if Pins::have_a_place() && !path.exists() {
                self.map(name)?.pin(&path).with_context(|| format!("cannot pin the map {name}"))?;
            }
        }
        Ok(())
    }

    pub fn set_denied(&mut self, denied: &[Ipv4Net]) -> Result<()> {
        let key = |range: &Ipv4Net| Key::new(range.prefix_len().into(), range.network().octets());
        self.replace_prefixes("DENIED", denied.iter().map(key).collect())
    }

    /// The ports that go to the proxy for each sandbox, besides 80 and 443. Those of the host have `ON_HOST` added.
    pub fn set_ports(&mut self, ports: &BTreeMap<u32, Vec<u32>>) -> Result<()> {
        let ports =
            ports.iter().flat_map(|(sandbox, ports)| ports.iter().map(|port| (*sandbox, *port)));
        self.replace("PORTS", ports.map(|(sandbox, port)| (PortKey { sandbox, port }, 1u8)))
    }

    /// How many of the packets that nftables has rejected for a sandbox are on record, if that is known.
    pub fn recorded_rejections(&mut self, sandbox: u32) -> Option<u64> {
        HashMap::<_, u32, u64>::try_from(self.map("RECORDED").ok()?).ok()?.get(&sandbox, 0).ok()
    }

    /// The proxy adds to that number, so call this only while it is not listening to the sandbox's interfaces.
    pub fn set_recorded_rejections(&mut self, sandbox: u32, count: u64) -> Result<()> {
        Ok(HashMap::<_, u32, u64>::try_from(self.map("RECORDED")?)?.insert(sandbox, count, 0)?)
    }

    /// Confines `cgroup` and all beneath it.
    pub fn attach(&mut self, cgroup: &Cgroup, sandbox: Sandbox) -> Result<Links> {
        let mut links = Links::default();
        for (name, hook) in PROGRAMS {
            links.of_cgroups.push(self.attach_program(name, cgroup)?);
            self.store(cgroup, hook, sandbox)?;
        }
        Ok(links)
    }

    /// Confines what is beneath `cgroup` at a path that [`Names`] has, and leaves the rest alone.
    pub fn attach_anchor(&mut self, cgroup: &Cgroup) -> Result<Links> {
        let links = PROGRAMS.iter().map(|(name, _)| self.attach_program(name, cgroup));
        Ok(Links { of_cgroups: links.collect::<Result<_>>()?, ..Links::default() })
    }

    /// Keeps from the sockets in `cgroup` what comes in, not vouched for, at an interface that [`Names`] has.
    /// Where the kernel can, it also keeps that from the rest of the host.
    pub fn guard_host_sockets(&mut self, cgroup: &Cgroup) -> Result<Links> {
        let Map::LpmTrie(patterns) = self.map("PATTERNS")? else {
            bail!("the eBPF map PATTERNS has an unexpected type");
        };
        let of_netfilter = netfilter::guard(patterns.fd())
            .inspect_err(|error| tracing::debug!("no program in netfilter: {error:#}"))
            .unwrap_or_default();
        Ok(Links { of_cgroups: vec![self.attach_program(HOST_INGRESS, cgroup)?], of_netfilter })
    }

    /// Whether the programs see this socket's traffic. They do if it was made in one of their cgroups.
    pub fn covers(&mut self, socket: BorrowedFd) -> Result<bool> {
        // The hook on this call tags a socket that is older than the programs.
        rustix::net::getsockname(socket)?;
        Ok(self.note(socket).is_some())
    }

    /// Whether the programs have sent this socket to the proxy, or have chosen to leave it alone.
    pub fn is_accounted_for(&mut self, socket: BorrowedFd) -> bool {
        self.note(socket).is_some_and(|note| note.asked_port != 0 || note.exempt != 0)
    }

    /// Has the programs leave a socket of theirs alone.
    pub fn exempt(&mut self, socket: BorrowedFd) -> Result<()> {
        if self.covers(socket)?
            && let Some(note) = self.note(socket)
        {
            SkStorage::try_from(self.map("NOTES")?)?.insert(
                &socket,
                Note { exempt: 1, ..note },
                0,
            )?;
        }
        Ok(())
    }

    fn note(&mut self, socket: BorrowedFd) -> Option<Note> {
        SkStorage::try_from(self.map("NOTES").ok()?).ok()?.get(&socket, 0).ok()
    }

    /// Prints what the programs log, from a thread of its own, if `EGRESS_LOG` asks for it.
    pub fn forward_diagnostics(&mut self) -> Result<()> {
        if !is_logging() {
            return Ok(());
        }
        let mut logger = EbpfLogger::init_with_logger(&mut self.object, Diagnostics)?;
        std::thread::spawn(move || {
            while sys::wait_readable([logger.as_fd()], None).is_ok() {
                logger.flush();
            }
        });
        Ok(())
    }

    /// Returns a descriptor for each of these maps, for another process to use.
    pub fn share_maps(&mut self, names: &[&str]) -> Result<Vec<OwnedFd>> {
        let descriptor = |name| {
            let (Map::LruHashMap(data)
            | Map::HashMap(data)
            | Map::RingBuf(data)
            | Map::SkStorage(data)) = self.map(name)?
            else {
                bail!("the eBPF map {name} has an unexpected type");
            };
            Ok(MapData::fd(data).as_fd().try_clone_to_owned()?)
        };
        names.iter().copied().map(descriptor).collect()
    }

    /// Makes the maps, and loads no program yet.
    pub(super) fn open(owner: Owner) -> Result<Self> {
        let (names, ancestors, reads_names) = match owner {
            Owner::Agent { reads_names: true } => (MAX_CGROUP_NAMES, MAX_ANCESTORS, 1u8),
            _ => (1, 1, 0),
        };
        let (mut loader, mut sandboxes) = (loader()?, 1);
        if let Owner::Agent { .. } = owner {
            // Room for every sandbox's whole pool would cost more than they ever use together.
            sandboxes = 64;
            loader
                .map_max_entries("INBOUND", MAX_INBOUND)
                .map_max_entries("TRANSIENT", MAX_TRANSIENT)
                .map_max_entries("OPENINGS", MAX_OPENINGS);
            for name in LASTING_MAPS.into_iter().filter(|name| Pins::path_of_map(name).exists()) {
                loader.map_pin_path(name, Pins::path_of_map(name));
            }
        }
        // The verifier skips log statements below this level as dead code.
        let level =
            if is_logging() { log::LevelFilter::Debug } else { log::LevelFilter::Off } as u8;
        let object = loader
            .btf(None)
            .map_max_entries("SYNTHETIC", sandboxes * 4096)
            .map_max_entries("ANCESTORS", ancestors)
            .map_max_entries("CGROUP_NAMES", names)
            .map_max_entries("NAMED_CGROUPS", names)
            .override_global("READS_NAMES", &reads_names, true)
            .override_global(aya_log::LEVEL, &level, true)
            .load(OBJECT)?;
        Ok(Self { object })
    }

    pub(crate) fn load_object(owner: Owner) -> Result<Self> {
        let Self { mut object } = Self::open(owner)?;
        let waiting = std::sync::Mutex::new(Vec::from_iter(object.programs_mut()));
        let next = || sys::lock(&waiting).pop();
        let load = || {
            std::iter::from_fn(next).try_for_each(|(name, program)| {
                match program {
                    Program::CgroupSkb(program) => program.load(),
                    Program::CgroupSock(program) => program.load(),
                    Program::CgroupSockAddr(program) => program.load(),
                    Program::SchedClassifier(_) => Ok(()),
                    _ => bail!("{name} has an unexpected type"),
                }
                .with_context(|| format!("the kernel refused {name}"))
            })
        };
        // The verifier would otherwise be over a third of a run's start.
        std::thread::scope(|scope| {
            let others = [(); 3].map(|()| std::thread::Builder::new().spawn_scoped(scope, load));
            let others = others
                .into_iter()
                .flatten()
                .map(|other| other.join().unwrap_or_else(|_| bail!("a loader failed")));
            load().and(others.fold(Ok(()), Result::and))
        })?;
        Ok(Self { object })
    }

    fn attach_program(&mut self, name: &str, cgroup: &Cgroup) -> Result<FdLink> {
        self.link(name, cgroup)
            .with_context(|| format!("cannot attach the eBPF program {name} ({NEEDS})"))
    }

    fn link(&mut self, name: &str, cgroup: &Cgroup) -> Result<FdLink> {
        // The mode for links: they share a hook with other programs, and a child cannot override them.
        let mode = CgroupAttachMode::Single;
        Ok(match self.object.program_mut(name) {
            Some(Program::CgroupSkb(program)) => {
                let hook = match name {
                    HOST_INGRESS => CgroupSkbAttachType::Ingress,
                    _ => CgroupSkbAttachType::Egress,
                };
                let link = program.attach(cgroup, hook, mode)?;
                program.take_link(link)?.try_into()?
            }
            Some(Program::CgroupSock(program)) => {
                let link = program.attach(cgroup, mode)?;
                program.take_link(link)?.try_into()?
            }
            Some(Program::CgroupSockAddr(program)) => {
                let link = program.attach(cgroup, mode)?;
                program.take_link(link)?.try_into()?
            }
            _ => bail!("the object has no such program"),
        })
    }

    /// An entry that stays as it is is not written, since a program may be reading it.
    pub(crate) fn replace<K: Pod + Eq + Hash, V: Pod + PartialEq>(
        &mut self,
        name: &str,
        entries: impl IntoIterator<Item = (K, V)>,
    ) -> Result<()> {
        let mut map = HashMap::<_, K, V>::try_from(self.map(name)?)?;
        let mut stale: std::collections::HashMap<K, V> = map.iter().collect::<Result<_, _>>()?;
        for (key, value) in entries {
            if stale.remove(&key) != Some(value) {
                map.insert(key, value, 0).with_context(|| full(name))?;
            }
        }
        Ok(stale.keys().try_for_each(|key| map.remove(key))?)
    }

    /// Adds before it removes, so a prefix that stays is never missing.
    pub(crate) fn replace_prefixes<const BYTES: usize>(
        &mut self,
        name: &str,
        prefixes: Vec<Key<[u8; BYTES]>>,
    ) -> Result<()> {
        let mut trie = LpmTrie::<_, [u8; BYTES], u8>::try_from(self.map(name)?)?;
        prefixes.iter().try_for_each(|key| trie.insert(key, 1, 0)).with_context(|| full(name))?;
        let wanted: HashSet<_> =
            prefixes.iter().map(|key| (key.prefix_len(), key.data())).collect();
        let keys: Vec<_> = trie.keys().collect::<Result<_, _>>()?;
        let mut stale = keys.iter().filter(|key| !wanted.contains(&(key.prefix_len(), key.data())));
        Ok(stale.try_for_each(|key| trie.remove(key))?)
    }

    #[expect(deprecated, reason = "the successor of this map type needs Linux 6.2")]
    fn store(&mut self, cgroup: &Cgroup, hook: u32, sandbox: Sandbox) -> Result<()> {
        use aya::maps::{CgroupStorage, CgroupStorageKey};
        let mut storage = CgroupStorage::try_from(self.map("SANDBOXES")?)?;
        Ok(storage.insert(CgroupStorageKey::new(cgroup.id()?, hook), sandbox, 0)?)
    }

    pub(crate) fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.object.map_mut(name).with_context(|| format!("the eBPF object has no map {name}"))
    }
}

fn cannot_load() -> String {
    format!("cannot load the eBPF programs ({NEEDS})")
}

fn full(map: &str) -> String {
    format!(
        "the kernel's table {map} is full; name fewer ports, ranges and targets, or detach a sandbox"
    )
}

/// aya's loader parses the kernel's 6 MB of type information, which takes longer than all the rest
/// of a start and which these programs do not use. On a thread that sees no files, it finds none.
fn loader<'a>() -> Result<EbpfLoader<'a>> {
    sys::on_own_thread(|| {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
        rustix::process::chroot("/proc/self/fdinfo")?;
        Ok(EbpfLoader::new())
    })
}
