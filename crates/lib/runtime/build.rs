fn main() {
    // It leaves handlers for signals, forks and the ends of threads.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
