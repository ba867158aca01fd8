//! The system calls that the host's kernel can make for a cell as they are, each with its *shape*: which arguments are
//! pointers, descriptors or paths. `pass_plain` checks exactly those. So a letter that is missing here would let the
//! program reach the memory or descriptors of the monitor, or of a protected library.

use libc::*;
use louver_monitor::kernel::HARMLESS_PRCTLS;

/// A letter for each argument, up to the last that is not a plain number:
///
/// - `n`: a number
/// - `p`: a pointer to memory that holds no further pointers or descriptors
/// - `f`: a descriptor
/// - `s`: a path, which can lead to a descriptor through /proc
///
/// Polling tells nothing of a descriptor but whether it is ready, so those calls need no `f`.
#[allow(non_upper_case_globals)]
pub fn of(number: i64, arguments: &[u64; 6]) -> Option<&'static str> {
    Some(match number {
        SYS_sched_yield
        | SYS_pause
        | SYS_alarm
        | SYS_getpid
        | SYS_getppid
        | SYS_gettid
        | SYS_getuid
        | SYS_geteuid
        | SYS_getgid
        | SYS_getegid
        | SYS_setuid
        | SYS_setgid
        | SYS_setreuid
        | SYS_setregid
        | SYS_setresuid
        | SYS_setresgid
        | SYS_setfsuid
        | SYS_setfsgid
        | SYS_getpgid
        | SYS_setpgid
        | SYS_getpgrp
        | SYS_getsid
        | SYS_setsid
        | SYS_umask
        | SYS_kill
        | SYS_tkill
        | SYS_tgkill
        | SYS_getpriority
        | SYS_setpriority
        | SYS_ioprio_get
        | SYS_ioprio_set
        | SYS_sched_getscheduler
        | SYS_sched_get_priority_max
        | SYS_sched_get_priority_min
        | SYS_sync
        | SYS_membarrier
        | SYS_epoll_create
        | SYS_epoll_create1
        | SYS_eventfd
        | SYS_eventfd2
        | SYS_timerfd_create
        | SYS_inotify_init
        | SYS_inotify_init1
        | SYS_pidfd_open
        | SYS_timer_delete
        | SYS_timer_getoverrun
        | SYS_semget
        | SYS_msgget => "",
        SYS_time | SYS_times | SYS_uname | SYS_sysinfo | SYS_getrandom | SYS_getcwd | SYS_pipe
        | SYS_pipe2 | SYS_poll | SYS_memfd_create | SYS_rt_sigpending | SYS_rt_sigsuspend => "p",
        SYS_nanosleep | SYS_gettimeofday | SYS_getcpu | SYS_capget | SYS_capset => "pp",
        SYS_getresuid | SYS_getresgid | SYS_rt_sigtimedwait => "ppp",
        SYS_clock_gettime
        | SYS_clock_getres
        | SYS_getrusage
        | SYS_getrlimit
        | SYS_setrlimit
        | SYS_getitimer
        | SYS_getgroups
        | SYS_setgroups
        | SYS_timer_gettime
        | SYS_sched_getparam
        | SYS_sched_setparam
        | SYS_sched_rr_get_interval
        | SYS_epoll_wait
        | SYS_semop
        | SYS_msgsnd
        | SYS_msgrcv => "np",
        SYS_setitimer | SYS_timer_create => "npp",
        SYS_sched_getaffinity
        | SYS_sched_setaffinity
        | SYS_sched_setscheduler
        | SYS_rt_sigqueueinfo
        | SYS_msgctl => "nnp",
        SYS_clock_nanosleep | SYS_prlimit64 | SYS_timer_settime => "nnpp",
        SYS_rt_tgsigqueueinfo | SYS_semctl => "nnnp",
        SYS_wait4 | SYS_semtimedop => "npnp",
        SYS_waitid => "nnpnp",
        SYS_select => "npppp",
        SYS_ppoll => "pnpp",
        SYS_epoll_pwait => "npnnp",
        SYS_epoll_pwait2 => "npnpp",
        SYS_futex => futex(arguments[1] as i32),

        SYS_close | SYS_dup | SYS_lseek | SYS_fsync | SYS_fdatasync | SYS_syncfs
        | SYS_sync_file_range | SYS_ftruncate | SYS_fallocate | SYS_fadvise64 | SYS_readahead
        | SYS_flock | SYS_fchmod | SYS_fchown | SYS_fchdir | SYS_listen | SYS_shutdown
        | SYS_inotify_rm_watch => "f",
        SYS_dup2 | SYS_dup3 | SYS_tee => "ff",
        SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_fstat | SYS_fstatfs
        | SYS_getdents | SYS_getdents64 | SYS_bind | SYS_connect | SYS_flistxattr
        | SYS_fremovexattr | SYS_timerfd_gettime | SYS_signalfd | SYS_signalfd4 => "fp",
        SYS_accept | SYS_accept4 | SYS_getsockname | SYS_getpeername | SYS_fgetxattr
        | SYS_fsetxattr => "fpp",
        SYS_sendto => "fpnnp",
        SYS_recvfrom => "fpnnpp",
        SYS_sendfile => "ffp",
        SYS_splice | SYS_copy_file_range => "fpfp",
        SYS_epoll_ctl => "fnfp",
        SYS_timerfd_settime => "fnpp",
        SYS_pidfd_send_signal => "fnp",
        SYS_fcntl => fcntl(arguments[1] as i32)?,
        SYS_ioctl if is_plain_ioctl(arguments[1] as u32) => "fnp",
        SYS_socket if is_plain_family(arguments[0] as i32) => "",
        SYS_socketpair if is_plain_family(arguments[0] as i32) => "nnnp",
        SYS_setsockopt if is_plain_option(arguments) => "fnnp",
        SYS_getsockopt if is_plain_option(arguments) => "fnnpp",

        SYS_open | SYS_creat | SYS_access | SYS_chdir | SYS_mkdir | SYS_rmdir | SYS_unlink
        | SYS_chmod | SYS_chown | SYS_lchown | SYS_truncate | SYS_mknod => "s",
        SYS_rename | SYS_link | SYS_symlink => "ss",
        SYS_stat | SYS_lstat | SYS_statfs | SYS_readlink | SYS_utime | SYS_utimes
        | SYS_listxattr | SYS_llistxattr | SYS_removexattr | SYS_lremovexattr => "sp",
        SYS_getxattr | SYS_lgetxattr | SYS_setxattr | SYS_lsetxattr => "spp",
        SYS_openat
        | SYS_mkdirat
        | SYS_mknodat
        | SYS_unlinkat
        | SYS_fchownat
        | SYS_fchmodat
        | SYS_fchmodat2
        | SYS_faccessat
        | SYS_faccessat2
        | SYS_inotify_add_watch => "fs",
        SYS_openat2 | SYS_newfstatat | SYS_readlinkat | SYS_utimensat | SYS_futimesat => "fsp",
        SYS_statx => "fsnnp",
        SYS_renameat | SYS_renameat2 | SYS_linkat => "fsfs",
        SYS_symlinkat => "sfs",
        SYS_prctl => prctl(arguments[0] as i32)?,
        _ => return None,
    })
}

