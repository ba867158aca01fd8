// SPDX-License-Identifier: GPL-2.0-only
/* The later mitigations on the trap path. gates/emit.c has them for the gates. */
#include "run.h"

/*
 * Runs with interrupts off, before each entry into @view. Any of them may
 * complete a crossing: one that had no gate, or one that left its gate half-way.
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
