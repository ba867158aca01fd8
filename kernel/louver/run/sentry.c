// SPDX-License-Identifier: GPL-2.0-only
/*
 * The sentry catches the first process of a guest that requires protection, but whose kernel
 * cannot be isolated, such as one among user addresses. Such a kernel cannot be told from a boot loader
 * until it enters user mode, and no VMX control exits on that.
 *
 * So for each run the sentry takes away what an entry to user mode needs: the GDT and LDT for
 * IRET and far returns, and the MSRs' settings for SYSEXIT and SYSRET. Whatever then faults is
 * single-stepped, with the guest's own values. If the step ends in user mode, louver_catch_up()
 * holds the guest before it has run anything there.
 *
 * An IRET to virtual-8086 mode needs none of those. But every IRET unblocks NMIs, so the sentry
 * also blocks them, and asks for an exit as soon as they are unblocked.
 *
 * LAR, LSL, VERR and VERW do not fault, so meanwhile they find no descriptor.
 */
#include "run.h"

/*
 * Whether the vCPU must be kept from user mode: its guest requires protection, and it runs no
 * kernel that can have it. Without paging there are no supervisor pages, so loaders that use
 * ring 3 may go on.
 */
bool louver_is_watched_for_processes(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->vm->required) && !lv->in_kernel && is_paging(lv->vcpu) &&
	       !is_smm(lv->vcpu);
}

static void hide_sysret(struct kvm_vcpu *vcpu, struct louver_sentry *own)
{
	own->efer = vmcs_read64(GUEST_IA32_EFER);
	own->switches = louver_switch_controls(vcpu);

	vmcs_write64(GUEST_IA32_EFER, louver_efer(vcpu) & ~EFER_SCE);
	vmcs_write64(HOST_IA32_EFER, louver_host_efer());
	louver_set_switch_controls(vcpu, (struct louver_switch_controls){
		own->switches.entry | VM_ENTRY_LOAD_IA32_EFER,
		own->switches.exit | VM_EXIT_LOAD_IA32_EFER,
	});
}

static void exit_after_iret(struct louver_vcpu *lv, struct louver_sentry *own)
{
	own->blocks_nmis = !(vmcs_read32(GUEST_INTERRUPTIBILITY_INFO) & GUEST_INTR_STATE_NMI);
	own->had_nmi_window = louver_primary_controls(lv->vcpu) & CPU_BASED_NMI_WINDOW_EXITING;
	/* KVM has an NMI to inject, and so exits at once anyway. */
	own->blocks_nmis &= !own->had_nmi_window;

	if (own->blocks_nmis)
		vmcs_set_bits(GUEST_INTERRUPTIBILITY_INFO, GUEST_INTR_STATE_NMI);
	louver_set_primary_control(lv->vcpu, CPU_BASED_NMI_WINDOW_EXITING);
}

/*
 * Saves the guest's values, and takes them away. This and louver_lift_sentry() bracket the run
 * itself, so the rest of KVM sees only the guest's values.
 */
void louver_post_sentry(struct louver_vcpu *lv)
{
	struct louver_sentry *own = &lv->sentry;

	lockdep_assert_irqs_disabled();
	own->is_posted = true;
	own->gdt_limit = vmcs_read32(GUEST_GDTR_LIMIT);
	own->ldt_base = vmcs_readl(GUEST_LDTR_BASE);
	own->ldt_limit = vmcs_read32(GUEST_LDTR_LIMIT);
	own->ldt_rights = vmcs_read32(GUEST_LDTR_AR_BYTES);
	own->sysenter_cs = vmcs_read32(GUEST_SYSENTER_CS);
	own->exceptions = vmcs_read32(EXCEPTION_BITMAP);

	vmcs_write32(GUEST_GDTR_LIMIT, 0);
	vmcs_write32(GUEST_LDTR_AR_BYTES, VMX_AR_UNUSABLE_MASK);
	vmcs_write32(GUEST_SYSENTER_CS, 0);
	vmcs_write32(EXCEPTION_BITMAP, own->exceptions | BIT(GP_VECTOR) | BIT(TS_VECTOR));
	vmx_set_intercept_for_msr(lv->vcpu, MSR_IA32_SYSENTER_CS, MSR_TYPE_RW, true);

	exit_after_iret(lv, own);

	own->hides_sysret = is_long_mode(lv->vcpu) && (louver_efer(lv->vcpu) & EFER_SCE);
	if (own->hides_sysret)
		hide_sysret(lv->vcpu, own);
}

void louver_lift_sentry(struct louver_vcpu *lv)
{
	const struct louver_sentry *own = &lv->sentry;

	lockdep_assert_irqs_disabled();
	vmcs_write32(GUEST_GDTR_LIMIT, own->gdt_limit);
	vmcs_writel(GUEST_LDTR_BASE, own->ldt_base);
	vmcs_write32(GUEST_LDTR_LIMIT, own->ldt_limit);
	vmcs_write32(GUEST_LDTR_AR_BYTES, own->ldt_rights);
	vmcs_write32(GUEST_SYSENTER_CS, own->sysenter_cs);
	vmcs_write32(EXCEPTION_BITMAP, own->exceptions);
	vmx_set_intercept_for_msr(lv->vcpu, MSR_IA32_SYSENTER_CS, MSR_TYPE_RW, false);

	if (own->blocks_nmis)
		vmcs_clear_bits(GUEST_INTERRUPTIBILITY_INFO, GUEST_INTR_STATE_NMI);
	if (!own->had_nmi_window)
		louver_clear_primary_control(lv->vcpu, CPU_BASED_NMI_WINDOW_EXITING);

	if (own->hides_sysret) {
		vmcs_write64(GUEST_IA32_EFER, own->efer);
		louver_set_switch_controls(lv->vcpu, own->switches);
	}
}

/* Whether the last exit was for a fault that the sentry may have caused. */
bool louver_met_sentry(struct louver_vcpu *lv)
{
	u32 event = vmx_get_intr_info(lv->vcpu);

	return lv->sentry.is_posted &&
	       (is_gp_fault(event) || is_invalid_opcode(event) || is_exception_n(event, TS_VECTOR));
}
