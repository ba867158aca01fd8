// SPDX-License-Identifier: GPL-2.0-only
/* Carries out a guest's writes to watched frames and to kernel code, and follows them up. */
#include "writes.h"

static bool is_special(struct louver_vm *vm, gfn_t gfn)
{
	bool special;

	read_lock(&vm->kvm->mmu_lock);
	special = xa_load(&vm->frames, gfn) || louver_is_granted(vm, gfn);
	read_unlock(&vm->kvm->mmu_lock);
	return special;
}

/* KVM has written to @gfn for the vCPU, which no EPT sees. This may be called under vm->lock. */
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

/* Under vm->lock. */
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

/*
 * Handles an EPT violation by a write to @gfn. No other vCPU runs between the write and
 * what follows from it. If @is_hidden, the view shows a stand-in there, which no loan lifts.
 */
int louver_handle_store(struct louver_vcpu *lv, gfn_t gfn, bool is_hidden)
{
	const unsigned long translated = EPT_VIOLATION_GVA_IS_VALID | EPT_VIOLATION_GVA_TRANSLATED;
	struct kvm_vcpu *vcpu = lv->vcpu;
	bool in_event = louver_exited_in_event(vcpu);
	bool by_kernel_code = !in_event && !louver_in_user_mode();
	struct louver_vm *vm = lv->vm;
	int r = LOUVER_RESUME;

	guard(mutex)(&vm->lock);
	/* Code that writes to itself needs both rights at once, so it cannot simply lose one. */
	if (!(by_kernel_code && runs_from(vcpu, gfn)) && louver_revoke_frame(vm, gfn))
		return LOUVER_RESUME;
	louver_stop_vcpus(vm);
	/* The frame may be a root that was freed, and is ordinary memory now. */
	if (vm->tracker == LOUVER_TRACK_TARGETS)
		louver_tracker_refresh(vm, gfn);
	if (!is_special(vm, gfn))
		return LOUVER_RESUME;

	if ((vmx_get_exit_qual(vcpu) & translated) == EPT_VIOLATION_GVA_IS_VALID) {
		louver_set_accessed(vcpu, vmcs_readl(GUEST_LINEAR_ADDRESS), gfn);
	} else if (is_hidden && in_event) {
		kvm_make_request(KVM_REQ_TRIPLE_FAULT, vcpu);
	} else if (is_hidden) {
		r = louver_emulate(vcpu);
	} else if (!by_kernel_code || !louver_try_emulating(vcpu, &r)) {
		louver_step_store(lv, gfn);
		return LOUVER_RESUME;
	}
	/* KVM does not report all that it writes: not what FXSAVE stores, for one. */
	louver_written(vcpu, gfn);
	louver_take_writes(lv);
	return r;
}
