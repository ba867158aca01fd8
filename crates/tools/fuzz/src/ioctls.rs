//! Fuzzes the kernel module through `/dev/louver`, with spoilt plans of gates and with malformed requests.
//!
//! Whatever is asked, the module must take a plan whole or refuse it whole, the guest must stay isolated, and its RAM
//! must stay unchanged. This needs a running guest that can have gates, so it runs in the lab.

use std::io;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use louver_ioctl::Control;
use louver_ioctl::abi::{self, Request};
use louver_vm::internals::{Ram, UserView, address_space, plan};
use louver_vm::{Result, Vm, audit::audit};
use louver_x86::paging::{Memory, PAGE_SIZE, Page};

use crate::mutate::{disturb, malform, odd_number};

const REQUESTS: &[u32] = &[
    abi::Info::NUMBER,
    abi::Bind::NUMBER,
    abi::Protect::NUMBER,
    abi::UNPROTECT,
    abi::Plan::NUMBER,
    abi::Status::NUMBER,
    abi::VcpuState::NUMBER,
    abi::Pages::NUMBER,
    abi::Read::NUMBER,
    abi::Hold::NUMBER,
    abi::Trial::NUMBER,
    abi::Standby::NUMBER,
    abi::Events::NUMBER,
    abi::Traps::NUMBER,
    abi::Placed::NUMBER,
    abi::Code::NUMBER,
    abi::Roots::NUMBER,
    abi::Attend::NUMBER,
    abi::Force::NUMBER,
];

const ERRORS: &[i32] = &[
    libc::EINVAL,
    libc::ENOTTY,
    libc::ENOENT,
    libc::ENXIO,
    libc::EBADF,
    libc::ERANGE,
    libc::E2BIG,
    libc::ESTALE,
];

#[derive(Debug, Default)]
pub struct Tally {
    pub plans_taken: u32,
    pub plans_refused: u32,
    pub requests_served: u32,
    pub requests_refused: u32,
}

pub struct Subject {
    vm: Vm,
    /// A hold belongs to an open file, and `audit` takes one of its own.
    holder: Vm,
    good: abi::Plan,
    /// The frame of the first return's page, and what it holds.
    text: (u64, Page),
}

/// The gates' counts, and their code as user mode's EPT maps it.
type Gates = (u32, u32, Vec<u8>);

/// The module replaces an exit gate's probe whenever the guest first runs it.
fn are_same_gates(before: &Gates, after: &Gates) -> bool {
    const PROBE: u8 = 0xf1;
    (before.0, before.1, before.2.len()) == (after.0, after.1, after.2.len())
        && (before.2.iter().zip(&after.2)).all(|(was, is)| was == is || *was == PROBE)
}

fn expect_known(error: &io::Error) {
    assert!(
        error
            .raw_os_error()
            .is_some_and(|code| ERRORS.contains(&code)),
        "{error}"
    );
}

impl Subject {
    pub fn new(name: &str) -> Result<Self> {
        let (vm, holder) = (Vm::find(name)?, Vm::find(name)?);
        let (vcpu, ram) = (vm.control().vcpu(0)?, Ram::new(vm.control()));
        let space = address_space(&ram, &vcpu.root, vcpu.levels)?;
        let good = plan(&space, &vcpu).expect("the guest can have gates").plan;
        let site = good.exits[0].steps[0] & !(PAGE_SIZE - 1);
        let mapping = space.translate(site)?.expect("a site is mapped");
        let frame = mapping.physical + (site - mapping.start);
        let text = (frame, *ram.page(frame)?.expect("text lies in RAM"));
        let subject = Self {
            vm,
            holder,
            good,
            text,
        };
        subject.restore()?;
        Ok(subject)
    }

    fn control(&self) -> &Control {
        self.vm.control()
    }

    fn restore(&self) -> io::Result<()> {
        self.control()
            .protect(abi::TRACK_REFERENCE, 0)?
            .expect("the guest is supported");
        self.control().set_plan(&self.good)
    }

