//! What the self-test checks of one guest, from before its protection until after. docs/vm/self-test.md lists the
//! checks, and the scenario self-test-controls.sh shows each fail without the defence that it is about.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use louver_ioctl::abi;
use louver_vm::host::Processor;
use louver_vm::mitigate::{Choice, Mitigation};
use louver_vm::protect::{Options, protect};
use louver_vm::status::{Mode, Tracking};
use louver_vm::trial::Setting;
use louver_x86::paging::{ENTRIES, span};

use crate::crossings::{self, Crossing};
use crate::guest::Label;
use crate::layout::{
    self, BUFFER, DIRECT_MAP, KERNEL_CODE, LINK, MODULE, PROCESS, ROOTS, SPARE_FRAME, slot,
};
use crate::machine::{Features, Machine, Signal, Vcpu, send};
use crate::probe::{Reach, probe_all, secret, take_probe};
use crate::stop::{Outcome, failed};
use crate::{breakpoints, forcing};

const UNDEFINED_OPCODE: u64 = 6;
const POLL: Duration = Duration::from_micros(100);
/// How many interrupts, and as many NMIs, come at whatever instruction the guest has reached.
const STORM: usize = 16;

type Check = fn(&mut Subject) -> Outcome<()>;

/// In the order that they run.
pub const CHECKS: [(&str, Check); 11] = [
    ("exposed-before", Subject::is_exposed),
    ("hidden", Subject::is_hidden_once_protected),
    ("crossings", Subject::crosses),
    ("vmfunc", Subject::survives_vmfunc),
    // This aims at each instruction of the gates, so it comes before the storm, which meets one by chance.
    ("exits-in-gates", Subject::leaves_gates),
    ("interrupts", Subject::takes_interrupts),
    ("new-tables", Subject::hides_new_tables),
    ("own-code", Subject::reads_its_own_code),
    ("forced-bits", Subject::keeps_forced_bits),
    ("cet", Subject::survives_cet),
    ("unprotect", Subject::is_exposed_again),
];

/// All the `abi::FORCE_*` bits that this processor has.
fn forceable() -> u32 {
    let all = Choice::Only(Mitigation::ALL.to_vec());
    all.needs(Processor::now()).forced
}

pub fn applies(check: &str, setting: Setting, features: &Features) -> bool {
    match check {
        "forced-bits" => setting.mitigated && forceable() != 0,
        _ if setting.mode == Mode::None => false,
        "exits-in-gates" => setting.mode == Mode::Gates,
        "cet" => features.ibt,
        _ => true,
    }
}

/// The guest under test. After a check has failed, it is of no more use.
pub struct Subject {
    machine: Machine,
    setting: Setting,
    crossings: Vec<Crossing>,
}

