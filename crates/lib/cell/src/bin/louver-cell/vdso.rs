//! Finds the host's vDSO and its data pages, which `space` maps into the cell, so that the program reads the clock
//! without a VM exit. That works because each vCPU has the host's TSC, and so only if the TSC is the host's clock
//! source.

use std::fs;
use std::ops::Range;

/// The kernel's data pages, and then the code.
#[derive(Clone)]
pub struct Vdso {
    pub range: Range<u64>,
    pub code: u64,
}

/// Other clocks are read through devices, or need a count that KVM moves.
fn has_plain_clock() -> bool {
    fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource")
        .is_ok_and(|it| it == b"tsc\n")
}

pub fn find() -> Option<Vdso> {
    let maps = fs::read("/proc/self/maps")
        .ok()
        .filter(|_| has_plain_clock())?;
    let maps = String::from_utf8_lossy(&maps);
    let maps = louver_sys::maps::parse(&maps).ok()?;
    let range_of = |name: &str| Some(maps.iter().find(|it| it.name == name)?.range.clone());
    let (data, code) = (range_of("[vvar]")?, range_of("[vdso]")?);
    // Nothing else may lie between them.
    let data_end = range_of("[vvar_vclock]")
        .filter(|more| more.start == data.end)
        .map_or(data.end, |more| more.end);
    (data_end == code.start).then_some(Vdso {
        range: data.start..code.end,
        code: code.start,
    })
}
