// SPDX-License-Identifier: GPL-2.0-only
/*
 * Forces bits of IA32_SPEC_CTRL, the processor's defences against Spectre, on a guest that does
 * not set them. This needs none of Louver's EPTs.
 *
 * KVM loads its copy of the MSR for each run, and restores the host's value afterwards. The
 * forced bits are in that copy only from just before the entry until just after the exit, with
 * interrupts off. So all of KVM's other code, and with it the guest's reads, a migration and a
 * snapshot, see only the guest's own value.
 *
 * KVM passes the MSR through once a guest has used it. For such a run the processor virtualises
 * it, if it can, and otherwise each access exits.
 */
#include "run.h"

static_assert(LOUVER_FORCE_IBRS == SPEC_CTRL_IBRS && LOUVER_FORCE_STIBP == SPEC_CTRL_STIBP &&
	      LOUVER_FORCE_SSBD == SPEC_CTRL_SSBD && LOUVER_FORCE_RRSBA_DIS == SPEC_CTRL_RRSBA_DIS_S &&
	      LOUVER_FORCE_BHI_DIS == SPEC_CTRL_BHI_DIS_S);

/* The bits that guard only the kernel. The others guard processes, which can ask a kernel to set them. */
#define KERNEL_BITS	(LOUVER_FORCE_IBRS | LOUVER_FORCE_RRSBA_DIS | LOUVER_FORCE_BHI_DIS)
/* How much of the code at LSTAR counts as the system-call entry. */
#define ENTRY_BYTES	1024
#define LEASE		HZ

/* Takes the VM's forced bits. Any lease ends, since the request may be for a reset or another kernel. */
void louver_follow_forcing(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct louver_forcing *forcing = &louver_anchor(vcpu)->forcing;

	lockdep_assert_held(&vm->lock);
	forcing->has_lease = false;
	if (forcing->bits == vm->forced)
		return;
	*forcing = (struct louver_forcing){ .bits = vm->forced };
	louver_update_hooks(vcpu);
}

void louver_forcing_enter(struct kvm_vcpu *vcpu)
{
	struct louver_forcing *forcing = &louver_anchor(vcpu)->forcing;
	u8 passed;

	lockdep_assert_irqs_disabled();
	if (forcing->has_lease && time_before(jiffies, forcing->lease_end) && !is_guest_mode(vcpu))
		return;
	forcing->has_lease = false;

	forcing->is_forced = true;
	forcing->own = louver_spec_ctrl(vcpu);
	louver_set_spec_ctrl(vcpu, forcing->own | forcing->bits);

	passed = louver_passed_spec_ctrl(vcpu);
	forcing->is_virtualised = passed && louver_has_virtual_spec_ctrl;
	forcing->intercepts = forcing->is_virtualised ? 0 : passed;
	if (forcing->is_virtualised)
		louver_virtualise_spec_ctrl(vcpu, forcing->bits, forcing->own);
	else
		louver_intercept_spec_ctrl(vcpu, forcing->intercepts, true);
}

/*
 * Whether the WRMSR that has just exited is the kernel's setting all of @bits, as it takes a
 * system call. A process can bring other writes about, as many as it likes, but it chooses
 * neither the code at LSTAR nor these bits.
 */
static bool sets_at_entry(struct kvm_vcpu *vcpu, u32 bits)
{
	return !(bits & ~KERNEL_BITS) && (louver_rax(vcpu) & bits) == bits && is_long_mode(vcpu) &&
	       !is_guest_mode(vcpu) && kvm_rip_read(vcpu) - louver_lstar(vcpu) < ENTRY_BYTES;
}

/*
 * Counts an exit that only our intercept has caused. A kernel that sets the bits at each entry
 * would take two for each system call and gain nothing, so it gets a lease: the MSR is its own
 * for a while. Then the bits are forced again until it next sets them, in case it has stopped.
 */
static void note_exit(struct kvm_vcpu *vcpu, struct louver_forcing *forcing)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	u16 reason = louver_exit_reason(vcpu);

	if ((reason != EXIT_REASON_MSR_READ && reason != EXIT_REASON_MSR_WRITE) ||
	    (u32)louver_rcx(vcpu) != MSR_IA32_SPEC_CTRL)
		return;
	atomic64_inc(&vm->exits[LOUVER_EXIT_MSR]);
	if (reason == EXIT_REASON_MSR_WRITE && sets_at_entry(vcpu, forcing->bits)) {
		WRITE_ONCE(vm->sets_forced, true);
		forcing->has_lease = true;
		forcing->lease_end = jiffies + LEASE;
	}
}

void louver_forcing_leave(struct kvm_vcpu *vcpu)
{
	struct louver_forcing *forcing = &louver_anchor(vcpu)->forcing;

	lockdep_assert_irqs_disabled();
	/* KVM has read the processor's value into its copy, before restoring the host's. */
	forcing->seen |= forcing->bits & louver_spec_ctrl(vcpu);
	forcing->missed |= forcing->bits & ~louver_spec_ctrl(vcpu);

	forcing->is_forced = false;
	louver_set_spec_ctrl(vcpu, forcing->is_virtualised ? louver_end_virtual_spec_ctrl(vcpu) : forcing->own);
	if (forcing->intercepts) {
		louver_intercept_spec_ctrl(vcpu, forcing->intercepts, false);
		note_exit(vcpu, forcing);
	}
}
