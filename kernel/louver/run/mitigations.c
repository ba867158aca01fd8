// SPDX-License-Identifier: GPL-2.0-only
/* The later mitigations on the trap path, and what decides them. emit.c has them for the gates. */
#include <linux/sched/smt.h>

#include "louver.h"

static u32 flag_if(bool condition, u32 flag)
{
	return condition ? flag : 0;
}

/* The host's own view of its processor counts, whatever it has chosen to do for itself. */
u32 louver_host_flaws(void)
{
	u64 capabilities = kvm_host.arch_capabilities;
	bool md_clear = boot_cpu_has(X86_FEATURE_MD_CLEAR);
	bool taa = boot_cpu_has_bug(X86_BUG_TAA) && boot_cpu_has(X86_FEATURE_RTM);
	/* Processors that are proof against MDS learnt to clear for TAA along with TSX_CTRL. */
	bool taa_clear = !(capabilities & ARCH_CAP_MDS_NO) || (capabilities & ARCH_CAP_TSX_CTRL_MSR);
	/* From Alder Lake on, the history is longer. Old microcode lacks the control that says so. */
	bool long_history = boot_cpu_has(X86_FEATURE_BHI_CTRL) || boot_cpu_has(X86_FEATURE_SERIALIZE);
	/* A host that is itself a VM cannot see its siblings. */
	bool may_have_smt = sched_smt_active() || boot_cpu_has(X86_FEATURE_HYPERVISOR);

	return flag_if(boot_cpu_has_bug(X86_BUG_MDS), LOUVER_HOST_MDS) |
	       flag_if(taa, LOUVER_HOST_TAA) |
	       flag_if(boot_cpu_has_bug(X86_BUG_RFDS), LOUVER_HOST_RFDS) |
	       flag_if(boot_cpu_has_bug(X86_BUG_BHI), LOUVER_HOST_BHI) |
	       flag_if(md_clear, LOUVER_HOST_STOPS_MDS) |
	       flag_if(md_clear && taa_clear, LOUVER_HOST_STOPS_TAA) |
	       flag_if(capabilities & ARCH_CAP_RFDS_CLEAR, LOUVER_HOST_STOPS_RFDS) |
	       flag_if(!long_history, LOUVER_HOST_STOPS_BHI) |
	       flag_if(may_have_smt, LOUVER_HOST_SMT);
}

/*
 * Runs with interrupts off, before each entry into @view. Any of them may
 * complete a crossing: one that had no gate, or one that left its gate half-way.
 */
void louver_mitigate(struct kvm_vcpu *vcpu, u32 mitigations, enum louver_view view)
{
	/* KVM may have VERW clear nothing in a guest, to speed up one that does not need it. */
	if (mitigations & LOUVER_MITIGATE_VERW)
		to_vmx(vcpu)->disable_fb_clear = false;

	if (view == LOUVER_USER_VIEW) {
		if (mitigations & LOUVER_MITIGATE_VERW)
			x86_clear_cpu_buffers();
	} else if (mitigations & LOUVER_MITIGATE_BHB) {
		clear_bhb_loop();
	} else if (mitigations & LOUVER_MITIGATE_FENCE) {
		barrier_nospec();
	}
}
