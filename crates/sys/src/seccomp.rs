//! Compiles and installs filters of system calls.

#![expect(unsafe_code, reason = "seccompiler takes no flags, and returns no descriptor")]

use anyhow::Result;
use libc::{c_int, c_long};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// A call, and the cases in which it matches. With no cases it always does.
pub type Call = (c_long, Vec<SeccompRule>);

/// Every other call seems not to exist, so that the C library falls back from a newer one.
pub fn allow_only(calls: Vec<Call>) -> Result<()> {
    let absent = SeccompAction::Errno(libc::ENOSYS as u32);
    load(&compile_with(calls, SeccompAction::Allow, absent)?, 0).map(drop)
}

/// Holds when all of these comparisons of 32-bit arguments do.
pub fn case(conditions: &[(u8, SeccompCmpOp, u64)]) -> Result<SeccompRule> {
    let conditions = (conditions.iter().cloned()).map(|(argument, test, value)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)
    });
    Ok(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?)
}

pub fn compile(calls: Vec<Call>, action: SeccompAction) -> Result<BpfProgram> {
    compile_with(calls, action, SeccompAction::Allow)
}

/// The result also kills a process that makes a call of another architecture, such as i386.
fn compile_with(
    calls: Vec<Call>,
    action: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram> {
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(calls.into_iter().collect(), otherwise, action, architecture)?;
    let step = |code: u32, k, jf| seccompiler::sock_filter { code: code as u16, jt: 0, jf, k };
    // x32 passes for x86-64, with bit 30 set in the call's number, so no rule would match it.
    let mut program = vec![
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1 << 30, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
    ];
    program.extend(BpfProgram::try_from(filter)?);
    Ok(program)
}

pub fn load(program: &BpfProgram, flags: libc::c_ulong) -> Result<c_int> {
    let program = libc::sock_fprog {
        len: program.len().try_into()?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel only reads `program`, whose two `sock_filter` types have one layout.
    let result = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    };
    Ok(nix::errno::Errno::result(result)? as c_int)
}
