// SPDX-License-Identifier: GPL-2.0-only
/*
 * Carries out a guest's writes to the frames that Louver has write-protected, and has whatever
 * was derived from them read again. Those are kernel code, and watched frames: page tables, the
 * IDT, and text that the gates rest on.
 */
#include "writes.h"

static bool is_special(struct louver_vm *vm, gfn_t gfn)
{
	bool special;

	read_lock(&vm->kvm->mmu_lock);
	special = xa_load(&vm->frames, gfn) || louver_is_granted(vm, gfn);
	read_unlock(&vm->kvm->mmu_lock);
	return special;
}

/*
 * Notes that KVM has written to @gfn for the vCPU, which no EPT sees. louver_take_writes()
 * follows it up before the next entry. The emulator calls this under vm->lock, so it must not
 * take that.
 */
void louver_written(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	if (!lv || lv->written_count > LOUVER_MAX_WRITTEN || !is_special(lv->vm, gfn))
		return;
	for (unsigned int i = 0; i < lv->written_count; i++)
		if (lv->written[i] == gfn)
			return;
	if (lv->written_count < LOUVER_MAX_WRITTEN)
		lv->written[lv->written_count] = gfn;
	lv->written_count++;
	kvm_make_request(KVM_REQ_LOUVER, vcpu);
}

/*
 * Follows up the writes that louver_written() noted. If too many came, any frame may have
 * changed.
 */
void louver_take_writes(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	if (lv->written_count > LOUVER_MAX_WRITTEN) {
		louver_suspect_all(lv->vm);
		louver_refresh(lv->vm, LOUVER_ANY_GFN);
	} else {
		for (unsigned int i = 0; i < lv->written_count; i++)
			louver_refresh(lv->vm, lv->written[i]);
	}
	lv->written_count = 0;
}

static bool runs_from(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	unsigned long rip = kvm_get_linear_rip(vcpu);
	struct louver_walk walk;

	return (louver_walk_current(vcpu, rip, &walk) && walk.gfn == gfn) ||
	       (louver_walk_current(vcpu, rip + LOUVER_MAX_INSN - 1, &walk) && walk.gfn == gfn);
}

/* Notes an exit for a page walk that had no flag to set. Returns whether the exit before was the same. */
static bool walks_in_vain(struct louver_vcpu *lv)
{
	bool again = lv->bare_walk + 1 == lv->trap_count && lv->bare_walk_rip == kvm_rip_read(lv->vcpu);

	lv->bare_walk = lv->trap_count;
	lv->bare_walk_rip = kvm_rip_read(lv->vcpu);
	return again;
}

/*
 * Handles an EPT violation by a write to @gfn, and returns as an exit handler does. No other
 * vCPU runs between the write and what follows from it. Takes vm->lock.
 *
 * If @is_hidden, the user view shows a table of ours in place of the frame. Single-stepping
 * would not reach the guest's own, so the write is emulated.
 */
int louver_handle_store(struct louver_vcpu *lv, gfn_t gfn, bool is_hidden)
{
	const unsigned long translated = EPT_VIOLATION_GVA_IS_VALID | EPT_VIOLATION_GVA_TRANSLATED;
	struct kvm_vcpu *vcpu = lv->vcpu;
	bool in_event = louver_exited_in_event(vcpu);
	bool by_walk = (vmx_get_exit_qual(vcpu) & translated) == EPT_VIOLATION_GVA_IS_VALID;
	bool by_kernel_code = !in_event && !louver_in_user_mode();
	struct louver_vm *vm = lv->vm;
	int r = LOUVER_RESUME;

	guard(mutex)(&vm->lock);
	/*
	 * A write to kernel code just takes away the right to run it. But code that writes to
	 * its own frame needs both rights at once.
	 */
	if (!(by_kernel_code && runs_from(vcpu, gfn)) && louver_revoke_frame(vm, gfn))
		return LOUVER_RESUME;
	louver_stop_vcpus(vm);
	/* The frame may be a root that was freed, and is ordinary memory now. */
	if (vm->tracker == LOUVER_TRACK_TARGETS)
		louver_tracker_refresh(vm, gfn);
	if (!is_special(vm, gfn))
		return LOUVER_RESUME;

	/*
	 * A page walk writes only to set a flag. But if this host is a VM, the KVM beneath it
	 * emulates some instructions, and asks to write each table that it walks for them. Such a
	 * walk finds no flag to set, and gets no further until the table is lent.
	 */
	if (by_walk && louver_set_accessed(vcpu, vmcs_readl(GUEST_LINEAR_ADDRESS), gfn)) {
		/* The instruction can run again. */
	} else if (by_walk && is_hidden && !walks_in_vain(lv)) {
		/* Another vCPU has set the flag first. The emulator may not know the instruction. */
	} else if (is_hidden && in_event) {
		kvm_make_request(KVM_REQ_TRIPLE_FAULT, vcpu);
	} else if (is_hidden) {
		r = louver_emulate(vcpu);
	} else if (by_walk || !by_kernel_code || !louver_try_emulating(vcpu, &r)) {
		louver_step_store(lv, gfn);
		return LOUVER_RESUME;
	}
	/* KVM does not report all that it writes: not what FXSAVE stores, for one. */
	louver_written(vcpu, gfn);
	louver_take_writes(lv);
	return r;
}
