//! Builds seccomp filters out of classic BPF, and installs them.
//!
//! The filters of `louver lib` and of ghosts give each system call an action of its own: to allow it, to fail it with
//! some errno, or to stop it for the tracer. The `seccompiler` crate has one action for all of a filter's rules, so it
//! cannot express them. Each builder here returns a block of instructions, and a filter is a concatenation of blocks.

use std::io;

use libc::*;

const ARCH_X86_64: u32 = 0xc000_003e;
/// x32 has the same architecture, and other numbers for the same calls.
const X32: u32 = 0x4000_0000;
/// Offsets in seccomp_data.
pub const NUMBER: u32 = 0;
const ARCH: u32 = 4;
pub const IP_HIGH: u32 = 12;

pub const fn low(argument: u32) -> u32 {
    16 + 8 * argument
}

pub const fn high(argument: u32) -> u32 {
    low(argument) + 4
}

pub type Code = Vec<sock_filter>;

pub fn one(code: u32, k: u32, jt: usize, jf: usize) -> Code {
    let [jt, jf] = [jt, jf].map(|skip| u8::try_from(skip).expect("a block is short"));
    vec![sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    }]
}

pub fn load(offset: u32) -> Code {
    one(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
}

pub fn allow() -> Code {
    one(BPF_RET, SECCOMP_RET_ALLOW, 0, 0)
}

pub fn trap() -> Code {
    one(BPF_RET, SECCOMP_RET_TRACE, 0, 0)
}

pub fn when(test: u32, value: u32, block: Code) -> Code {
    [one(BPF_JMP | test, value, 0, block.len()), block].concat()
}

pub fn unless(test: u32, value: u32, block: Code) -> Code {
    [one(BPF_JMP | test, value, block.len(), 0), block].concat()
}

pub fn fail(errno: i32) -> Code {
    one(BPF_RET, SECCOMP_RET_ERRNO | errno as u32, 0, 0)
}

/// Kills a 32-bit caller, and answers x32 as a kernel without it does. It leaves the call's number loaded.
pub fn only_x86_64() -> Code {
    let kill = one(BPF_RET, SECCOMP_RET_KILL_PROCESS, 0, 0);
    let x32 = when(BPF_JGE, X32, unless(BPF_JGE, 2 * X32, fail(ENOSYS)));
    [
        load(ARCH),
        unless(BPF_JEQ, ARCH_X86_64, kill),
        load(NUMBER),
        x32,
    ]
    .concat()
}

pub fn for_each(values: impl IntoIterator<Item = i64>, block: Code) -> Code {
    values
        .into_iter()
        .flat_map(|value| when(BPF_JEQ, value as u32, block.clone()))
        .collect()
}

/// Installs a filter for the calling thread, which must have set `no_new_privs`. This allocates nothing, so it may run
/// between `fork` and `exec`.
#[allow(unsafe_code)]
pub fn install(code: &[sock_filter]) -> io::Result<()> {
    let program = sock_fprog {
        len: code.len() as u16,
        filter: code.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel reads `program` and the `len` instructions that it points to, which all lie in `code`. It
    // copies them during the call, and writes to neither.
    match unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