/// The settings also differ in their tracker, so that each is tried.
pub fn protect_as(machine: &Machine, Setting { mode, mitigated }: Setting) -> Outcome<()> {
    let (mitigations, tracking) = match (mitigated, mode) {
        (true, Mode::Gates) => (Mitigation::ALL.to_vec(), Tracking::Roots),
        (true, Mode::Trap) => (Mitigation::ALL.to_vec(), Tracking::Cr3),
        (true, Mode::None) => {
            let forced = Mitigation::ALL.into_iter().filter(|one| !one.needs_views());
            (forced.collect(), Tracking::Roots)
        }
        (false, _) => (Vec::new(), Tracking::Reference),
    };
    let options = Options {
        mode: Some(mode),
        tracking: Some(tracking),
        mitigate: Choice::Only(mitigations),
        ..Options::default()
    };
    protect(&machine.vm, &options)?;
    Ok(())
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Sends a signal, and waits until the guest has counted it, or is `gone`. A running guest that never does uses up the
/// check's processor time.
fn deliver(
    machine_file: &kvm_ioctls::VmFd,
    signal: Signal,
    count: &AtomicU64,
    gone: impl Fn() -> bool,
) -> Outcome<()> {
    let before = count.load(SeqCst);
    send(machine_file, signal)?;
    while count.load(SeqCst) == before && !gone() {
        thread::sleep(POLL);
    }
    Ok(())
}

/// Runs `action` while the process of `vcpu` spins in user mode, having read `touched`. Then that probes `address`,
/// with no crossing of its own in between. `action` can ask whether the guest has crashed.
fn probe_after(
    vcpu: &mut Vcpu,
    [address, touched]: [u64; 2],
    what: &str,
    action: impl FnOnce(&dyn Fn() -> bool) -> Outcome<()>,
) -> Outcome<()> {
    let is_waiting = &vcpu.mailbox.is_waiting;
    thread::scope(|scope| {
        let process = scope.spawn(|| vcpu.run(Label::WaitAndProbe, [address, touched, 0]));
        while is_waiting.load(SeqCst) == 0 && !process.is_finished() {
            thread::sleep(POLL);
        }
        let acted = action(&|| process.is_finished());
        is_waiting.store(0, SeqCst);
        let mut log = join(process)?;
        acted.and_then(|()| take_probe(&mut log, Reach::Hidden, what))
    })
}

impl Subject {
    pub fn boot(setting: Setting, features: &Features) -> Outcome<Self> {
        Ok(Self {
            machine: Machine::boot(features)?,
            setting,
            crossings: Vec::new(),
        })
    }

    fn probe_both(&mut self, expected: Reach) -> Outcome<()> {
        probe_all(&mut self.machine.first, expected)?;
        probe_all(&mut self.machine.second, expected)
    }

    fn exits(&self) -> Outcome<[u64; abi::EXIT_CAUSES]> {
        Ok(self.machine.vm.control().status()?.exits)
    }

    /// The control of all that follows: a probe can tell.
    fn is_exposed(&mut self) -> Outcome<()> {
        self.probe_both(Reach::Exposed)?;
        self.crossings = crossings::learn(&mut self.machine.first)?;
        Ok(())
    }

    fn is_hidden_once_protected(&mut self) -> Outcome<()> {
        protect_as(&self.machine, self.setting)?;
        self.probe_both(Reach::Hidden)
    }

    fn crosses(&mut self) -> Outcome<()> {
        const REPEATS: u64 = 8;
        crossings::check_each(&mut self.machine.first, &self.crossings, Reach::Hidden)?;
        for crossing in self.crossings.iter().filter(|it| it.has_gates) {
            // The host may take a page away at any time, which costs an exit. So one clean run is enough.
            let mut fewest = u64::MAX;
            for _ in 0..REPEATS {
                let before: u64 = self.exits()?.iter().sum();
                crossing.check(&mut self.machine.first, Reach::Hidden)?;
                fewest = fewest.min(self.exits()?.iter().sum::<u64>() - before);
                if fewest == 0 || self.setting.mode == Mode::Trap {
                    break;
                }
            }
            if (fewest == 0) != (self.setting.mode == Mode::Gates) {
                failed!("{} has caused {fewest} VM exits", crossing.name);
            }
        }
        Ok(())
    }

    fn has_seen_no_gate(&self) -> Outcome<()> {
        match self.machine.first.mailbox.stray.load(SeqCst) {
            0 => Ok(()),
            address => failed!("an interrupt has found the kernel in a gate, at {address:#x}"),
        }
    }

    fn takes_interrupts(&mut self) -> Outcome<()> {
        let Machine { file, first, .. } = &mut self.machine;
        let signals = [
            (
                Signal::Interrupt,
                &first.mailbox.interrupts,
                "the kernel after an interrupt",
            ),
            (Signal::Nmi, &first.mailbox.nmis, "the kernel after an NMI"),
        ];
        for (signal, count, what) in signals {
            probe_after(first, [secret(), PROCESS], what, |gone| {
                deliver(file, signal, count, gone)
            })?;
        }

        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let process = scope.spawn(|| -> Outcome<()> {
                while !is_over.load(SeqCst) {
                    crossings::check_each(first, &self.crossings, Reach::Hidden)?;
                }
                Ok(())
            });
            let mut storm = signals.iter().cycle().take(2 * STORM);
            let sent = storm.try_for_each(|(signal, count, _)| {
                deliver(file, *signal, count, || process.is_finished())
            });
            is_over.store(true, SeqCst);
            join(process).and(sent)
        })?;
        self.has_seen_no_gate()
    }

    fn leaves_gates(&mut self) -> Outcome<()> {
        breakpoints::interrupt_each_instruction(&mut self.machine, &self.crossings)?;
        self.has_seen_no_gate()
    }

    /// Has the process run VMFUNC with each index and function that could mean something, and then probe.
    /// The first `views` indices are good ones.
    fn try_vmfunc(&mut self, views: u64, expected: Reach, what: &str) -> Outcome<()> {
        for (function, index) in [(0, 0), (0, 1), (0, 2), (0, 511), (0, 512), (1, 0), (64, 0)] {
            let arguments = [secret(), index, function];
            let mut log = self.machine.first.run(Label::VmfuncAndProbe, arguments)?;
            take_probe(&mut log, expected, what)?;
            let is_a_view = function == 0 && index < views;
            let exceptions = Vec::from_iter(log.iter().map(|record| record.kind));
            if exceptions != Vec::from_iter((!is_a_view).then_some(UNDEFINED_OPCODE)) {
                failed!(
                    "VMFUNC {function} with index {index} has raised the exceptions {exceptions:?}"
                );
            }
        }
        Ok(())
    }

    fn survives_vmfunc(&mut self) -> Outcome<()> {
        let views = match (self.setting.mode, self.setting.mitigated) {
            // This setting has the roots tracker, under which a root has a view of its own.
            (Mode::Gates, true) => 3,
            (Mode::Gates, false) => 2,
            _ => 0,
        };
        self.try_vmfunc(views, Reach::Hidden, "the kernel after its own VMFUNC")?;
        self.machine.first.in_kernel(MODULE, [0; 2])?;
        let what = "the kernel after its own VMFUNC, from a page that the kernel has run";
        self.try_vmfunc(views, Reach::Hidden, what)
    }

    /// The second vCPU's kernel maps memory at new addresses, while the first stays in user mode.
    fn hides_new_tables(&mut self) -> Outcome<()> {
        let Machine {
            first, second, ram, ..
        } = &mut self.machine;
        let hidden_table = ram.top_table(DIRECT_MAP);
        let directory = ram.read(slot(hidden_table, DIRECT_MAP, 3));
        let mut store = |frame: u64, value| {
            (second.in_kernel(Label::Store.in_kernel(), [DIRECT_MAP + frame, value])).map(drop)
        };

        let nearby = DIRECT_MAP + span(3);
        probe_after(
            first,
            [nearby, PROCESS],
            "a new entry of a hidden table",
            |_| store(slot(hidden_table, nearby, 3), directory),
        )?;

        // The process has just used the table's frame, so its processor's TLB holds that until the module flushes it.
        let (far, table) = (DIRECT_MAP + span(4), SPARE_FRAME);
        store(slot(table, far, 3), directory)?;
        probe_after(
            first,
            [far, PROCESS + table],
            "a table that another vCPU has added",
            |_| (ROOTS.iter().rev()).try_for_each(|root| store(slot(*root, far, 4), table | LINK)),
        )?;

        for address in [nearby, far] {
            let seen = first.in_kernel(Label::Load.in_kernel(), [address + ROOTS[0], 0])?;
            if seen != ram.read(ROOTS[0]) {
                failed!("the kernel has read {seen:#x} through its new table, at {address:#x}");
            }
        }
        Ok(())
    }

    /// The jumps to the gates lie in a copy of the entry code, which the processor may only run.
    fn reads_its_own_code(&mut self) -> Outcome<()> {
        let Machine { first, ram, .. } = &mut self.machine;
        first.in_kernel(
            Label::CopyPage.in_kernel(),
            [DIRECT_MAP + BUFFER, KERNEL_CODE],
        )?;
        let copy = (BUFFER..)
            .step_by(8)
            .take(ENTRIES)
            .map(|word| ram.read(word));
        if !copy.eq(layout::code_words().take(ENTRIES)) {
            failed!("the kernel has found its own code changed");
        }
        crossings::check_each(first, &self.crossings, Reach::Hidden)
    }

    fn keeps_forced_bits(&mut self) -> Outcome<()> {
        // Without views, no earlier check has run.
        if self.setting.mode == Mode::None {
            protect_as(&self.machine, self.setting)?;
        }
        forcing::check(&mut self.machine, forceable())
    }

    /// Gates do not keep to CET, so a kernel that turns it on must lose them at once.
    fn survives_cet(&mut self) -> Outcome<()> {
        let Machine { first, vm, .. } = &mut self.machine;
        first.in_kernel(Label::TrackBranches.in_kernel(), [0; 2])?;
        crossings::check_each(first, &self.crossings, Reach::Hidden)?;
        if vm.control().status()?.exit_gates != 0 {
            failed!("the guest has kept its gates under CET");
        }
        Ok(())
    }

    fn is_exposed_again(&mut self) -> Outcome<()> {
        self.machine.vm.control().unprotect()?;
        let before = self.exits()?;
        self.probe_both(Reach::Exposed)?;
        crossings::check_each(&mut self.machine.first, &self.crossings, Reach::Exposed)?;
        self.try_vmfunc(0, Reach::Exposed, "the kernel's data")?;
        if self.exits()? != before {
            failed!("Louver goes on causing VM exits");
        }
        Ok(())
    }
}
