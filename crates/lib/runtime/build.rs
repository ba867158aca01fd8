//! Links the runtime so that it is never unloaded, even if the program closes the last stub that needs it.

fn main() {
    // It registers handlers for signals, forks and the ends of threads, whose code must stay.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
