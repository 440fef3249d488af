//! Short programs of a type that aya cannot load, put together with this kernel's offsets in them, and the calls that aya lacks.

#![expect(unsafe_code, reason = "aya makes these calls only for the programs that it has loaded")]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

/// From the kernel's `linux/bpf.h`.
const PROG_LOAD: libc::c_int = 5;
const OBJ_PIN: libc::c_int = 6;
const PROG_ATTACH: libc::c_int = 8;
const PROG_DETACH: libc::c_int = 9;
const F_REPLACE: u32 = 1 << 2;
const F_BEFORE: u32 = 1 << 3;
const LINK_CREATE: libc::c_int = 28;
const MAP_LOOKUP_ELEM: u32 = 1;
const PROBE_READ_KERNEL: u32 = 113;
const ALLOW_MULTI: u32 = 2;
const IS_MAP: u8 = 1;

/// The first holds a helper's result, the next three its arguments, and the last the top of the stack.
const RESULT: Register = Register(0);
const ARGUMENTS: [Register; 3] = [Register(1), Register(2), Register(3)];
const FRAME: Register = Register(10);
/// The places on the stack of the word that a read goes through, and of a map's key.
const SCRATCH: i16 = -8;
const KEY: i16 = -32;

#[derive(Clone, Copy)]
pub struct Register(u8);

/// These outlast a helper's call.
pub const KEPT: [Register; 3] = [Register(6), Register(7), Register(8)];

#[repr(u8)]
#[derive(Clone, Copy)]
enum Operation {
    Continuation = 0x00,
    Jump = 0x05,
    Add = 0x07,
    IfZero = 0x15,
    SetWide = 0x18,
    IfSame = 0x1d,
    IfAnyBit = 0x45,
    UnlessZero = 0x55,
    StoreHalf = 0x62,
    Load = 0x79,
    Clear = 0x7a,
    Call = 0x85,
    Exit = 0x95,
    Set = 0xb7,
    Copy = 0xbf,
}

#[repr(C)]
struct Instruction {
    operation: Operation,
    registers: u8,
    offset: i16,
    value: u32,
}

/// A program that returns 1 to let something pass, and 0 to refuse it.
#[derive(Default)]
pub struct Code(Vec<Instruction>);

/// The start of `union bpf_attr`, as a load reads it.
#[repr(C)]
#[derive(Default)]
struct LoadAttributes {
    kind: u32,
    length: u32,
    instructions: u64,
    license: u64,
    unused: [u32; 11],
    attach_type: u32,
    more_unused: [u32; 9],
    hook: u32,
}

impl Code {
    /// Takes a pointer out of the program's context. Call it before anything else.
    pub fn take(&mut self, to: Register, offset: u32) {
        self.push(Operation::Load, to, ARGUMENTS[0], offset as i16, 0);
    }

    /// Reads a field of up to eight bytes from the structure that `base` points to.
    pub fn read(&mut self, to: Register, base: Register, offset: u32, bytes: u32) {
        self.push(Operation::Clear, FRAME, RESULT, SCRATCH, 0);
        self.read_to_stack(SCRATCH, base, offset, bytes);
        self.push(Operation::Load, to, FRAME, SCRATCH, 0);
    }

    /// Makes such a field a part of the key, which has room for 24 bytes.
    pub fn read_key(&mut self, at: i16, base: Register, offset: u32, bytes: u32) {
        self.read_to_stack(KEY + at, base, offset, bytes);
    }

    pub fn set_key(&mut self, at: i16, value: u32) {
        self.push(Operation::StoreHalf, FRAME, RESULT, KEY + at, value);
    }

    /// The register that it returns is zero if the map lacks the key.
    pub fn look_up(&mut self, map: impl AsFd) -> Register {
        let map = map.as_fd().as_raw_fd() as u32;
        self.push(Operation::SetWide, ARGUMENTS[0], Register(IS_MAP), 0, map);
        self.push(Operation::Continuation, RESULT, RESULT, 0, 0);
        self.point(ARGUMENTS[1], FRAME, KEY as u32);
        self.push(Operation::Call, RESULT, RESULT, 0, MAP_LOOKUP_ELEM);
        RESULT
    }

    pub fn pass_if_zero(&mut self, register: Register) {
        self.pass_if(Operation::IfZero, register, RESULT, 0);
    }

    pub fn pass_unless_zero(&mut self, register: Register) {
        self.pass_if(Operation::UnlessZero, register, RESULT, 0);
    }

