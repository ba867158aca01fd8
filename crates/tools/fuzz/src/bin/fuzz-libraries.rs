//! Manifests and ELF files under libFuzzer. `tests/fuzz` builds and runs it.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    louver_fuzz::libraries::check(data);
});
