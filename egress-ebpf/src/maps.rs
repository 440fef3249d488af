//! The maps, and safe ways into them. User space finds them by these names.

use crate::Refused;
use aya_ebpf::{
    bindings::{
        BPF_F_CLONE, BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_SK_STORAGE_GET_F_CREATE,
        bpf_map_type::BPF_MAP_TYPE_SK_STORAGE, bpf_sock,
    },
    btf_maps::{HashMap, LpmTrie, LruHashMap, RingBuf, lpm_trie::Key},
    helpers::generated::bpf_sk_storage_get,
    macros::btf_map,
};
use core::ptr;
use egress_common::{
    ANY_PORT, AddressKey, ClientKey, Denial, Endpoint, Ipv4, Note, Origin, PortKey, Process,
    Protocol, Reason, Sandbox, StoredName, Tables,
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

#[btf_map]
static DENIALS: RingBuf<Denial, { 1 << 19 }> = RingBuf::new();

/// Who sent the last DNS query from each port.
#[btf_map]
pub static ASKERS: LruHashMap<ClientKey, Process, 2048> = LruHashMap::new();

/// How often each refusal found no room in [`DENIALS`].
#[btf_map]
static OVERFLOW: Counts = HashMap::new();

/// The same for those that found no room there either, under one key for each sandbox.
#[btf_map]
static LAST_RESORT: Counts = HashMap::new();

type Counts = HashMap<Denial, u64, 1024, ON_DEMAND>;

/// The sandbox of each guarded interface, by the interface's index.
#[btf_map]
pub static INTERFACES: HashMap<u32, u32, 16_384, ON_DEMAND> = HashMap::new();

#[btf_map]
static NOTES: Notes = Notes {
    r#type: ptr::null(),
    key: ptr::null(),
    value: ptr::null(),
    max_entries: ptr::null(),
    map_flags: ptr::null(),
};

/// Socket storage that an accepted socket inherits from its listener; aya's own has no such flag.
/// The loader reads a map's definition from these types.
#[repr(C)]
struct Notes {
    r#type: *const [i32; BPF_MAP_TYPE_SK_STORAGE as usize],
    key: *const i32,
    value: *const Note,
    max_entries: *const [i32; 0],
    map_flags: *const [i32; ON_DEMAND | BPF_F_CLONE as usize],
}

// SAFETY: the pointers are never followed.
unsafe impl Sync for Notes {}

/// The sandbox whose cgroup the running program is attached to.
#[inline(always)]
pub fn sandbox() -> Result<&'static Sandbox, Refused> {
    // SAFETY: cgroup storage exists from the attach on, and the programs only read it.
    let sandbox = unsafe { &*SANDBOXES.get_ptr_mut() };
    if sandbox.id == 0 { Err(Refused) } else { Ok(sandbox) }
}

#[inline(always)]
pub fn note(socket: *mut bpf_sock) -> Option<&'static mut Note> {
    note_with(socket, 0)
}

#[inline(always)]
pub fn note_or_new(socket: *mut bpf_sock) -> Option<&'static mut Note> {
    note_with(socket, BPF_SK_STORAGE_GET_F_CREATE.into())
}

#[inline(always)]
fn note_with(socket: *mut bpf_sock, flags: u64) -> Option<&'static mut Note> {
    let map = ptr::from_ref(&NOTES).cast_mut().cast();
    // SAFETY: the verifier checks `socket`, and the result is null or outlives this run. Two
    // threads on one socket can race on its note, which garbles only what that socket is shown.
    unsafe {
        bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), flags).cast::<Note>().as_mut()
    }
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
}
