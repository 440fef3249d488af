//! The maps, and safe ways into them. User space finds them by these names.

use crate::{
    Refused,
    capture::{Client, Inbound},
    names,
};
use aya_ebpf::{
    bindings::{
        BPF_F_CLONE, BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_SK_STORAGE_GET_F_CREATE,
        bpf_map_type::BPF_MAP_TYPE_SK_STORAGE, bpf_sock,
    },
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, RingBuf, lpm_trie::Key},
    helpers::generated::bpf_sk_storage_get,
    macros::btf_map,
};
use core::ptr;
use egress_common::{
    ANY_PORT, AddressKey, AncestorKey, AncestorName, Captured, CgroupName, ClientKey, Denial,
    Endpoint, InterfaceName, Ipv4, NamedCgroup, Naming, Note, ON_HOST, Opening, Origin, PortKey,
    Process, Protocol, Reason, Sandbox, StoredName, Tables,
};

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map]
#[expect(deprecated, reason = "its successor needs Linux 6.2")]
static SANDBOXES: aya_ebpf::btf_maps::CgroupStorage<Sandbox> =
    aya_ebpf::btf_maps::CgroupStorage::new();

#[btf_map]
static DENIED: LpmTrie<Ipv4, u8, 65_536> = LpmTrie::new();

#[btf_map]
static PORTS: HashMap<PortKey, u8, 16_384, ON_DEMAND> = HashMap::new();

/// The programs need only the keys. The names let a new proxy carry on where the last one died.
#[btf_map]
static SYNTHETIC: HashMap<AddressKey, StoredName, 16_384, ON_DEMAND> = HashMap::new();

/// An entry is needed from the SYN until `accept`, so this is a few listen backlogs long.
#[btf_map]
pub static ORIGINS: LruHashMap<ClientKey, Origin, 16_384> = LruHashMap::new();

/// The same, on the proxy's end of each connection. It comes one packet later, but no flood can push it out.
#[btf_map]
pub static ACCEPTED: SocketStorage<Origin, ON_DEMAND> = SocketStorage::new();

/// They tell which container a process was in, even once it has gone. User space sizes it.
#[btf_map]
pub static ANCESTORS: LruHashMap<AncestorKey, AncestorName, 1> = LruHashMap::new();

#[btf_map]
static DENIALS: RingBuf<Denial, { 1 << 19 }> = RingBuf::new();

/// Who sent the last DNS query from each port. For a container, also who opened each connection.
#[btf_map]
pub static ASKERS: LruHashMap<ClientKey, Process, 2048> = LruHashMap::new();

/// How often each refusal found no room in [`DENIALS`].
#[btf_map]
static OVERFLOW: Counts = HashMap::new();

/// The same for those that found no room there either, under one key for each sandbox.
#[btf_map]
static LAST_RESORT: Counts = HashMap::new();

/// How many of the packets that nftables has rejected for each sandbox are on record. No program
/// uses it. It is here to outlast the agent, as the maps above do.
#[btf_map]
static RECORDED: HashMap<u32, u64, 1024, ON_DEMAND> = HashMap::new();

type Counts = HashMap<Denial, u64, 1024, ON_DEMAND>;

/// The starts of the names of guarded interfaces.
#[btf_map]
pub static PATTERNS: LpmTrie<InterfaceName, u8, 16_384> = LpmTrie::new();

/// The containers, by the host's end of their veth and by their sandbox.
#[btf_map]
pub static BY_INTERFACE: Containers = HashMap::new();

#[btf_map]
pub static BY_SANDBOX: Containers = HashMap::new();

type Containers = HashMap<u32, Captured, 1024, ON_DEMAND>;

/// User space sizes this and the next two.
#[btf_map]
pub static OPENINGS: HashMap<Opening, u8, 1, ON_DEMAND> = HashMap::new();

/// The connections that are open to containers.
#[btf_map]
pub static INBOUND: LruHashMap<Inbound, Client, 1> = LruHashMap::new();

/// Those that are opening or closing. They are kept apart, so that many of them push out no idle one.
#[btf_map]
pub static TRANSIENT: LruHashMap<Inbound, Client, 1> = LruHashMap::new();

#[btf_map]
pub static NAMING: Array<Naming, 1> = Array::new();

/// The paths of attached cgroups, as a tree. User space sizes it.
#[btf_map]
pub static CGROUP_NAMES: HashMap<CgroupName, u64, 1, ON_DEMAND> = HashMap::new();

/// The ends of those paths, by their numbers. User space sizes it.
#[btf_map]
pub static NAMED_CGROUPS: HashMap<u64, NamedCgroup, 1, ON_DEMAND> = HashMap::new();

/// What each socket's path came to, so that it is followed only once.
#[btf_map]
pub static FOLLOWED: SocketStorage<u64, ON_DEMAND> = SocketStorage::new();

/// An accepted socket inherits its listener's.
#[btf_map]
static NOTES: SocketStorage<Note, { ON_DEMAND | BPF_F_CLONE as usize }> = SocketStorage::new();

