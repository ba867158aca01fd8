//! How a VM's keeper gives it the forced bits of IA32_SPEC_CTRL that its rule asks for, and tells the journal.

use std::io;

use louver_ioctl::{Control, abi};
use louver_service::journal::{Field, Priority};
use louver_vm::host::Processor;
use louver_vm::mitigate::Mitigation;

use super::Keeper;

impl Keeper {
    /// Gives the VM the forced bits of its rule, and returns its status then. These do not depend on the guest, so no
    /// reader has a say in them. Until the host has passed its self-test, the VM only keeps those that it has.
    pub(super) fn force(
        &mut self,
        control: &Control,
        status: &abi::Status,
    ) -> io::Result<abi::Status> {
        let (wanted, present) = (self.duty.forced, u32::from(status.forced));
        let bits = if self.verdict == Some(true) {
            wanted
        } else {
            wanted & present
        };
        if bits != present {
            control.force(bits)?;
            self.log_forced(bits, present);
        }
        self.has_protected |= !self.duty.needs_views && self.verdict == Some(true) && bits != 0;
        Ok(abi::Status {
            forced: bits as u16,
            ..*status
        })
    }

    fn log_forced(&self, now: u32, before: u32) {
        let [now, before] =
            [now, before].map(|bits| Mitigation::list(&Mitigation::forced_by(bits)));
        let fields: [Field; 2] = [("mitigations", &now), ("before", &before)];
        self.ledger.log(Priority::Info, "forced", &fields);
    }

    /// One policy may serve several kinds of host, so a mitigation that this one lacks holds no guest.
    pub(super) fn log_unavailable(&self) {
        let unavailable = self.course.rule.unavailable(Processor::now());
        if !unavailable.is_empty() {
            let names = Mitigation::list(&unavailable);
            self.ledger
                .log(Priority::Warning, "unavailable", &[("mitigations", &names)]);
        }
    }
}
