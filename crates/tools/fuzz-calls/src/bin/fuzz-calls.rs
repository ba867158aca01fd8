//! A hostile caller's messages under libFuzzer and AddressSanitizer. `tests/fuzz` builds and runs it.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    louver_fuzz_calls::check(data);
});
