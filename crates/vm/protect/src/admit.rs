//! The first step of `protect` and of its dry run, which changes nothing in the VM.
//!
//! It refuses a guest that cannot be isolated, chooses the mitigations, and decides whether the guest is better left
//! alone, as one that runs its own KPTI is. The [`Admitted`] guest can then be asked for a plan of gates. Both commands
//! share this, so that the dry run foretells what `protect` does.

use std::io;

use louver_ioctl::abi;
use louver_x86::paging::{NARROW_LEVELS, PAE_LEVELS};

use crate::flaws::NO_MELTDOWN;
use crate::memory::{Ram, address_space};
use crate::mitigate::{self, Choice, Guest, Mitigation, Selection};
use crate::planner::{self, Planned};
use crate::status::{Mode, State, Tracking};
use crate::survey::survey;
use crate::vetted::Vetted;
use crate::{Error, Obstacle, Result, Vm, host};

const LEFT_TO_KPTI: &str =
    "it runs its own KPTI, so Louver would only slow it; `--mode trap` or `--mitigate` insists";

/// Which guests to leave as they are, unless another option insists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leave {
    /// For a command: one that runs its own KPTI, and is not protected already.
    #[default]
    UnprotectedKpti,
    /// For the daemon: any that needs no views, even if protection is on, which then stays on. So do the forced bits,
    /// which the daemon sets itself.
    Needless {
        trust_guest_kpti: bool,
        /// This kernel has been given views before. A process can choose the moments at which it is looked at, so a
        /// second look is not to take them away.
        is_known_unpatched: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Without one, a guest that cannot have gates gets trap mode, and the reason.
    pub mode: Option<Mode>,
    /// Without one, `reference` is chosen for the kernels that `vetted` knows, and `roots` for any other.
    pub tracking: Option<Tracking>,
    pub mitigate: Choice,
    pub leave: Leave,
}

/// A guest that can be isolated, or that is to be left as it is.
pub struct Admitted<'a> {
    /// A vCPU that runs a kernel. None while the guest boots.
    pub vcpu: Option<abi::VcpuState>,
    pub selection: Selection,
    /// If the guest is to be left, its state and the reason.
    pub left: Option<(State, &'static str)>,
    ram: Ram<'a>,
    own_kpti: bool,
    has_obstacle: bool,
    insists_on_gates: bool,
    tracking: Option<Tracking>,
}

pub fn admit<'a>(vm: &'a Vm, options: &Options) -> Result<Admitted<'a>> {
    if let Some(failure) = vm.host.failure() {
        return Err(failure.into());
    }
    if options.tracking == Some(Tracking::L3) && !vm.host.processor.has(abi::HOST_L3_TRACKER) {
        return Err(Error::NoL3Tracker);
    }
    let survey = survey(vm)?;
    let mut guest = Admitted {
        vcpu: survey.vcpus.first().copied(),
        own_kpti: survey.has_own_kpti()?,
        has_obstacle: survey.obstacle.is_some(),
        insists_on_gates: options.mode == Some(Mode::Gates),
        tracking: options.tracking,
        ram: survey.ram,
        selection: Selection::default(),
        left: None,
    };
    guest.selection = guest.select(vm, &options.mitigate, &survey.vcpus)?;
    // First, since a guest that needs nothing may well run VMs of its own.
    guest.left = guest.why_left(vm, options)?;
    match survey.obstacle {
        _ if guest.left.is_some() => Ok(guest),
        // Protecting again is the remedy for that.
        None | Some(Obstacle::Untracked(_)) => Ok(guest),
        Some(obstacle) => Err(obstacle.into()),
    }
}

/// The same step for `--mode none`, which any guest can have, even one that has not booted.
pub fn admit_without_views(vm: &Vm, choice: &Choice) -> Result<Selection> {
    if let Some(failure) = vm.host.failure() {
        return Err(failure.into());
    }
    if let Some(one) = choice.named().iter().find(|one| one.needs_views()) {
        return Err(Error::NeedsViews(one.into_str()));
    }
    let guest = Guest::of(&vm.online_vcpus()?, &vm.control.status()?, 0);
    let selection = Selection::of(choice, vm.host.processor, guest).without_views();
    match selection.forced() {
        0 => Err(Error::NothingToForce),
        _ => Ok(selection),
    }
}

pub fn refused_plan(error: io::Error) -> String {
    format!("the module refused the plan: {error}")
}

