//! The seccomp filters of a worker and of its ghosts.
//!
//! A ghost's filter lets the host's kernel serve the calls that reach only the ghost's own memory, threads and
//! descriptors. It stops those that may concern the guest or commit memory, and the worker decides them (`calls`). A
//! call that is on no list stops too, and the worker refuses it by name. Each launch's filter is built from its use in
//! the manifest, so that it stops no more calls than that use needs.

use libc::*;
use louver_sys::bpf::*;
use louver_sys::trace::resumer::stop_timed_waits;

use crate::manifest::{Channel, Use};

/// Reading a guest's terminal or pipe ahead would take what is not the ghost's. So its descriptor is put at
/// or above this, and the filter can tell when it is used.
pub const FIRST_LAZY: u32 = 448;

/// These reach only the ghost's own memory, threads, descriptors and namespaces.
#[rustfmt::skip]
const NATIVE: &[c_long] = &[
    SYS_write, SYS_futex, SYS_rt_sigprocmask, SYS_getpid, SYS_clock_gettime, SYS_getrandom, SYS_writev, SYS_pread64,
    SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_lseek, SYS_ftruncate, SYS_fallocate, SYS_fadvise64,
    SYS_pipe, SYS_pipe2, SYS_close_range, SYS_eventfd2, SYS_epoll_create1, SYS_epoll_wait, SYS_epoll_pwait,
    SYS_timerfd_create, SYS_timerfd_settime, SYS_timerfd_gettime, SYS_signalfd4, SYS_bind, SYS_listen, SYS_accept,
    SYS_accept4, SYS_shutdown, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_getcwd, SYS_fchdir, SYS_umask, SYS_gettid, SYS_getppid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid,
    SYS_getresgid, SYS_getgroups, SYS_setuid, SYS_setgid, SYS_setresuid, SYS_setresgid, SYS_setsid, SYS_getsid,
    SYS_setpgid, SYS_getpgid, SYS_getpgrp, SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigaction, SYS_rt_sigreturn,
    SYS_rt_sigpending, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_pause, SYS_alarm, SYS_setitimer,
    SYS_getitimer, SYS_timer_create, SYS_timer_settime, SYS_timer_gettime, SYS_timer_delete, SYS_nanosleep,
    SYS_clock_nanosleep, SYS_clock_getres, SYS_time, SYS_gettimeofday, SYS_times, SYS_getrusage, SYS_uname,
    SYS_sysinfo, SYS_sched_yield, SYS_sched_getaffinity, SYS_getcpu, SYS_getpriority, SYS_set_tid_address,
    SYS_set_robust_list, SYS_arch_prctl, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_restart_syscall,
    SYS_execve, SYS_vfork, SYS_getrlimit, SYS_setrlimit, SYS_msync, SYS_mincore,
];

/// The worker decides each of these, unless an argument shows that it need not.
#[rustfmt::skip]
const DECIDED: &[c_long] = &[
    SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_dup, SYS_dup2, SYS_dup3, SYS_fcntl, SYS_epoll_ctl, SYS_poll,
    SYS_ppoll, SYS_select, SYS_pselect6, SYS_close, SYS_ioctl, SYS_fsync, SYS_fdatasync, SYS_getdents64, SYS_open,
    SYS_openat, SYS_creat, SYS_stat, SYS_lstat, SYS_fstat, SYS_newfstatat, SYS_access, SYS_faccessat, SYS_faccessat2,
    SYS_readlink, SYS_readlinkat, SYS_unlink, SYS_unlinkat, SYS_rmdir, SYS_mkdir, SYS_mkdirat, SYS_rename,
    SYS_renameat, SYS_renameat2, SYS_link, SYS_linkat, SYS_chmod, SYS_fchmod, SYS_fchmodat, SYS_chown, SYS_fchown,
    SYS_lchown, SYS_fchownat, SYS_utimensat, SYS_chdir, SYS_connect, SYS_getsockname, SYS_getpeername,
    SYS_setsockopt, SYS_getsockopt, SYS_mmap, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_brk, SYS_madvise, SYS_fork,
    SYS_clone, SYS_prctl, SYS_prlimit64,
    SYS_flock, SYS_statfs, SYS_fstatfs,
];

/// The worker hears of these too, in a use that follows the guest's files.
#[rustfmt::skip]
const ON_FILES: &[c_long] = &[
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev, SYS_lseek,
    SYS_ftruncate, SYS_fallocate, SYS_munmap, SYS_epoll_ctl,
];

/// Libraries try these, and do without.
#[rustfmt::skip]
const ABSENT: &[c_long] = &[
    SYS_rseq, SYS_clone3, SYS_statx, SYS_sendfile, SYS_copy_file_range, SYS_inotify_init, SYS_inotify_init1,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr,
];
/// They succeed, since a ghost's memory is already committed.
const IDLE: &[c_long] = &[SYS_mlock, SYS_munlock, SYS_mlockall, SYS_munlockall];
const WORKERS_OWN: &[c_long] = &[
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_seccomp,
    SYS_rseq,
    SYS_statx,
    SYS_pidfd_open,
    SYS_pidfd_getfd,
];

const CLONE_FLAGS: c_int = CSIGNAL
    | CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_VFORK
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID;
const ADVICE: [c_int; 11] = [
    MADV_NORMAL,
    MADV_RANDOM,
    MADV_SEQUENTIAL,
    MADV_WILLNEED,
    MADV_DONTFORK,
    MADV_DOFORK,
    MADV_DONTDUMP,
    MADV_WIPEONFORK,
    MADV_NOHUGEPAGE,
    MADV_POPULATE_READ,
    MADV_POPULATE_WRITE,
];

