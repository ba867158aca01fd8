//! An example of a library that holds its own manifest: a counter that its caller cannot turn back. Unless it runs
//! under `louver lib run`, it refuses to count, and returns -1.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI64, Ordering};

louver_author::manifest!(
    r#"
version = 1
name = "counter"
level = "hostile-caller"

[functions]
counter_next = "() -> i64"
"#
);

static COUNT: AtomicI64 = AtomicI64::new(1);

#[unsafe(no_mangle)]
pub extern "C" fn counter_next() -> i64 {
    back_end().map_or(-1, |_| COUNT.fetch_add(1, Ordering::Relaxed))
}
