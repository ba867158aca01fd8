// SPDX-License-Identifier: GPL-2.0-only
/*
 * The exceptions that exit while a vCPU has gates, the stubs that change its EPT on the way into
 * and out of its kernel. The guest must never see a fault in one. So those that a gate can raise
 * exit, and exits.c gives the guest back any that is its own.
 */
#include "run.h"

/* A 32-bit gate may load a bad segment. Its IDT also makes a vector without a gate raise #NP. */
#define SEGMENT_FAULTS	(BIT(NP_VECTOR) | BIT(SS_VECTOR) | BIT(GP_VECTOR))
#define NAMES_IDT_ENTRY	BIT(1)	/* in their error code */

/*
 * Of page faults, only those exit that a root without the gates would cause: supervisor fetches
 * from a page that is not present. Without NX and SMEP, the error code does not tell a fetch
 * from other accesses, so those exit as well.
 */
void louver_intercept_faults(struct louver_vcpu *lv)
{
	bool marked = (louver_efer(lv->vcpu) & EFER_NX) || kvm_is_cr4_bit_set(lv->vcpu, X86_CR4_SMEP);
	u32 fetch = marked ? PFERR_FETCH_MASK : 0;

	vmcs_write32(EXCEPTION_BITMAP, vmcs_read32(EXCEPTION_BITMAP) | BIT(PF_VECTOR) |
				       (louver_has_32_bit_gates(lv) ? SEGMENT_FAULTS : 0));
	vmcs_write32(PAGE_FAULT_ERROR_CODE_MASK, PFERR_PRESENT_MASK | PFERR_USER_MASK | fetch);
	vmcs_write32(PAGE_FAULT_ERROR_CODE_MATCH, fetch);
}

/* Whether the last exit was for one of those exceptions. */
bool louver_has_intercepted(struct louver_vcpu *lv)
{
	u32 event = vmx_get_intr_info(lv->vcpu);

	if (is_page_fault(event))
		return !louver_is_async_fault(lv->vcpu);
	return louver_has_32_bit_gates(lv) &&
	       (is_exception_n(event, NP_VECTOR) || is_exception_n(event, SS_VECTOR) || is_gp_fault(event));
}

/* Whether it was the #GP that a process gets, among other things, for a port that its TSS does not permit. */
bool louver_is_process_gp0(struct kvm_vcpu *vcpu)
{
	return is_gp_fault(vmx_get_intr_info(vcpu)) && !vmcs_read32(VM_EXIT_INTR_ERROR_CODE) &&
	       louver_in_user_mode() && !louver_exited_in_event(vcpu);
}

/* Whether an event has found no entry in the IDT. KVM delivers it again, and then the real IDT is there. */
bool louver_is_ungated_event(struct kvm_vcpu *vcpu)
{
	return is_exception_n(vmx_get_intr_info(vcpu), NP_VECTOR) && louver_exited_in_event(vcpu) &&
	       (vmcs_read32(VM_EXIT_INTR_ERROR_CODE) & NAMES_IDT_ENTRY);
}

/* Gives the guest the exception, as if it had not exited. */
void louver_reflect_fault(struct kvm_vcpu *vcpu)
{
	u32 event = vmx_get_intr_info(vcpu), error_code = vmcs_read32(VM_EXIT_INTR_ERROR_CODE);
	struct x86_exception fault = {
		.vector = PF_VECTOR, .error_code_valid = true, .error_code = error_code,
		.address = vmx_get_exit_qual(vcpu),
	};

	louver_drop_interrupt(vcpu);
	if (is_page_fault(event))
		kvm_inject_emulated_page_fault(vcpu, &fault);
	else
		kvm_queue_exception_e(vcpu, event & INTR_INFO_VECTOR_MASK, error_code);
}