    fn gates(&self) -> Result<Gates> {
        let vcpu = self.control().vcpu(0)?;
        let view = UserView {
            control: self.control(),
            vcpu: 0,
        };
        // The first page of the plan's 2 MiB is the APIC's, which user mode does not get.
        let code = address_space(&view, &vcpu.user_root, vcpu.levels)?
            .read(self.good.base + PAGE_SIZE, 16 * PAGE_SIZE as usize)?;
        assert!(!code.is_empty());
        Ok((self.control().status()?.exit_gates, vcpu.event_gates, code))
    }

    fn expect_invariants(&self) -> Result<()> {
        assert!(audit(&self.vm)?.isolated, "the guest is exposed");
        assert!(
            self.control().read_ram(self.text.0)? == Some(self.text.1),
            "its text has changed"
        );
        Ok(())
    }

    /// Returns whether the module took it.
    fn offer(&self, plan: &abi::Plan) -> Result<bool> {
        let before = self.gates()?;
        let tried = self.control().try_plan(plan).map(drop);
        let placed = self.control().set_plan(plan);
        assert_eq!(tried.is_ok(), placed.is_ok(), "the trial disagrees");
        match &placed {
            Ok(()) => self.expect_invariants()?,
            Err(error) => {
                expect_known(error);
                assert!(
                    are_same_gates(&before, &self.gates()?),
                    "a refused plan has changed the gates"
                );
            }
        }
        Ok(placed.is_ok())
    }

    fn offer_malformed(&self, random: &mut Rng) -> Result<bool> {
        let mut plan = self.good;
        let flaw = malform(random, &mut plan);
        assert!(!self.offer(&plan)?, "the module took {flaw}");
        Ok(false)
    }

    fn offer_disturbed(&self, random: &mut Rng) -> Result<bool> {
        let mut plan = self.good;
        let mut can_run = true;
        for _ in 0..random.u8(1..=3) {
            can_run &= disturb(random, &mut plan);
        }
        let offer = || {
            let taken = self.offer(&plan)?;
            if taken && can_run {
                sleep(Duration::from_millis(10));
            }
            self.restore()?;
            Ok(taken)
        };
        if can_run {
            offer()
        } else {
            self.holder.control().while_held(abi::MAX_HOLD_MS, offer)?
        }
    }

    /// A request of any number, with zeroes and a few odd words. Returns whether it was served.
    fn send_garbage(&self, random: &mut Rng) -> Result<bool> {
        let number = REQUESTS[random.usize(..REQUESTS.len())];
        let (mut direction, mut index, mut size) =
            (number >> 30, number as u8, (number >> 16) as usize & 0x3fff);
        match random.u8(..12) {
            0 => direction = random.u32(..4),
            1 => index = random.u8(..),
            2 => size = random.usize(..0x4000),
            _ => {}
        }
        let mut argument = vec![0; size];
        for word in argument.as_chunks_mut().0.iter_mut().take(4) {
            if random.bool() {
                *word = (odd_number(random, self.text.0) as u32).to_le_bytes();
            }
        }

        let served = self
            .control()
            .raw(direction, index, &mut argument)
            .inspect_err(expect_known)
            .is_ok();
        // Ends any hold, which may have run out.
        let _ = self
            .control()
            .raw(1, abi::Hold::NUMBER as u8, &mut [0; size_of::<abi::Hold>()]);
        if served {
            // Only this ends a hold of the whole guest, or a wait for its attendant.
            let answered = self.control().status()?.calls;
            self.control().attend(abi::Attend {
                required: 0,
                answered,
                action: abi::ATTEND_NOTHING,
                kernel_changes: 0,
            })?;
            self.restore()?;
        }
        Ok(served)
    }

    pub fn step(&self, random: &mut Rng, tally: &mut Tally) -> Result<()> {
        let kind = random.u8(..4);
        let accepted = match kind {
            0 => self.offer_malformed(random)?,
            1 => self.offer_disturbed(random)?,
            _ => self.send_garbage(random)?,
        };
        *match (kind < 2, accepted) {
            (true, true) => &mut tally.plans_taken,
            (true, false) => &mut tally.plans_refused,
            (false, true) => &mut tally.requests_served,
            (false, false) => &mut tally.requests_refused,
        } += 1;
        Ok(())
    }
}
