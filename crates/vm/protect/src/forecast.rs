//! `louver vm protect --dry-run`: says what `protect` would do, and changes nothing.
//!
//! It takes the same first steps (`admit`), and has the kernel module try the plan of gates without placing it. So it
//! can also list the entries and returns that would get no gate, and would cost a VM exit each time. First it
//! samples the guest for its `cost`. On stock KVM there is only that, and the `outlook`.

use std::thread::sleep;
use std::time::Duration;

use louver_discover::VmProcess;
use louver_ioctl::abi;
use louver_x86::paging::PAE_LEVELS;
use serde::Serialize;

use crate::admit::{Admitted, Options, admit, admit_without_views};
use crate::audit::as_hex;
use crate::cost::{Cost, Meter};
use crate::host::Lack;
use crate::mitigate::Report;
use crate::outlook::{BLIND_SPOTS, Outlook, Watch};
use crate::planner::return_name;
use crate::protect::offer;
use crate::status::{Mode, OPEN_TO_MELTDOWN, State, Tracking, warnings};
use crate::survey::survey;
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
    pub cost: Option<Cost>,
    /// Only on stock KVM.
    pub outlook: Option<Outlook>,
    /// What could not be told, and why.
    pub unknown: Vec<String>,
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

fn fill_without_views(vm: &Vm, options: &Options, forecast: &mut Forecast) -> Result<()> {
    forecast.mitigations = admit_without_views(vm, &options.mitigate)?.report(vm.host.processor);
    forecast.mode = Some(Mode::None);
    forecast.would_be = Some(if !vm.host.processor.is_open_to_meltdown {
        State::NotAffected
    } else if survey(vm)?.has_own_kpti()? {
        State::GuestKpti
    } else {
        forecast.warnings.push(OPEN_TO_MELTDOWN);
        State::Unprotected
    });
    Ok(())
}

fn fill(vm: &Vm, options: &Options, forecast: &mut Forecast) -> Result<()> {
    let guest = admit(vm, options)?;
    let selection = guest.selection;
    if let Some((state, reason)) = guest.left {
        forecast.mitigations = selection.without_views().report(vm.host.processor);
        forecast.mode = (selection.forced() != 0).then_some(Mode::None);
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
    let needs_copy = guest.vcpu.is_some_and(|vcpu| match vcpu.levels {
        PAE_LEVELS => vcpu.kernel_base != abi::PAE_BASE,
        levels => levels != 4,
    });
    forecast.tracking = Some(match guest.tracking(guest.vet(vm)?.as_ref()) {
        Tracking::Reference | Tracking::Roots if needs_copy => Tracking::Cr3,
        Tracking::Reference if !has_reference => Tracking::Roots,
        wanted => wanted,
    });
    forecast.mitigations = selection.report(vm.host.processor);
    forecast.warnings = warnings(
        vm,
        guest.vcpu.as_slice(),
        has_reference,
        forecast.tracking,
        &forecast.mitigations,
    );
    Ok(())
}

impl Forecast {
    fn note<T>(&mut self, told: std::result::Result<T, String>) -> Option<T> {
        told.map_err(|why| self.unknown.push(why)).ok()
    }

    fn start_meter(&mut self, sampling: Duration) -> Option<Meter> {
        let meter = (!sampling.is_zero()).then(|| Meter::start(self.process.pid))?;
        self.note(meter)
    }

    fn examine(&mut self, vm: &Vm, options: &Options, sampling: Duration) -> Result<()> {
        // Forced bits add nothing to a crossing, so there is nothing to sample.
        if options.mode == Some(Mode::None) {
            return fill_without_views(vm, options, self);
        }
        if let Some(meter) = self.start_meter(sampling) {
            sleep(sampling);
            self.cost = self.note(meter.finish(Mode::of(&vm.control.status()?)));
        }
        let filled = fill(vm, options, self);
        if let Some(cost) = &mut self.cost {
            let may_have_gates = self.mode == Some(Mode::Gates) || options.mode == Some(Mode::Trap);
            cost.gates = cost.gates.filter(|_| may_have_gates);
        }
        filled
    }

    fn look_from_outside(&mut self, sampling: Duration) {
        let unseen =
            |error| format!("what kernel it runs, since KVM's exits cannot be traced: {error}");
        let watch = self.note(Watch::start(self.process.pid).map_err(unseen));
        let meter = self.start_meter(sampling);
        sleep(sampling);
        self.cost = meter.and_then(|meter| self.note(meter.finish(None)));
        self.outlook = watch.and_then(|watch| self.note(watch.finish().map_err(unseen)));
        self.unknown.extend(BLIND_SPOTS.map(str::to_owned));
    }
}

/// Samples the guest for that long. A refusal is part of the report, not an error.
pub fn forecast(process: VmProcess, options: &Options, sampling: Duration) -> Result<Forecast> {
    let mut forecast = Forecast {
        process: process.clone(),
        ..Forecast::default()
    };
    match Vm::open(process) {
        Ok(vm) => match forecast.examine(&vm, options, sampling) {
            Err(error) if error.is_unsupported() => forecast.refusal = Some(error.to_string()),
            result => result?,
        },
        Err(Error::Host(lack @ (Lack::StockModules | Lack::Refused | Lack::Kernel(_)))) => {
            forecast.refusal = Some(lack.to_string());
            forecast.look_from_outside(sampling);
        }
        Err(error) => return Err(error),
    }
    Ok(forecast)
}
