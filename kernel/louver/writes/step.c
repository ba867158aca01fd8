// SPDX-License-Identifier: GPL-2.0-only
/*
 * A step has the processor itself run an instruction that Louver made exit, and exit again
 * straight after it, by the monitor trap flag. Emulation would not always do: KVM's emulator
 * knows only some instructions, and neither watchpoints nor alignment checks.
 *
 * A step lifts only the restriction that caused the exit. Rights to frames are lent for it by
 * loan.c. It never gives user mode the kernel's EPT, since the processor speculates past the
 * one instruction.
 */
#include "writes.h"

/* Enough for a string instruction to fill a page. A longer one exits, and starts a new step. */
#define MAX_STEPS	PAGE_SIZE

#define PENDING_BREAKPOINT	BIT(12)	/* in GUEST_PENDING_DBG_EXCEPTIONS */

/*
 * Begins a step, unless one is under way. An instruction may need several things lifted, one
 * exit after another, and each then adds to the same step.
 */
static void start(struct louver_vcpu *lv, int cause, unsigned int steps, unsigned long rip_mask)
{
	if (lv->step.left)
		return;
	lv->step = (struct louver_step){
		.left = steps,
		.cause = cause,
		.user = vmx_get_cpl(lv->vcpu) == 3,
		.rip = kvm_rip_read(lv->vcpu),
		.rip_mask = rip_mask,
	};
}

/* Steps one instruction, and counts the exit after it as @cause. */
void louver_step(struct louver_vcpu *lv, int cause)
{
	start(lv, cause, 1, ULONG_MAX);
}

/* Steps an instruction that reads or loads GDTR, IDTR, LDTR or TR, without its exit. */
void louver_step_descriptor_access(struct louver_vcpu *lv)
{
	louver_step(lv, LOUVER_EXIT_DESCRIPTOR);
	lv->step.reaches_descriptors = true;
	/* A breakpoint on the instruction has been taken already, but the exit cleared RF. */
	vmx_set_rflags(lv->vcpu, vmx_get_rflags(lv->vcpu) | X86_EFLAGS_RF);
}

/* Lets ring 0 run a page that a process could run too, for as long as RIP stays in that page. */
void louver_step_user_page(struct louver_vcpu *lv, gfn_t gfn)
{
	lockdep_assert_held(&lv->vm->lock);
	start(lv, LOUVER_EXIT_EXECUTE, MAX_STEPS, PAGE_MASK);
	if (!louver_mbec) {
		louver_lend(lv, gfn, LOUVER_LEND_FETCH);
	} else {
		lv->step.runs_user_pages = true;
		lv->window.stale = true;
	}
}

/* Lets one instruction, or one event's delivery, write to a read-only frame. */
void louver_step_store(struct louver_vcpu *lv, gfn_t gfn)
{
	lockdep_assert_held(&lv->vm->lock);
	start(lv, LOUVER_EXIT_WRITE, MAX_STEPS, ULONG_MAX);
	louver_lend(lv, gfn, LOUVER_LEND_WRITE);
}

/* Lets one instruction of a process reach a root that is not its own, and that its EPT lacks. */
void louver_step_load(struct louver_vcpu *lv, gfn_t gfn)
{
	lockdep_assert_held(&lv->vm->lock);
	start(lv, LOUVER_EXIT_READ, MAX_STEPS, ULONG_MAX);
	louver_lend(lv, gfn, LOUVER_LEND_READ);
}

/* Ends the vCPU's step, if any, and takes back what was lifted or lent for it. */
void louver_end_step(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	if (lv->step.runs_user_pages)
		lv->window.stale = true;
	lv->step = (struct louver_step){};
	if (READ_ONCE(lv->vm->borrower) == lv->vcpu)
		louver_end_loan(lv->vm);
}

/*
 * Ends the step if the vCPU has moved on, by the processor or by KVM's own emulation. Takes
 * vm->lock to do so.
 */
void louver_check_step(struct louver_vcpu *lv)
{
	const struct louver_step *step = &lv->step;

	if (step->left && step->user == (vmx_get_cpl(lv->vcpu) == 3) &&
	    !((kvm_rip_read(lv->vcpu) ^ step->rip) & step->rip_mask))
		return;

	guard(mutex)(&lv->vm->lock);
	louver_end_step(lv);
}

/*
 * Queues the stepped instruction's own debug traps. The exit comes before them, and the VMCS
 * holds them as pending. An entry that injects an interrupt would drop them, so they become
 * KVM's to inject.
 */
static void queue_debug_traps(struct kvm_vcpu *vcpu)
{
	unsigned long pending = vmcs_readl(GUEST_PENDING_DBG_EXCEPTIONS);

	if (!(pending & (DR6_BS | PENDING_BREAKPOINT)) || vcpu->guest_debug ||
	    (vmx_get_interrupt_shadow(vcpu) & KVM_X86_SHADOW_INT_MOV_SS))
		return;
	vmcs_writel(GUEST_PENDING_DBG_EXCEPTIONS, 0);
	kvm_queue_exception_p(vcpu, DB_VECTOR, pending & ~PENDING_BREAKPOINT);
}

/* Handles the exit of the monitor trap flag. */
void louver_stepped(struct louver_vcpu *lv)
{
	struct louver_step *step = &lv->step;

	queue_debug_traps(lv->vcpu);
	/* Map the LDT again: one process's LDT may have the address and size of another's. */
	if (step->reaches_descriptors && !step->user && lv->layout.ldt.size)
		lv->must_rebuild = true;
	if (step->reaches_descriptors && lv->in_kernel != louver_runs_high_kernel(lv->vcpu))
		kvm_make_request(KVM_REQ_LOUVER, lv->vcpu);

	step->reaches_descriptors = false;
	step->left -= !!step->left;
	louver_check_step(lv);
}