    pub fn pass_if_same(&mut self, left: Register, right: Register) {
        self.pass_if(Operation::IfSame, left, right, 0);
    }

    pub fn pass_if_any(&mut self, register: Register, bits: u32) {
        self.pass_if(Operation::IfAnyBit, register, RESULT, bits);
    }

    /// What has not passed by now is refused. `hook` is the ID of a kernel's function, or 0.
    pub fn load(mut self, kind: u32, attach_type: u32, hook: u32) -> io::Result<OwnedFd> {
        self.end(false);
        let attributes = LoadAttributes {
            kind,
            length: self.0.len() as u32,
            instructions: self.0.as_ptr() as u64,
            license: c"Dual MIT/GPL".as_ptr() as u64,
            attach_type,
            hook,
            ..LoadAttributes::default()
        };
        // SAFETY: both addresses are of memory that outlives the call, which returns a new descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &attributes)?) })
    }

    fn pass_if(&mut self, test: Operation, left: Register, right: Register, value: u32) {
        self.push(test, left, right, 1, value);
        self.push(Operation::Jump, RESULT, RESULT, 2, 0);
        self.end(true);
    }

    fn end(&mut self, passes: bool) {
        self.push(Operation::Set, RESULT, RESULT, 0, passes.into());
        self.push(Operation::Exit, RESULT, RESULT, 0, 0);
    }

    fn read_to_stack(&mut self, place: i16, base: Register, offset: u32, bytes: u32) {
        self.point(ARGUMENTS[0], FRAME, place as u32);
        self.push(Operation::Set, ARGUMENTS[1], RESULT, 0, bytes);
        self.point(ARGUMENTS[2], base, offset);
        self.push(Operation::Call, RESULT, RESULT, 0, PROBE_READ_KERNEL);
    }

    fn point(&mut self, to: Register, base: Register, offset: u32) {
        self.push(Operation::Copy, to, base, 0, 0);
        self.push(Operation::Add, to, RESULT, 0, offset);
    }

    fn push(
        &mut self,
        operation: Operation,
        to: Register,
        from: Register,
        offset: i16,
        value: u32,
    ) {
        self.0.push(Instruction { operation, registers: from.0 << 4 | to.0, offset, value });
    }
}

/// `details` are the words that this type of link adds.
pub fn link(program: impl AsFd, attach_type: u32, details: [u32; 4]) -> io::Result<OwnedFd> {
    let attributes = [[program.as_fd().as_raw_fd() as u32, 0, attach_type, 0], details];
    // SAFETY: the attributes are integers only, and the call returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(LINK_CREATE, &attributes)?) })
}

/// It stays until the cgroup goes.
pub fn attach(program: impl AsFd, cgroup: impl AsFd, attach_type: u32) -> io::Result<()> {
    let [cgroup, program] = [cgroup.as_fd(), program.as_fd()].map(|fd| fd.as_raw_fd() as u32);
    // SAFETY: the attributes are integers only.
    unsafe { bpf(PROG_ATTACH, &[cgroup, program, attach_type, ALLOW_MULTI]) }.map(drop)
}

/// Puts `program` on a tcx hook of a link, in place of another or else ahead of all. It has no bpf
/// link, so it stays for as long as the network link does.
pub fn attach_tcx(
    link: u32,
    hook: u32,
    program: BorrowedFd,
    replaced: Option<BorrowedFd>,
) -> io::Result<()> {
    let [flags, replaced] =
        replaced.map_or([F_BEFORE, 0], |old| [F_REPLACE, old.as_raw_fd() as u32]);
    // SAFETY: the attributes are integers only.
    unsafe { bpf(PROG_ATTACH, &[link, program.as_raw_fd() as u32, hook, flags, replaced]) }
        .map(drop)
}

pub fn detach_tcx(link: u32, hook: u32, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the attributes are integers only.
    unsafe { bpf(PROG_DETACH, &[link, program.as_raw_fd() as u32, hook]) }.map(drop)
}

pub fn pin(link: impl AsFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the address is of a string that outlives the call.
    unsafe { bpf(OBJ_PIN, &[path.as_ptr() as u64, link.as_fd().as_raw_fd() as u64]) }.map(drop)
}

/// # Safety
///
/// Any address in `attributes` must be valid for what the command does with it.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<RawFd> {
    let (address, size) = (std::ptr::from_ref(attributes), size_of::<T>());
    // SAFETY: the kernel reads no more than `size` bytes.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, address, size) };
    Ok(nix::errno::Errno::result(result as RawFd)?)
}
