//! `louver vm protect --dry-run`: says what `protect` would do, and changes nothing.
//!
//! It takes the same first steps (`admit`), and has the kernel module try the plan of gates without placing it. So it
//! can also list the entries and returns that would get no gate, and would cost a VM exit each time.

use louver_discover::VmProcess;
use louver_ioctl::abi;
use serde::Serialize;

use crate::admit::{Admitted, Options, admit};
use crate::audit::as_hex;
use crate::mitigate::{Report, Selection};
use crate::planner::return_name;
use crate::protect::offer;
use crate::status::{Mode, State, Tracking, warnings};
use crate::{Error, Result, Vm};

#[derive(Debug, Serialize)]
pub struct Return {
    #[serde(serialize_with = "as_hex")]
    pub address: u64,
    pub instruction: &'static str,
}

/// The crossings that would take the trap path in spite of the gates.
#[derive(Debug, Serialize)]
pub struct Uncovered {
    pub syscall: bool,
    pub sysenter: bool,
    pub vectors: Vec<usize>,
    pub returns: Vec<Return>,
}

#[derive(Debug, Default, Serialize)]
pub struct Forecast {
    #[serde(flatten)]
    pub process: VmProcess,
    pub refusal: Option<String>,
    pub would_be: Option<State>,
    pub mode: Option<Mode>,
    pub reason: Option<String>,
    pub warnings: Vec<&'static str>,
    pub tracking: Option<Tracking>,
    pub mitigations: Vec<Report>,
    /// Only with gates. In trap mode every crossing traps.
    pub uncovered: Option<Uncovered>,
}

/// What the gates would leave, or why there would be none.
fn uncovered(vm: &Vm, guest: &Admitted) -> std::result::Result<Uncovered, String> {
    let planned = guest.plan(vm)?;
    let trial = offer(vm, &planned.plan, |plan| vm.control.try_plan(plan));
    let trial = trial.map_err(|error| error.to_string())??;
    let returns = planned
        .uncovered_returns()
        .into_iter()
        .map(|instruction| Return {
            address: instruction.ip(),
            instruction: return_name(&instruction).unwrap_or_default(),
        });
    Ok(Uncovered {
        syscall: guest.vcpu.is_some_and(|vcpu| vcpu.lstar != 0) && trial.syscall_gate == 0,
        sysenter: guest.vcpu.is_some_and(|vcpu| vcpu.sysenter != 0) && trial.sysenter_gate == 0,
        vectors: (0..abi::VECTORS)
            .filter(|vector| planned.handlers[*vector] != 0 && trial.event_gates[*vector] == 0)
            .collect(),
        returns: returns.collect(),
    })
}

fn fill(vm: &Vm, options: &Options, forecast: &mut Forecast) -> Result<()> {
    let guest = admit(vm, options)?;
    let selection = guest.selection;
    if let Some((state, reason)) = guest.left {
        forecast.mitigations = Selection {
            applied: 0,
            ..selection
        }
        .report(vm.host.bits);
        forecast.would_be = Some(state);
        forecast.reason = Some(reason.to_owned());
        return Ok(());
    }
    if options.mode != Some(Mode::Trap) {
        match uncovered(vm, &guest) {
            Ok(uncovered) => forecast.uncovered = Some(uncovered),
            Err(reason) if options.mode.is_some() => return Err(Error::NoGates(reason)),
            Err(reason) => forecast.reason = Some(reason),
        }
    }

    forecast.would_be = Some(guest.vcpu.map_or(State::Armed, |_| State::Protected));
    // Gates that are in place stay, if no new ones can be planned.
    let keeps_gates = options.mode.is_none() && vm.control.status()?.exit_gates > 0;
    forecast.mode = Some(if forecast.uncovered.is_some() || keeps_gates {
        Mode::Gates
    } else {
        Mode::Trap
    });
    let has_reference = guest
        .vcpu
        .map_or(Ok(false), |vcpu| vm.has_reference(&vcpu))?;
    forecast.tracking = Some(match options.tracking {
        Tracking::Reference if !has_reference => Tracking::Cr3,
        wanted => wanted,
    });
    forecast.mitigations = selection.report(vm.host.bits);
    forecast.warnings = warnings(vm, guest.vcpu.as_slice(), has_reference, forecast.tracking);
    Ok(())
}

/// A refusal is part of the report, not an error.
pub fn forecast(vm: &Vm, options: &Options) -> Result<Forecast> {
    let mut forecast = Forecast {
        process: vm.process.clone(),
        ..Forecast::default()
    };
    match fill(vm, options, &mut forecast) {
        Err(error) if error.is_unsupported() => forecast.refusal = Some(error.to_string()),
        result => result?,
    }
    Ok(forecast)
}