/// aya's own takes no flags, and serves only one kind of hook. The loader reads a map's definition
/// from these types.
#[repr(C)]
pub struct SocketStorage<T, const FLAGS: usize> {
    r#type: *const [i32; BPF_MAP_TYPE_SK_STORAGE as usize],
    key: *const i32,
    value: *const T,
    max_entries: *const [i32; 0],
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the pointers are never followed.
unsafe impl<T, const FLAGS: usize> Sync for SocketStorage<T, FLAGS> {}

impl<T, const FLAGS: usize> SocketStorage<T, FLAGS> {
    const fn new() -> Self {
        Self {
            r#type: ptr::null(),
            key: ptr::null(),
            value: ptr::null(),
            max_entries: ptr::null(),
            map_flags: ptr::null(),
        }
    }

    /// A new one is all zeros.
    #[inline(always)]
    pub fn get_or_new(&self, socket: *mut bpf_sock) -> Option<&'static mut T> {
        self.get(socket, BPF_SK_STORAGE_GET_F_CREATE.into())
    }

    #[inline(always)]
    fn get(&self, socket: *mut bpf_sock, flags: u64) -> Option<&'static mut T> {
        let map = ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the verifier checks `socket`, and the result is null or outlives this run. Two
        // threads on one socket can race on its note, which garbles only what that socket is shown.
        unsafe {
            bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), flags).cast::<T>().as_mut()
        }
    }
}

/// The sandbox for which the running program is to judge `socket`.
///
/// That is the one stored on the cgroup that the program is attached to. On the agent's anchor,
/// which is above all sandboxes and holds the host's own processes too, none is stored.
#[inline(always)]
pub fn sandbox(socket: *mut bpf_sock) -> Option<&'static Sandbox> {
    // SAFETY: cgroup storage exists from the attach on, and the programs only read it.
    let stored = unsafe { &*SANDBOXES.get_ptr_mut() };
    if stored.id != 0 { Some(stored) } else { names::sandbox_of(socket) }
}

#[inline(always)]
pub fn captured(containers: &Containers, key: u32) -> Result<&'static Captured, Refused> {
    // SAFETY: a map's value stays readable for the whole run of a program.
    containers.get_ptr(key).map(|found| unsafe { &*found }).ok_or(Refused)
}

#[inline(always)]
pub fn note(socket: *mut bpf_sock) -> Option<&'static mut Note> {
    NOTES.get(socket, 0)
}

#[inline(always)]
pub fn note_or_new(socket: *mut bpf_sock) -> Option<&'static mut Note> {
    NOTES.get_or_new(socket)
}

#[inline(always)]
pub fn refuse(
    sandbox: &Sandbox,
    protocol: Protocol,
    destination: Endpoint,
    process: Process,
    reason: Reason,
) -> Refused {
    let (protocol, reason) = (protocol as u16, reason as u16);
    let mut denial = Denial { sandbox: sandbox.id, destination, process, protocol, reason };
    if DENIALS.output(denial, 0).is_err() && !count(&OVERFLOW, &denial) {
        (denial.destination, denial.process) = Default::default();
        (denial.protocol, denial.reason) = (Protocol::Other as u16, Reason::Overflow as u16);
        count(&LAST_RESORT, &denial);
    }
    Refused
}

/// False if the map is full.
#[inline(always)]
fn count(counts: &Counts, denial: &Denial) -> bool {
    let counter = counts.get_ptr_mut(denial).or_else(|| {
        // Another processor may have been first.
        let _ = counts.insert(denial, 0, BPF_NOEXIST.into());
        counts.get_ptr_mut(denial)
    });
    #[cfg(target_arch = "bpf")]
    if let Some(counter) = counter {
        use core::intrinsics::{AtomicOrdering::Relaxed, atomic_xadd};
        // SAFETY: a map's value is aligned, and stays valid for the whole run of a program.
        unsafe { atomic_xadd::<u64, u64, { Relaxed }>(counter, 1) };
    }
    counter.is_some()
}

pub struct Maps;

impl Tables for Maps {
    #[inline(always)]
    fn is_synthetic(&self, sandbox: &Sandbox, address: Ipv4) -> bool {
        SYNTHETIC.get_ptr(AddressKey { sandbox: sandbox.id, address }).is_some()
    }

    #[inline(always)]
    fn is_denied(&self, ip: Ipv4) -> bool {
        DENIED.get(&Key::new(32, ip)).is_some()
    }

    #[inline(always)]
    fn is_named_port(&self, sandbox: &Sandbox, port: u32) -> bool {
        let has = |port| PORTS.get_ptr(PortKey { sandbox: sandbox.id, port }).is_some();
        has(port) || has(ANY_PORT.into())
    }

    #[inline(always)]
    fn is_host_port(&self, sandbox: &Sandbox, port: u32) -> bool {
        PORTS.get_ptr(PortKey { sandbox: sandbox.id, port: port | ON_HOST }).is_some()
    }
}
