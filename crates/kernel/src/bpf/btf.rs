//! Finds fields in the running kernel's structures, from its type information (BTF).
//!
//! Rust cannot emit the relocations with which a loader would do this. The libraries that parse BTF
//! build all of its 100,000 types, and this needs a dozen.

use anyhow::{Context, Result};
use egress_common::Offsets;

const PATH: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;

pub struct Btf<'a> {
    /// By ID, less one.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

struct Type<'a> {
    name: u32,
    kind: u32,
    /// For a typedef, the ID of the type that it names.
    target: u32,
    /// For a struct or a union, three words for each member: its name, type and offset in bits.
    members: &'a [[u8; 4]],
}

pub fn read() -> Result<Vec<u8>> {
    std::fs::read(PATH).with_context(|| format!("cannot read {PATH}"))
}

pub fn offsets() -> Result<Offsets> {
    let bytes = read()?;
    let btf = Btf::new(&bytes)?;
    let find = |structure, path| btf.field(structure, path);
    Ok(Offsets {
        socket_cgroup: find("sock", "sk_cgrp_data.cgroup")?,
        cgroup_level: find("cgroup", "level")?,
        cgroup_ancestors: find("cgroup", "ancestors")?,
        cgroup_node: find("cgroup", "kn")?,
        node_id: find("kernfs_node", "id")?,
        node_name: find("kernfs_node", "name")?,
        packet_device: find("sk_buff", "dev")?,
        device_name: find("net_device", "name")?,
        device_network: find("net_device", "nd_net.net")?,
        network_cookie: find("net", "net_cookie")?,
    })
}

impl<'a> Btf<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        Self::parse(bytes).with_context(|| format!("cannot understand {PATH}"))
    }

    /// Its offset in bytes.
    pub fn field(&self, structure: &str, path: &str) -> Result<u32> {
        self.offset(structure, path).with_context(|| format!("{PATH} has no {structure}.{path}"))
    }

    /// Its ID.
    pub fn function(&self, name: &str) -> Result<u32> {
        let is_wanted = |one: &Type| one.kind == FUNCTION && self.is_called(one.name, name);
        let index = self.types.iter().rposition(is_wanted);
        Ok(index.with_context(|| format!("{PATH} has no {name}"))? as u32 + 1)
    }

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = bytes.starts_with(&MAGIC.to_ne_bytes()).then_some(bytes.as_chunks().0)?;
        let [_, header_length, types_at, types_length, strings_at, _] =
            header.first_chunk()?.map(|word| u32::from_ne_bytes(word) as usize);
        let sections = bytes.get(header_length..)?;
        let mut words = sections.get(types_at..types_at + types_length)?.as_chunks().0;
        let mut types = Vec::new();
        while let Some((head, rest)) = words.split_first_chunk() {
            let [name, info, target] = head.map(u32::from_ne_bytes);
            let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
            let (members, rest) = rest.split_at_checked(trailing_words(kind, count)?)?;
            types.push(Type { name, kind, target, members });
            words = rest;
        }
        Some(Self { types, strings: sections.get(strings_at..)? })
    }

    /// In bytes. `path` names a member, or members within one another with dots between them.
    fn offset(&self, structure: &str, path: &str) -> Option<u32> {
        let is_wanted = |one: &&Type| one.kind == STRUCT && self.is_called(one.name, structure);
        let (mut within, mut offset) = (self.types.iter().find(is_wanted)?, 0);
        for name in path.split('.') {
            let (member, at) = self.member(within, name)?;
            (within, offset) = (member, offset + at);
        }
        Some(offset)
    }

    /// Its type and offset. It may be in a struct or a union that has no name of its own.
    fn member(&self, within: &Type, name: &str) -> Option<(&Type<'a>, u32)> {
        let members = matches!(within.kind, STRUCT | UNION).then_some(within.members)?;
        members.as_chunks().0.iter().find_map(|member| {
            let [own_name, id, bits] = member.map(u32::from_ne_bytes);
            let (member, at) = (self.resolve(id)?, (bits & 0xff_ffff) / 8);
            match own_name {
                0 => self.member(member, name).map(|(inner, further)| (inner, at + further)),
                _ => self.is_called(own_name, name).then_some((member, at)),
            }
        })
    }

    fn resolve(&self, id: u32) -> Option<&Type<'a>> {
        let found = self.types.get(id.checked_sub(1)? as usize)?;
        if found.kind == TYPEDEF { self.resolve(found.target) } else { Some(found) }
    }

    fn is_called(&self, string: u32, name: &str) -> bool {
        let text = self.strings.get(string as usize..).unwrap_or_default();
        text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }
}

/// How many words follow the three that every type has. `None` for a kind that is unknown.
fn trailing_words(kind: u32, count: usize) -> Option<usize> {
    Some(match kind {
        // Pointers, forward declarations, typedefs, qualifiers, functions, floats and type tags.
        2 | 7..=12 | 16 | 18 => 0,
        // Integers, variables and declaration tags.
        1 | 14 | 17 => 1,
        // Arrays.
        3 => 3,
        // Enums and prototypes.
        6 | 13 => 2 * count,
        // Data sections and 64-bit enums too.
        STRUCT | UNION | 15 | 19 => 3 * count,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_through_typedefs_and_unnamed_members() {
        let strings = b"\0outer\0first\0second\0";
        let (outer, first, second) = (1, 7, 13);
        let types: [&[u32]; 4] = [
            &[0, 1 << 24, 4, 32],
            &[0, UNION << 24 | 1, 4, second, 1, 0],
            &[0, TYPEDEF << 24, 2],
            &[outer, STRUCT << 24 | 3, 12, first, 3, 32, 0, 2, 64, outer, 1, 0],
        ];
        let length = 4 * types.concat().len() as u32;
        let header = [u32::from(MAGIC), 24, 0, length, length, strings.len() as u32];
        let words = header.into_iter().chain(types.concat()).flat_map(u32::to_ne_bytes);
        let bytes: Vec<_> = words.chain(*strings).collect();
        let btf = Btf::parse(&bytes).unwrap();
        let found = ["first.second", "second", "sec"].map(|path| btf.offset("outer", path));
        assert_eq!(found, [Some(4), Some(8), None]);
        assert!(Btf::parse(&bytes[..40]).is_none());
    }
}