/// The shape of `futex`, whose fourth argument is a time or a count, and whose fifth may be unused.
fn futex(operation: i32) -> &'static str {
    match operation & FUTEX_CMD_MASK {
        FUTEX_WAKE | FUTEX_WAKE_BITSET | FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => "p",
        FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => "pnnp",
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAKE_OP | FUTEX_CMP_REQUEUE_PI => "pnnnp",
        _ => "pnnpp",
    }
}

fn fcntl(command: i32) -> Option<&'static str> {
    const F_SETSIG: i32 = 10;
    const F_GETSIG: i32 = 11;
    const F_SETOWN_EX: i32 = 15;
    const F_GETOWN_EX: i32 = 16;
    match command {
        F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD | F_GETFL | F_SETFL | F_GETOWN | F_SETOWN
        | F_GETSIG | F_SETSIG | F_GETLEASE | F_SETLEASE | F_NOTIFY | F_GETPIPE_SZ
        | F_SETPIPE_SZ | F_ADD_SEALS | F_GET_SEALS => Some("f"),
        F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW | F_GETOWN_EX
        | F_SETOWN_EX => Some("fnp"),
        _ => None,
    }
}

fn prctl(option: i32) -> Option<&'static str> {
    match option {
        PR_GET_PDEATHSIG | PR_SET_NAME | PR_GET_NAME | PR_GET_CHILD_SUBREAPER => Some("np"),
        _ => HARMLESS_PRCTLS.contains(&option).then_some(""),
    }
}

/// Those of terminals and of all files, and those of a network interface that hold no pointer.
fn is_plain_ioctl(request: u32) -> bool {
    let with_size = [TIOCGPTN, TIOCSPTLCK, TCGETS2, TCSETS2, TCSETSW2, TCSETSF2];
    matches!(request, 0x5401..=0x5460 | 0x8910 | 0x8913..=0x8921 | 0x8927 | 0x8933)
        || with_size.contains(&request.into())
}

/// The options of others hold pointers.
fn is_plain_family(family: i32) -> bool {
    [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].contains(&family)
}

fn is_plain_option(&[_, level, name, ..]: &[u64; 6]) -> bool {
    const TCP_ZEROCOPY_RECEIVE: i32 = 35;
    match (level as i32, name as i32) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF)
        | (SOL_TCP, TCP_ZEROCOPY_RECEIVE) => false,
        (SOL_SOCKET | SOL_TCP | SOL_UDP | SOL_IP | SOL_IPV6 | SOL_NETLINK, _) => true,
        _ => false,
    }
}
