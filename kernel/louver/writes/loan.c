// SPDX-License-Identifier: GPL-2.0-only
/*
 * A loan gives a vCPU that is being single-stepped (step.c) a right that the EPTs withhold: to
 * write a write-protected frame, to read another vCPU's root, or to run a user page in the kernel's EPT.
 *
 * All vCPUs share the EPTs, so the others wait in louver_serve() while a loan lasts. The
 * borrower may halt, or wait for one of them. So they wait only until the loan is due, and then
 * one of them ends it. The borrower just exits and borrows again.
 */
#include "writes.h"

#define LOAN_JIFFIES	2

/* Lends the vCPU LOUVER_LEND_* @rights to @gfn, unless another vCPU has a loan. */
void louver_lend(struct louver_vcpu *lv, gfn_t gfn, u8 rights)
{
	struct louver_vm *vm = lv->vm;
	struct louver_frame *frame;

	lockdep_assert_held(&vm->lock);
	/* This vCPU has been stopped for another's loan, and will wait before it tries again. */
	if (vm->borrower && vm->borrower != lv->vcpu)
		return;
	if (vm->lent_count == ARRAY_SIZE(vm->lent))
		louver_end_loan(vm);
	if (!vm->borrower) {
		WRITE_ONCE(vm->loan_due, jiffies + LOAN_JIFFIES);
		WRITE_ONCE(vm->borrower, lv->vcpu);
		louver_stop_vcpus(vm);
	}

	frame = louver_frame_get(vm, gfn);
	if (!frame->lent)
		vm->lent[vm->lent_count++] = gfn;
	frame->lent |= rights;
	louver_frame_update(vm, frame);
}

/* Returns the rights that the frame was lent with. */
static u8 take_back(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame = louver_frame_get(vm, gfn);
	u8 rights = frame->lent;

	frame->lent = 0;
	louver_frame_update(vm, frame);
	return rights;
}

static void end(struct louver_vm *vm, bool refresh)
{
	if (!vm->borrower)
		return;
	louver_stop_vcpus(vm);
	while (vm->lent_count) {
		gfn_t gfn = vm->lent[--vm->lent_count];

		if ((take_back(vm, gfn) & LOUVER_LEND_WRITE) && refresh)
			louver_refresh(vm, gfn);
	}
	WRITE_ONCE(vm->borrower, NULL);
	wake_up_all(&vm->wakeup);
}

/* Ends any loan, and derives again whatever rests on the frames that may have been written. */
void louver_end_loan(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	end(vm, true);
}

/*
 * Ends any loan and derives nothing, for a caller that is dropping all that rests on guest
 * memory.
 */
void louver_drop_loan(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	end(vm, false);
}

/*
 * Deals with another vCPU's loan, which may have begun since @vcpu left louver_serve(). Ends
 * the loan if it is due, and otherwise sends @vcpu back to wait.
 */
void louver_respect_loan(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	lockdep_assert_held(&vm->lock);
	if (!vm->borrower || vm->borrower == vcpu)
		return;
	if (time_before(jiffies, vm->loan_due))
		kvm_make_request(KVM_REQ_LOUVER, vcpu);
	else
		louver_end_loan(vm);
}