pub fn is_known(call: c_long) -> bool {
    [NATIVE, DECIDED, ABSENT, IDLE, &[SYS_socket, SYS_socketpair]]
        .iter()
        .any(|list| list.contains(&call))
}

/// `then` for these values of an argument, and `otherwise` for the rest.
fn by_argument<T: Copy + TryInto<i64>>(
    index: u32,
    values: &[T],
    then: Code,
    otherwise: Code,
) -> Code {
    let values = values.iter().filter_map(|it| (*it).try_into().ok());
    [load(low(index)), for_each(values, then), otherwise].concat()
}

fn by_bits(index: u32, bits: c_int, then: Code, otherwise: Code) -> Code {
    [
        load(low(index)),
        when(BPF_JSET, bits as u32, then),
        otherwise,
    ]
    .concat()
}

fn finish(rules: &[(&[c_long], Code)]) -> Code {
    let start = [only_x86_64()];
    let rules = rules
        .iter()
        .map(|(calls, block)| for_each(calls.iter().copied(), block.clone()));
    start
        .into_iter()
        .chain(rules)
        .chain([trap()])
        .flatten()
        .collect()
}

/// The worker's own filter. A ghost inherits it, so it allows all that ghosts may do. Nobody traces a worker, so a trap
/// is ENOSYS.
pub fn for_worker() -> Code {
    finish(&[
        (&[SYS_clone], by_bits(0, !CLONE_FLAGS, fail(EPERM), allow())),
        (
            &[SYS_socket, SYS_socketpair],
            by_argument(0, &[AF_UNIX], allow(), trap()),
        ),
        (&[DECIDED, NATIVE, WORKERS_OWN].concat(), allow()),
    ])
}

/// With `is_stdin_lazy`, the worker hears of the first use of standard input, and reads nothing before.
pub fn for_ghost(rules: &Use, is_stdin_lazy: bool) -> Code {
    let trap_if = |is_needed| if is_needed { trap() } else { allow() };
    let on_lazy = |index| {
        by_argument(
            index,
            &[0],
            trap_if(is_stdin_lazy),
            [when(BPF_JGE, FIRST_LAZY, trap()), allow()].concat(),
        )
    };
    let may_wait_for_input =
        is_stdin_lazy || rules.allows(Channel::Terminal) || rules.allows(Channel::Read);
    let harmless_controls = [PR_SET_NAME, PR_GET_NAME, PR_GET_DUMPABLE, PR_SET_PDEATHSIG];
    let only_if = |is_needed, calls: &'static [c_long]| if is_needed { calls } else { &[] };
    let on_commands = [
        load(low(1)),
        for_each(super::locks::COMMANDS.map(i64::from), trap()),
        for_each([F_SETFL.into()], trap_if(rules.follows_files())),
    ]
    .concat();
    finish(&[
        (only_if(rules.follows_files(), ON_FILES), trap()),
        (
            only_if(
                rules.has_files() || rules.sealed,
                &[SYS_close, SYS_close_range, SYS_dup2, SYS_dup3],
            ),
            trap(),
        ),
        (
            &[SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg],
            on_lazy(0),
        ),
        (
            &[SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6],
            trap_if(may_wait_for_input && !rules.duplicates_stdin),
        ),
        (
            &[SYS_epoll_wait, SYS_epoll_pwait, SYS_rt_sigtimedwait],
            stop_timed_waits(),
        ),
        (NATIVE, allow()),
        (&[SYS_dup, SYS_dup2, SYS_dup3], on_lazy(0)),
        (
            &[SYS_fcntl],
            [
                on_commands,
                by_argument(1, &[F_DUPFD, F_DUPFD_CLOEXEC], on_lazy(0), allow()),
            ]
            .concat(),
        ),
        (&[SYS_epoll_ctl], on_lazy(2)),
        (&[SYS_close], allow()),
        (
            &[SYS_ioctl],
            by_argument(1, &[FIONREAD, FIONBIO, FIOCLEX, FIONCLEX], allow(), trap()),
        ),
        (
            &[SYS_socket, SYS_socketpair],
            by_argument(0, &[AF_UNIX], allow(), trap()),
        ),
        // The next mapping accounts for a small one.
        (
            &[SYS_munmap],
            [
                load(high(1)),
                unless(BPF_JEQ, 0, trap()),
                by_bits(1, -1 << 20, trap(), allow()),
            ]
            .concat(),
        ),
        (&[SYS_clone], by_bits(0, CLONE_VM, allow(), trap())),
        (
            &[SYS_mprotect],
            by_bits(
                2,
                PROT_EXEC,
                fail(EPERM),
                by_bits(2, PROT_WRITE, trap(), allow()),
            ),
        ),
        (
            &[SYS_madvise],
            by_argument(
                2,
                &ADVICE,
                allow(),
                when(BPF_JEQ, MADV_DONTNEED as u32, trap())
                    .into_iter()
                    .chain(fail(EINVAL))
                    .collect(),
            ),
        ),
        // An undumpable ghost would be closed to its worker. No core is dumped anyway.
        (
            &[SYS_prctl],
            by_argument(
                0,
                &harmless_controls,
                allow(),
                by_argument(0, &[PR_SET_DUMPABLE], fail(0), fail(EINVAL)),
            ),
        ),
        (&[SYS_prlimit64], by_argument(0, &[0], allow(), fail(EPERM))),
        (IDLE, fail(0)),
        (ABSENT, fail(ENOSYS)),
    ])
}
