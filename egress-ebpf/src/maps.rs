//! The maps, and safe ways into them. User space finds them by these names.

use crate::Refused;
use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE, bpf_sock},
    btf_maps::{HashMap, LpmTrie, LruHashMap, RingBuf, SkStorage, lpm_trie::Key},
    helpers::generated::bpf_sk_storage_get,
    macros::btf_map,
};
use core::ptr;
use egress_common::{
    AddressKey, ClientKey, DNS_SLOTS, Denial, Endpoint, Ipv4, Origin, PortKey, Process, Protocol,
    Reason, Sandbox, StoredName, Tables,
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

#[btf_map]
static NOTES: SkStorage<Note> = SkStorage::new();

/// What the hooks remember about a socket.
#[repr(C)]
pub struct Note {
    /// The packet hook may run on behalf of no process at all, so it cannot ask.
    pub process: Process,
    /// The address that the worker asked for, by the slot that it was sent to. TCP uses slot 0.
    pub asked: [Ipv4; DNS_SLOTS],
    pub asked_port: u16,
    pub next_slot: u16,
}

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

// aya's own accessors take only a socket-address context.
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
    // A full buffer loses the record, never the refusal.
    let _ =
        DENIALS.output(Denial { sandbox: sandbox.id, destination, process, protocol, reason }, 0);
    Refused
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
        PORTS.get_ptr(PortKey { sandbox: sandbox.id, port }).is_some()
    }
}
