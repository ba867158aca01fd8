// SPDX-License-Identifier: GPL-2.0-only
/* What this host's processor and KVM can do, and which flaws the processor has. */
#include <linux/sched/smt.h>

#include "kvm.h"

#define PROTECTION_NEEDS (LOUVER_HOST_EPT | LOUVER_HOST_TDP_MMU | LOUVER_HOST_PLAIN_VMX | \
			  LOUVER_HOST_UNRESTRICTED_GUEST | LOUVER_HOST_DESCRIPTOR_EXITS)
#define GATES_NEED	 (LOUVER_HOST_VMFUNC | LOUVER_HOST_EXECUTE_ONLY)

/* Whether Louver uses mode-based execute control, which gives user pages a right of their own. */
bool louver_mbec __ro_after_init;
/* Whether the processor can keep a guest from changing chosen bits of IA32_SPEC_CTRL, with no exit. */
bool louver_has_virtual_spec_ctrl __ro_after_init;
/* The processor may have virtual NMIs while kvm_intel.vnmi=0 keeps them off. */
static bool uses_virtual_nmis __ro_after_init;
/* The slots of LSTAR and SYSCALL_MASK among KVM's user-return MSRs. Any 64-bit CPU has both. */
int louver_lstar_slot __read_mostly;
int louver_syscall_mask_slot __read_mostly;

static u32 flag_if(bool condition, u32 flag)
{
	return condition ? flag : 0;
}

/*
 * The LOUVER_HOST_* bits for the processor's flaws, and for those that our mitigations stop.
 * They follow from what the host knows of its processor, whichever mitigations it has chosen
 * for itself.
 */
static u32 host_flaws(void)
{
	u64 capabilities = kvm_host.arch_capabilities;
	bool md_clear = boot_cpu_has(X86_FEATURE_MD_CLEAR);
	bool taa = boot_cpu_has_bug(X86_BUG_TAA) && boot_cpu_has(X86_FEATURE_RTM);
	/* Where MDS is fixed, VERW clears for TAA only with the microcode that has TSX_CTRL. */
	bool taa_clear = !(capabilities & ARCH_CAP_MDS_NO) || (capabilities & ARCH_CAP_TSX_CTRL_MSR);
	/*
	 * From Alder Lake on, the branch history is too long for our sequence. BHI_CTRL marks
	 * those processors, but old microcode lacks it, so SERIALIZE counts too.
	 */
	bool long_history = boot_cpu_has(X86_FEATURE_BHI_CTRL) || boot_cpu_has(X86_FEATURE_SERIALIZE);
	/* A host that is itself a VM cannot see its siblings. */
	bool may_have_smt = sched_smt_active() || boot_cpu_has(X86_FEATURE_HYPERVISOR);

	return flag_if(boot_cpu_has_bug(X86_BUG_MDS), LOUVER_HOST_MDS) |
	       flag_if(taa, LOUVER_HOST_TAA) |
	       flag_if(boot_cpu_has_bug(X86_BUG_RFDS), LOUVER_HOST_RFDS) |
	       flag_if(boot_cpu_has_bug(X86_BUG_BHI), LOUVER_HOST_BHI) |
	       flag_if(boot_cpu_has_bug(X86_BUG_SPECTRE_V2), LOUVER_HOST_SPECTRE_V2) |
	       flag_if(capabilities & ARCH_CAP_RRSBA, LOUVER_HOST_RRSBA) |
	       flag_if(boot_cpu_has_bug(X86_BUG_SPEC_STORE_BYPASS), LOUVER_HOST_SSB) |
	       flag_if(md_clear, LOUVER_HOST_STOPS_MDS) |
	       flag_if(md_clear && taa_clear, LOUVER_HOST_STOPS_TAA) |
	       flag_if(capabilities & ARCH_CAP_RFDS_CLEAR, LOUVER_HOST_STOPS_RFDS) |
	       flag_if(!long_history, LOUVER_HOST_STOPS_BHI) |
	       flag_if(may_have_smt, LOUVER_HOST_SMT);
}

/*
 * The LOUVER_FORCE_* bits that the processor has. IBRS that is not enhanced must be written
 * anew at each entry to the kernel, so leaving it set would only slow the guest.
 */
u32 louver_host_can_force(void)
{
	if (!boot_cpu_has(X86_FEATURE_MSR_SPEC_CTRL))
		return 0;
	return flag_if(boot_cpu_has(X86_FEATURE_IBRS_ENHANCED), LOUVER_FORCE_IBRS) |
	       flag_if(boot_cpu_has(X86_FEATURE_STIBP), LOUVER_FORCE_STIBP) |
	       flag_if(boot_cpu_has(X86_FEATURE_SPEC_CTRL_SSBD), LOUVER_FORCE_SSBD) |
	       flag_if(boot_cpu_has(X86_FEATURE_RRSBA_CTRL), LOUVER_FORCE_RRSBA_DIS) |
	       flag_if(boot_cpu_has(X86_FEATURE_BHI_CTRL), LOUVER_FORCE_BHI_DIS);
}

