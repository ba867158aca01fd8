//! Times a null system call and a software interrupt of the self-test's guest, by its TSC: plain, with a switch of CR3
//! each way as KPTI has, in trap mode, and with gates.

use louver_vm::status::Mode;
use louver_vm::trial::{Costs, Setting, Timings};

use crate::checks::protect_as;
use crate::guest::Label;
use crate::layout::ROOTS;
use crate::machine::{Features, Machine};
use crate::stop::Outcome;

const BATCHES: usize = 20;
const BATCH: u64 = 50;
/// With PCID, KPTI's writes to CR3 keep the TLB.
const KEEP_TLB: u64 = 1 << 63;

/// The ticks of a system call and of an interrupt, each in its cheapest batch, which the host is least likely to have
/// disturbed. The kernel loads `root` at each entry and return, unless that is zero.
fn time_both(machine: &mut Machine, root: u64) -> Outcome<[u64; 2]> {
    let mut least = [u64::MAX; 2];
    for (routine, least) in [Label::TimeSyscalls, Label::TimeInterrupts]
        .iter()
        .zip(&mut least)
    {
        for _ in 0..BATCHES {
            machine.first.run(*routine, [BATCH, root, 0])?;
            *least = (machine.first.result() / BATCH).min(*least);
        }
    }
    Ok(least)
}

pub fn time(features: &Features, has_gates: bool) -> Outcome<Timings> {
    let mut machine = Machine::boot(features)?;
    let root = ROOTS[0] | if features.pcid { KEEP_TLB } else { 0 };
    let plain = time_both(&mut machine, 0)?;
    let kpti = time_both(&mut machine, root)?;
    let mut time_in = |mode| {
        let mitigated = false;
        protect_as(&machine, Setting { mode, mitigated })?;
        time_both(&mut machine, 0)
    };
    let trap = time_in(Mode::Trap)?;
    let gates = has_gates.then(|| time_in(Mode::Gates)).transpose()?;

    let costs = |crossing: usize| Costs {
        plain: plain[crossing],
        kpti: kpti[crossing],
        gates: gates.map(|both| both[crossing]),
        trap: trap[crossing],
    };
    Ok(Timings {
        tsc_khz: machine.first.file.get_tsc_khz()?,
        pcid: features.pcid,
        system_call: costs(0),
        interrupt: costs(1),
    })
}
