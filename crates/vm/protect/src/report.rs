//! `louver vm report`: gathers what a bug report needs. That is the versions, the VM's status, the kernel module's
//! latest events, the addresses that exit most often, and which entries and returns have gates. It holds addresses of
//! the guest's, and none of its memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use louver_ioctl::abi;
use serde::Serialize;

use crate::audit::as_hex;
use crate::evidence::Origin;
use crate::status::{CAUSES, Status, status};
use crate::{Result, Vm};

const HOTTEST: usize = 20;

#[derive(Debug, Serialize)]
pub struct Event {
    pub time: String,
    pub what: &'static str,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct HotAddress {
    #[serde(serialize_with = "as_hex")]
    pub address: u64,
    pub cause: &'static str,
    pub exits: usize,
}

#[derive(Debug, Serialize)]
pub struct Gate {
    /// `syscall`, `sysenter`, `vector N` or `return`.
    pub crossing: String,
    /// The guest's handler, or the instruction that jumps to the gate.
    #[serde(serialize_with = "as_hex")]
    pub address: u64,
}

#[derive(Debug, Serialize)]
pub struct Bundle {
    pub format: u32,
    #[serde(flatten)]
    pub origin: Origin,
    pub status: Status,
    pub events: Vec<Event>,
    /// How many of the latest exits `hottest` was drawn from.
    pub sampled_exits: usize,
    pub hottest: Vec<HotAddress>,
    pub gates: Vec<Gate>,
}

fn describe(event: &abi::Event) -> Event {
    let time = UNIX_EPOCH + Duration::from_nanos(event.time);
    Event {
        time: humantime::format_rfc3339_millis(time).to_string(),
        what: match event.kind {
            abi::EVENT_CREATED => "created_armed",
            abi::EVENT_PROTECTED => "protected",
            abi::EVENT_UNPROTECTED => "unprotected",
            abi::EVENT_STANDING_BY => "left_to_kpti",
            abi::EVENT_GATES_PLACED => "gates_placed",
            abi::EVENT_GATES_LIFTED => "gates_lifted",
            abi::EVENT_KERNEL_ENDED => "kernel_ended",
            abi::EVENT_REFERENCE_LOST => "reference_lost",
            abi::EVENT_HELD => "held",
            abi::EVENT_RELEASED => "released",
            abi::EVENT_RETURN_UNFIT => "return_unfit",
            abi::EVENT_FORCED_CHANGED => "forced_bits_changed",
            _ => "unknown",
        },
    }
}

fn hottest(traps: &[abi::Trap]) -> Vec<HotAddress> {
    let mut counts = BTreeMap::new();
    for trap in traps {
        *counts.entry((trap.rip, trap.cause)).or_default() += 1;
    }
    let hot = |((address, cause), exits)| HotAddress {
        address,
        cause: CAUSES.get(cause as usize).unwrap_or(&"unknown"),
        exits,
    };
    let mut hottest: Vec<_> = counts.into_iter().map(hot).collect();
    hottest.sort_by_key(|hot| Reverse(hot.exits));
    hottest.truncate(HOTTEST);
    hottest
}

/// The plan names more entries than the module gives gates, so it is asked which have one.
fn gate_map(vm: &Vm) -> Result<Vec<Gate>> {
    let abi::Placed { plan, exit_gates } = vm.control.placed()?;
    let Some(vcpu) = vm.online_vcpus()?.pop().filter(|_| plan.base != 0) else {
        return Ok(Vec::new());
    };
    let fit = vm.control.try_plan(&abi::Plan {
        vcpu: vcpu.vcpu,
        exit_count: 0,
        ..plan
    });
    let vectors = fit.map_or([0; abi::VECTORS], |fit| fit.event_gates);

    let mut gates = Vec::new();
    let mut add = |placed: bool, crossing: String, address| {
        gates.extend(placed.then_some(Gate { crossing, address }));
    };
    add(vcpu.syscall_gates != 0, "syscall".into(), plan.syscall);
    add(vcpu.sysenter_gates != 0, "sysenter".into(), plan.sysenter);
    for (vector, (placed, handler)) in vectors.into_iter().zip(plan.handlers).enumerate() {
        add(placed != 0, format!("vector {vector}"), handler);
    }
    for (placed, exit) in exit_gates.into_iter().zip(plan.exits) {
        add(placed != 0, "return".into(), exit.steps[0]);
    }
    Ok(gates)
}

pub fn report(vm: &Vm) -> Result<Bundle> {
    let mut traps = Vec::new();
    for vcpu in 0..vm.control.status()?.vcpus {
        traps.extend(vm.control.traps(vcpu)?);
    }
    Ok(Bundle {
        format: 1,
        origin: Origin::now(),
        status: status(vm)?,
        events: vm.control.events()?.iter().map(describe).collect(),
        sampled_exits: traps.len(),
        hottest: hottest(&traps),
        gates: gate_map(vm)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hottest_come_first() {
        let trap = |rip, cause: usize| abi::Trap {
            rip,
            cause: cause as u32,
            reserved: 0,
        };
        let mut traps: Vec<_> = (0..30).map(|rip| trap(rip, abi::EXIT_WRITE)).collect();
        traps.extend([trap(7, abi::EXIT_ROOT); 3]);
        let found = hottest(&traps);
        let first = HotAddress {
            address: 7,
            cause: "cr3",
            exits: 3,
        };
        assert_eq!((&found[0], found.len()), (&first, HOTTEST));
    }
}
