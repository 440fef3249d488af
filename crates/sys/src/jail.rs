//! Keeps a process that reads hostile input to the files and system calls that it needs, should that
//! input ever take it over.

use crate::seccomp;
use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    Scope, path_beneath_rules,
};
use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};

/// What an older kernel lacks of it is left out.
const LANDLOCK: ABI = ABI::V6;

/// Every jail allows these, with any arguments.
const CALLS: &[c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_connect,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_eventfd2,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fcntl,
    libc::SYS_fstat,
    libc::SYS_futex,
    libc::SYS_getcpu,
    libc::SYS_getpeername,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_getrusage,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_gettid,
    libc::SYS_gettimeofday,
    libc::SYS_lseek,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_newfstatat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_sendmmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_set_robust_list,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_sigaltstack,
    libc::SYS_statx,
    libc::SYS_write,
    libc::SYS_writev,
];

const LINK_CALLS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
    libc::SYS_readlinkat,
];

/// From the kernel's `enum bpf_cmd`: look up, update, delete, next key, and describe.
const MAP_COMMANDS: [c_int; 5] = [1, 2, 3, 4, 15];

/// What a process may do besides computing and using the descriptors that it has.
#[derive(Clone, Copy, PartialEq)]
pub enum Jail {
    /// It may connect over IP, use the eBPF maps that it has, and read `/proc`.
    Proxy,
    /// It may connect over IP. This is for the fetcher, the publisher, the relay and the probe.
    Client,
    /// It may connect to unix sockets, follow symlinks, and read `/proc`.
    DockerFilter,
    /// It may do nothing more. This is for a connection to the API.
    Api,
}

/// It binds the calling thread and those that it starts, so call it before there is another.
pub fn enter(jail: Jail) -> Result<()> {
    // Where any crate of the build wants tokio's signals, the first runtime makes a socket pair.
    #[cfg(feature = "tokio")]
    drop(crate::runtime()?);
    rustix::thread::set_no_new_privs(true)?;
    restrict_files(jail).context("cannot apply a helper's Landlock rules")?;
    restrict_calls(jail)
        .context("cannot install a helper's seccomp filter (egress needs CONFIG_SECCOMP_FILTER)")
}

pub fn has_landlock() -> bool {
    crate::on_own_thread(|| restrict_files(Jail::Proxy))
        .is_ok_and(|status| status != RulesetStatus::NotEnforced)
}

/// `/proc` tells which cgroup a process is in.
fn restrict_files(jail: Jail) -> Result<RulesetStatus> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(LANDLOCK))?;
    let readable = path_beneath_rules(
        matches!(jail, Jail::Proxy | Jail::DockerFilter).then_some("/proc"),
        AccessFs::ReadFile,
    );
    Ok(ruleset.create()?.add_rules(readable)?.restrict_self()?.ruleset)
}

fn restrict_calls(jail: Jail) -> Result<()> {
    let one_of = |argument, values: &[c_int]| {
        values.iter().map(|value| seccomp::case(&[(argument, Eq, *value as u64)])).collect()
    };
    let masked = |argument, mask: c_int, value: c_int| {
        seccomp::case(&[(argument, MaskedEq(mask as u64), value as u64)]).map(|case| vec![case])
    };
    let family = |family: c_int| seccomp::case(&[(0, Eq, family as u64)]);
    let sockets = match jail {
        Jail::Api => Vec::new(),
        Jail::DockerFilter => vec![family(libc::AF_UNIX)],
        // The dialler lists the host's addresses over netlink.
        Jail::Proxy | Jail::Client => vec![
            family(libc::AF_INET),
            family(libc::AF_INET6),
            seccomp::case(&[(0, Eq, libc::AF_NETLINK as u64), (2, Eq, libc::NETLINK_ROUTE as u64)]),
        ],
    };
    let own = match jail {
        Jail::Proxy => vec![(libc::SYS_bpf, one_of(0, &MAP_COMMANDS))],
        Jail::Client | Jail::Api => Vec::new(),
        Jail::DockerFilter => LINK_CALLS.iter().map(|call| (*call, Ok(Vec::new()))).collect(),
    };
    let limited = [
        (libc::SYS_clone, masked(0, libc::CLONE_THREAD, libc::CLONE_THREAD)),
        (libc::SYS_ioctl, one_of(1, &[libc::FIONBIO as c_int])),
        (libc::SYS_mmap, masked(2, libc::PROT_EXEC, 0)),
        (libc::SYS_mprotect, masked(2, libc::PROT_EXEC, 0)),
        (libc::SYS_openat, masked(2, libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC, 0)),
        (libc::SYS_prctl, one_of(0, &[libc::PR_SET_NAME])),
        // An abort signals its own thread.
        (libc::SYS_tgkill, one_of(0, &[std::process::id() as c_int])),
    ];
    // A call that has no cases is allowed with any arguments.
    let sockets = (!sockets.is_empty()).then(|| (libc::SYS_socket, sockets.into_iter().collect()));
    let free = CALLS.iter().map(|call| (*call, Ok(Vec::new())));
    let calls =
        free.chain(limited).chain(sockets).chain(own).map(|(call, cases)| Ok((call, cases?)));
    seccomp::allow_only(calls.collect::<Result<_>>()?)
}
