//! Exports the functions that `louver-host` defines for the rest of its domain: its replacements for some of libc's,
//! and two of its own. The loader binds a library to an executable's function only if that is a dynamic symbol.

fn main() {
    for symbol in [
        "__register_atfork",
        "louver_ask",
        "louver_seat",
        "malloc",
        "realloc",
        "free",
        "mmap",
        "mmap64",
        "munmap",
        "pthread_mutex_lock",
        "pthread_mutex_trylock",
        "pthread_mutex_timedlock",
        "pthread_mutex_clocklock",
        "epoll_wait",
    ] {
        println!(
            "cargo::rustc-link-arg-bins=-Wl,--undefined={symbol},--export-dynamic-symbol={symbol}"
        );
    }
}
