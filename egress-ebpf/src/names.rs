//! Reads the names of cgroups and interfaces out of the kernel's own structures.
//!
//! A cgroup that is removed and made again has another ID and none of the old one's programs, and
//! no agent can attach them before its first packet. Its path is the same from its first instant.

use crate::maps;
use aya_ebpf::{
    Global,
    bindings::{__sk_buff, bpf_sock},
    helpers::{bpf_probe_read_kernel, generated::bpf_probe_read_kernel_str},
};
use core::ptr;
use egress_common::{
    AncestorKey, AncestorName, CGROUP_LEVELS, CgroupName, InterfaceName, NOTED_ANCESTORS, Naming,
    Sandbox,
};

/// While it is 0, the verifier skips this module as dead code.
#[unsafe(no_mangle)]
static READS_NAMES: Global<u8> = Global::new(0);

/// The sandbox whose path the socket's cgroup is at or beneath, unless its own programs see to it.
#[inline(always)]
pub fn sandbox_of(socket: *mut bpf_sock) -> Option<&'static Sandbox> {
    let naming = naming()?;
    let (generation, followed) = (naming.generation, maps::FOLLOWED.get_or_new(socket));
    // One word holds the generation and the number, so that no processor sees half of another's write.
    let remembered = followed.as_deref().copied().filter(|word| word >> 32 == generation);
    let number = match remembered {
        Some(word) => word & u64::from(u32::MAX),
        None => {
            let number = follow_path(socket, naming).unwrap_or(0);
            if let Some(word) = followed {
                *word = generation << 32 | number;
            }
            number
        }
    };
    if number == 0 {
        return None;
    }
    // SAFETY: a map's value stays readable for the whole run of a program.
    maps::NAMED_CGROUPS.get_ptr(number).map(|named| unsafe { &(*named).sandbox })
}

/// The interface at which a packet came in, if that is one of the host's network namespace.
#[inline(always)]
pub fn interface_of(packet: *mut __sk_buff) -> Option<InterfaceName> {
    let Naming { offsets, namespace, .. } = naming()?;
    let device = field(address_of(packet)?, offsets.packet_device)?;
    let cookie: u64 = field(field(device, offsets.device_network)?, offsets.network_cookie)?;
    if cookie == *namespace { field(device, offsets.device_name) } else { None }
}

/// Notes the last names of the path of the socket's cgroup, unless that has been done.
#[inline(always)]
pub fn note_ancestors(socket: *mut bpf_sock) -> Option<()> {
    let offsets = &naming()?.offsets;
    let cgroup: u64 = field(address_of(socket)?, offsets.socket_cgroup)?;
    let id: u64 = field(field(cgroup, offsets.cgroup_node)?, offsets.node_id)?;
    if maps::ANCESTORS.get_ptr(AncestorKey { cgroup: id as u32, height: 0 }).is_some() {
        return Some(());
    }
    let depth: u32 = field(cgroup, offsets.cgroup_level)?;
    for height in 0..NOTED_ANCESTORS {
        let level = depth.checked_sub(height)?;
        let ancestor = field(cgroup + u64::from(level) * 8, offsets.cgroup_ancestors)?;
        let address: u64 = field(field(ancestor, offsets.cgroup_node)?, offsets.node_name)?;
        let name = &mut AncestorName([0; _]);
        let (buffer, size) = (name.0.as_mut_ptr().cast(), name.0.len() as u32);
        // SAFETY: the buffer has the size given, and the helper checks the address.
        unsafe { bpf_probe_read_kernel_str(buffer, size, address as *const _) };
        maps::ANCESTORS.insert(AncestorKey { cgroup: id as u32, height }, name, 0).ok()?;
    }
    Some(())
}

#[inline(always)]
fn naming() -> Option<&'static Naming> {
    if READS_NAMES.load() == 0 { None } else { maps::NAMING.get(0) }
}

/// Goes from the top of the hierarchy towards the socket's cgroup, for as long as the path is one
/// that is attached. So it takes no longer however deep a worker nests its own cgroups.
#[inline(always)]
fn follow_path(socket: *mut bpf_sock, Naming { offsets, top, .. }: &Naming) -> Option<u64> {
    let cgroup: u64 = field(address_of(socket)?, offsets.socket_cgroup)?;
    let depth: u32 = field(cgroup, offsets.cgroup_level)?;
    let mut parent = None;
    for level in 0..CGROUP_LEVELS {
        if level > depth {
            break;
        }
        let ancestor = field(cgroup + u64::from(level) * 8, offsets.cgroup_ancestors)?;
        let node = field(ancestor, offsets.cgroup_node)?;
        let id: u64 = field(node, offsets.node_id)?;
        let Some(above) = parent else {
            parent = (id == *top).then_some(0);
            continue;
        };
        let number = step(above, field(node, offsets.node_name)?)?;
        // SAFETY: a map's value stays readable for the whole run of a program.
        if let Some(named) = unsafe { maps::NAMED_CGROUPS.get(number) } {
            return (named.attached != id).then_some(number);
        }
        parent = Some(number);
    }
    None
}

/// The number of the child of `parent` whose name is at the address `name`.
#[inline(always)]
fn step(parent: u64, name: u64) -> Option<u64> {
    let key = &mut CgroupName { parent, name: [0; _] };
    // SAFETY: the buffer has the size given, the helper checks the address, and the value is copied.
    unsafe {
        let size = key.name.len() as u32;
        bpf_probe_read_kernel_str(key.name.as_mut_ptr().cast(), size, name as *const _);
        maps::CGROUP_NAMES.get(key).copied()
    }
}

/// The verifier allows no arithmetic on these pointers, but it does on a copy that a helper has made.
#[inline(always)]
fn address_of<T>(pointer: *mut T) -> Option<u64> {
    // SAFETY: it reads this function's own stack.
    unsafe { bpf_probe_read_kernel(ptr::from_ref(&pointer).cast()) }.ok()
}

#[inline(always)]
fn field<T>(structure: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and callers ask only for integers.
    unsafe { bpf_probe_read_kernel((structure + u64::from(offset)) as *const T) }.ok()
}
