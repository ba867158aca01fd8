// SPDX-License-Identifier: GPL-2.0-only
/*
 * The two ways to keep a guest's accesses to IA32_SPEC_CTRL from the processor's own value: the
 * MSR bitmap, and the control that virtualises that MSR, which KVM does not use. Both act on the
 * VMCS that is loaded, so they serve a nested guest too. run/forcing.c undoes each after one run.
 */
#include "kvm.h"

#define VIRTUALISE_SPEC_CTRL	BIT_ULL(7)	/* among the tertiary controls */
#define SPEC_CTRL_MASK_FIELD	0x204a
#define SPEC_CTRL_SHADOW_FIELD	0x204c

/* The MSR_TYPE_* of the accesses that would not exit. */
u8 louver_passed_spec_ctrl(struct kvm_vcpu *vcpu)
{
	unsigned long *bitmap = to_vmx(vcpu)->loaded_vmcs->msr_bitmap;

	if (!(louver_primary_controls(vcpu) & CPU_BASED_USE_MSR_BITMAPS))
		return 0;
	return (vmx_test_msr_bitmap_read(bitmap, MSR_IA32_SPEC_CTRL) ? 0 : MSR_TYPE_R) |
	       (vmx_test_msr_bitmap_write(bitmap, MSR_IA32_SPEC_CTRL) ? 0 : MSR_TYPE_W);
}

/* Unlike vmx_set_intercept_for_msr(), this reaches a nested guest's bitmap, and KVM keeps no record of it. */
void louver_intercept_spec_ctrl(struct kvm_vcpu *vcpu, u8 types, bool exits)
{
	unsigned long *bitmap = to_vmx(vcpu)->loaded_vmcs->msr_bitmap;

	if ((types & MSR_TYPE_R) && exits)
		vmx_set_msr_bitmap_read(bitmap, MSR_IA32_SPEC_CTRL);
	else if (types & MSR_TYPE_R)
		vmx_clear_msr_bitmap_read(bitmap, MSR_IA32_SPEC_CTRL);

	if ((types & MSR_TYPE_W) && exits)
		vmx_set_msr_bitmap_write(bitmap, MSR_IA32_SPEC_CTRL);
	else if (types & MSR_TYPE_W)
		vmx_clear_msr_bitmap_write(bitmap, MSR_IA32_SPEC_CTRL);
}

/* Wherever there are tertiary controls, KVM activates them in each VMCS. */
bool louver_can_virtualise_spec_ctrl(void)
{
	return cpu_has_tertiary_exec_ctrls() &&
	       (__rdmsr(MSR_IA32_VMX_PROCBASED_CTLS3) & VIRTUALISE_SPEC_CTRL);
}

/* The guest then reads and writes @shadow, and its writes leave the processor's bits of @mask alone. */
void louver_virtualise_spec_ctrl(struct kvm_vcpu *vcpu, u64 mask, u64 shadow)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);

	vmcs_write64(SPEC_CTRL_MASK_FIELD, mask);
	vmcs_write64(SPEC_CTRL_SHADOW_FIELD, shadow);
	tertiary_exec_controls_set(vmx, tertiary_exec_controls_get(vmx) | VIRTUALISE_SPEC_CTRL);
}

/* Returns the shadow, as the guest has left it. */
u64 louver_end_virtual_spec_ctrl(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);

	tertiary_exec_controls_set(vmx, tertiary_exec_controls_get(vmx) & ~VIRTUALISE_SPEC_CTRL);
	return vmcs_read64(SPEC_CTRL_SHADOW_FIELD);
}