impl Admitted<'_> {
    fn select(&self, vm: &Vm, choice: &Choice, vcpus: &[abi::VcpuState]) -> Result<Selection> {
        let host = vm.host.processor;
        let may_need_any = Mitigation::Verw.helps(host) || Mitigation::Bhb.helps(host);
        let own = match &self.vcpu {
            Some(vcpu) if vcpu.levels != 0 && may_need_any => {
                mitigate::guests_own(&address_space(&self.ram, &vcpu.root, vcpu.levels)?, vcpu)?
            }
            _ => 0,
        };
        let guest = Guest::of(vcpus, &vm.control.status()?, own);
        Ok(Selection::of(choice, host, guest))
    }

    /// Whether the guest is to have views for VERW alone. Many a patched kernel runs VERW where `mitigate::own` cannot
    /// see it, but also sets IBRS. A guest that has not booted is judged again at its first process. One that cannot
    /// have views goes on without, since nobody has asked for them.
    fn gets_views_for_verw(&self, is_known_unpatched: bool) -> bool {
        let looks_unpatched =
            self.selection.guest.lacks_ibrs && !self.own_kpti && !self.has_obstacle;
        self.selection.at_crossings() != 0
            && (is_known_unpatched || self.vcpu.is_none() || looks_unpatched)
    }

    /// A guest with its own KPTI can have only trap mode, so nobody gets that without asking.
    fn why_left(&self, vm: &Vm, options: &Options) -> Result<Option<(State, &'static str)>> {
        let wants_mitigations = match &options.mitigate {
            Choice::Auto => self.selection.at_crossings() != 0,
            list => (list.named().iter()).any(|one| one.needs_views() && self.selection.has(*one)),
        };
        if options.mode.is_some() || wants_mitigations {
            return Ok(None);
        }
        let may_rely_on_kpti = match options.leave {
            Leave::UnprotectedKpti => vm.control.status()?.protected == 0,
            Leave::Needless {
                is_known_unpatched, ..
            } if !vm.host.processor.is_open_to_meltdown => {
                let is_left = !self.gets_views_for_verw(is_known_unpatched);
                return Ok(is_left.then_some((State::NotAffected, NO_MELTDOWN)));
            }
            Leave::Needless {
                trust_guest_kpti, ..
            } => trust_guest_kpti,
        };
        Ok((self.own_kpti && may_rely_on_kpti).then_some((State::GuestKpti, LEFT_TO_KPTI)))
    }

    /// The proof that the `reference` tracker suits this kernel, if the choice is ours and there is one.
    pub fn vet(&self, vm: &Vm) -> Result<Option<Vetted>> {
        match self.vcpu {
            // With KPTI on, Linux gives each process that has an LDT a top-level entry of its own.
            Some(vcpu)
                if self.tracking.is_none() && !self.own_kpti && vm.has_reference(&vcpu)? =>
            {
                Vetted::find(
                    vm,
                    &address_space(&self.ram, &vcpu.root, vcpu.levels)?,
                    &vcpu,
                )
            }
            _ => Ok(None),
        }
    }

    pub fn tracking(&self, vetted: Option<&Vetted>) -> Tracking {
        self.tracking
            .unwrap_or(vetted.map_or(Tracking::Roots, |_| Tracking::Reference))
    }

    fn follows_cr3(&self) -> bool {
        matches!(
            self.tracking,
            Some(Tracking::Cr3 | Tracking::Cr3Targets | Tracking::L3)
        )
    }

    fn gateable_vcpu(&self, vm: &Vm) -> std::result::Result<abi::VcpuState, &'static str> {
        let vcpu = self
            .vcpu
            .ok_or("its kernel has not booted yet, and gates need `protect` again once it has")?;
        match vcpu.levels {
            _ if !vm.host.gates => Err(host::NO_VMFUNC),
            _ if vm.host.is_faster_without_gates() && !self.insists_on_gates => {
                Err(host::FASTER_WITHOUT_GATES)
            }
            _ if self.own_kpti => Err("it runs its own KPTI"),
            PAE_LEVELS if vcpu.kernel_base != abi::PAE_BASE => {
                Err("there are no gates for a 32-bit kernel that takes more than the last GiB")
            }
            NARROW_LEVELS => Err("there are no gates for a 32-bit kernel without PAE"),
            5 => Err("there are no gates for five-level paging"),
            _ if vcpu.has_cet != 0 => Err("it has turned CET on, which gates do not keep to"),
            PAE_LEVELS if self.follows_cr3() => {
                Err("there are no gates for a 32-bit kernel under this tracker")
            }
            _ if vcpu.copies_root != 0 && self.follows_cr3() => Err(
                "its root page table maps itself, or has kernel entries in its lower half or outside RAM, and this tracker has no gates for that",
            ),
            _ => Ok(vcpu),
        }
    }

    /// The gates, or why there can be none.
    pub fn plan(&self, vm: &Vm) -> std::result::Result<Planned, String> {
        let vcpu = self.gateable_vcpu(vm)?;
        address_space(&self.ram, &vcpu.root, vcpu.levels)
            .map_err(Into::into)
            .and_then(|space| planner::plan(&space, &vcpu))
            .map_err(|error| error.to_string())
    }
}