static u32 host_controls(void)
{
	u32 bits = louver_host_can_force();

	return flag_if(bits & LOUVER_FORCE_IBRS, LOUVER_HOST_HAS_IBRS) |
	       flag_if(bits & LOUVER_FORCE_STIBP, LOUVER_HOST_HAS_STIBP) |
	       flag_if(bits & LOUVER_FORCE_SSBD, LOUVER_HOST_HAS_SSBD) |
	       flag_if(bits & LOUVER_FORCE_RRSBA_DIS, LOUVER_HOST_HAS_RRSBA_DIS) |
	       flag_if(bits & LOUVER_FORCE_BHI_DIS, LOUVER_HOST_HAS_BHI_DIS);
}

static bool has_execute_only(void)
{
	return vmx_capability.ept & VMX_EPT_EXECUTE_ONLY_BIT;
}

/* All the LOUVER_HOST_* bits that hold on this host. */
u32 louver_host_features(void)
{
	bool vmfunc = cpu_has_vmx_vmfunc() &&
		      (__rdmsr(MSR_IA32_VMX_VMFUNC) & VMX_VMFUNC_EPTP_SWITCHING);
	bool plain = uses_virtual_nmis && cpu_has_load_ia32_efer() && !kvm_is_using_evmcs() &&
		     (vmcs_config.cpu_based_exec_ctrl & CPU_BASED_MONITOR_TRAP_FLAG) &&
		     louver_views_flush_by_request() && !allow_smaller_maxphyaddr &&
		     !IS_ENABLED(CONFIG_KVM_INTEL_PROVE_VE);

	return (enable_ept ? LOUVER_HOST_EPT : 0) |
	       (louver_views_available() ? LOUVER_HOST_TDP_MMU : 0) |
	       (enable_unrestricted_guest ? LOUVER_HOST_UNRESTRICTED_GUEST : 0) |
	       (vmcs_config.cpu_based_2nd_exec_ctrl & SECONDARY_EXEC_DESC ?
			LOUVER_HOST_DESCRIPTOR_EXITS : 0) |
	       (plain ? LOUVER_HOST_PLAIN_VMX : 0) |
	       (vmfunc ? LOUVER_HOST_VMFUNC : 0) | (louver_mbec ? LOUVER_HOST_MBEC : 0) |
	       (has_execute_only() ? LOUVER_HOST_EXECUTE_ONLY : 0) |
	       host_flaws() | host_controls();
}

static int show_features(char *buffer, const struct kernel_param *parameter)
{
	return sysfs_emit(buffer, "%u\n", louver_host_features());
}

static int keep_features(const char *value, const struct kernel_param *parameter)
{
	return -EPERM;
}

/* Unlike LOUVER_GET_INFO, this needs no privilege, and never keeps the module from being unloaded. */
module_param_call(host_features, keep_features, show_features, NULL, 0444);
MODULE_PARM_DESC(host_features, "What Louver knows of this processor, as LOUVER_HOST_* bits");

static bool host_has(u32 features)
{
	return (louver_host_features() & features) == features;
}

bool louver_host_can_protect(void)
{
	return host_has(PROTECTION_NEEDS);
}

bool louver_host_can_have_gates(void)
{
	return host_has(GATES_NEED);
}

bool louver_host_can_have_cells(void)
{
	return host_has(PROTECTION_NEEDS | LOUVER_HOST_VMFUNC);
}

/*
 * MBEC needs execute-only EPT entries: when KVM ages an entry, it clears the usual three rights
 * but not the one to execute in user mode.
 */
static bool can_use_mbec(void)
{
	return enable_ept && has_execute_only() &&
	       (__rdmsr(MSR_IA32_VMX_PROCBASED_CTLS2) >> 32 & SECONDARY_EXEC_MODE_BASED_EPT_EXEC);
}

void louver_note_virtual_nmis(bool are_on)
{
	uses_virtual_nmis = are_on;
}

void louver_host_init(void)
{
	louver_mbec = can_use_mbec();
	louver_has_virtual_spec_ctrl = louver_can_virtualise_spec_ctrl();
	louver_lstar_slot = kvm_find_user_return_msr(MSR_LSTAR);
	louver_syscall_mask_slot = kvm_find_user_return_msr(MSR_SYSCALL_MASK);
}
