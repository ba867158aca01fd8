//! The planner of `louver vm`'s gates under libFuzzer, on made-up guests. `tests/fuzz` builds and runs it.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    louver_fuzz::planner::check(data);
});
