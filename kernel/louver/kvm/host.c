// SPDX-License-Identifier: GPL-2.0-only
/* What this host can do, and Louver's start and end in kvm-intel.ko. */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include "louver.h"

#define PROTECTION_NEEDS (LOUVER_HOST_EPT | LOUVER_HOST_TDP_MMU | LOUVER_HOST_PLAIN_VMX | \
			  LOUVER_HOST_UNRESTRICTED_GUEST | LOUVER_HOST_DESCRIPTOR_EXITS)
#define GATES_NEED	 (LOUVER_HOST_VMFUNC | LOUVER_HOST_EXECUTE_ONLY)

/* Lets `louver check --kernel` tell these modules from the stock ones. */
MODULE_INFO(louver, __stringify(LOUVER_API_VERSION));

bool louver_mbec __ro_after_init;
/* The processor may have virtual NMIs while kvm_intel.vnmi=0 keeps them off. */
static bool uses_virtual_nmis __ro_after_init;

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
	       (cpu_has_vmx_ept_execute_only() ? LOUVER_HOST_EXECUTE_ONLY : 0) |
	       louver_host_flaws();
}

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

static const struct louver_ops ops = {
	.wants_views = louver_wants_views,
	.mapping = louver_mapping,
	.sync = louver_sync,
	.prepare = louver_prepare,
	.written = louver_written,
	.setting_rip = louver_setting_rip,
	.created = louver_vm_created,
	.destroy = louver_vm_destroy,
	.cell_views = louver_cell_views,
	.enable_cell = louver_cell_enable,
};

/* An entry that KVM ages keeps its right for user mode, and so is execute-only. */
static bool can_use_mbec(void)
{
	return enable_ept && cpu_has_vmx_ept_execute_only() &&
	       (__rdmsr(MSR_IA32_VMX_PROCBASED_CTLS2) >> 32 & SECONDARY_EXEC_MODE_BASED_EPT_EXEC);
}

/* KVM serves on without us if this fails. */
void louver_init(bool enable_vnmi)
{
	int r;

	uses_virtual_nmis = enable_vnmi;
	louver_mbec = can_use_mbec();
	louver_layout_init();
	/* VMs may exist already; none has views before the device does. */
	smp_store_release(&louver_ops, &ops);
	r = louver_device_init();
	if (r)
		pr_err("Louver is unavailable: error %d\n", r);
}

void louver_exit(void)
{
	louver_device_exit();
	louver_ops = NULL;
}
