// SPDX-License-Identifier: GPL-2.0-only
/*
 * Derives again what rests on the guest's memory, once that has changed: which page tables are
 * hidden, which frames the kernel may run, the gates, and each vCPU's copy of the IDT.
 */
#include "writes.h"

static bool holds_an_idt(struct louver_vm *vm, gfn_t gfn)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	kvm_for_each_vcpu(i, vcpu, vm->kvm) {
		struct louver_vcpu *lv = to_louver_vcpu(vcpu);

		for (int page = 0; lv && page < LOUVER_IDT_PAGES; page++)
			if (lv->idt_frames[page] == gfn)
				return true;
	}
	return false;
}

static void refresh(struct louver_vm *vm, gfn_t gfn, bool same_kernel)
{
	louver_stop_vcpus(vm);
	louver_tracker_refresh(vm, gfn);
	louver_grants_refresh(vm, gfn);
	louver_gates_refresh(vm, gfn, same_kernel);
	if (gfn == LOUVER_ANY_GFN || holds_an_idt(vm, gfn))
		louver_rebuild_windows(vm);
}

/*
 * Stops the vCPUs, and derives again all that depends on @gfn, which has been written.
 * LOUVER_ANY_GFN means that any frame may have been, even by another kernel.
 */
void louver_refresh(struct louver_vm *vm, gfn_t gfn)
{
	lockdep_assert_held(&vm->lock);
	refresh(vm, gfn, gfn != LOUVER_ANY_GFN);
}

/* Derives everything again, for a caller which knows that the guest still runs the same kernel. */
void louver_refresh_all(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	refresh(vm, LOUVER_ANY_GFN, true);
}
