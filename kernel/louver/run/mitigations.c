// SPDX-License-Identifier: GPL-2.0-only
/*
 * Mitigations for the flaws that came after Meltdown (MDS, TAA, RFDS, BHI and the like), where
 * the guest crosses between user mode and its kernel by a VM exit. gates/entries.c has them for
 * the crossings that do not exit.
 */
#include "run.h"

/*
 * Runs the LOUVER_MITIGATE_* @mitigations before an entry into @view. Any entry may complete a
 * crossing: one that had no gate, or one that left its gate half-way.
 */
void louver_mitigate(struct kvm_vcpu *vcpu, u32 mitigations, enum louver_view view)
{
	lockdep_assert_irqs_disabled();
	if (mitigations & LOUVER_MITIGATE_VERW)
		louver_let_verw_clear(vcpu);

	if (view == LOUVER_USER_VIEW) {
		if (mitigations & LOUVER_MITIGATE_VERW)
			x86_clear_cpu_buffers();
	} else if (mitigations & LOUVER_MITIGATE_BHB) {
		clear_bhb_loop();
	} else if (mitigations & LOUVER_MITIGATE_FENCE) {
		barrier_nospec();
	}
}
