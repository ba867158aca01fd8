// SPDX-License-Identifier: GPL-2.0-only
/*
 * Keeps the window on a GiB of guest-physical addresses that the guest does not use.
 *
 * Memory comes with a memslot, which each vCPU notices before its next entry. A device's
 * registers have none, so those show only when the guest reaches for them (exits.c).
 */
#include "gates.h"

static bool has_memory_in(struct kvm *kvm, gpa_t window)
{
	int index = srcu_read_lock(&kvm->srcu);
	struct kvm_memslot_iter iter;
	bool found;

	kvm_memslot_iter_start(&iter, kvm_memslots(kvm), gpa_to_gfn(window));
	found = kvm_memslot_iter_is_valid(&iter, gpa_to_gfn(window + LOUVER_WINDOW_SIZE));
	srcu_read_unlock(&kvm->srcu, index);
	return found;
}

/*
 * The next GiB without memory below @taken, going round at the bottom, or zero. Firmware
 * puts RAM at the bottom of the address space and devices in its top eighth, so a first
 * search starts at three quarters. The first 4 GiB are full of devices.
 */
gpa_t louver_find_window(struct kvm *kvm, gpa_t taken)
{
	gpa_t limit = BIT_ULL(min_t(int, kvm_host.maxphyaddr, 48));
	gpa_t base = taken ?: limit / 4 * 3;

	for (gpa_t left = limit - SZ_4G; left; left -= LOUVER_WINDOW_SIZE) {
		base = (base > SZ_4G ? base : limit) - LOUVER_WINDOW_SIZE;
		if (base != taken && !has_memory_in(kvm, base))
			return base;
		cond_resched();
	}
	return 0;
}

static u64 slots_generation(struct kvm *kvm)
{
	int index = srcu_read_lock(&kvm->srcu);
	u64 generation = kvm_memslots(kvm)->generation;

	srcu_read_unlock(&kvm->srcu, index);
	return generation;
}

/* Without any room the vCPUs lose their views, and a required guest is held. */
void louver_move_window(struct louver_vm *vm)
{
	gpa_t window = louver_find_window(vm->kvm, vm->window);

	vm->slots_searched = slots_generation(vm->kvm) + 1;
	if (window == vm->window)
		return;
	WRITE_ONCE(vm->window, window);
	if (!vm->protected)
		return;

	louver_note(vm, LOUVER_EVENT_WINDOW_MOVED);
	louver_rebuild_windows(vm);
	louver_stand_ins_refill(vm);
	if (window)
		louver_gates_refresh(vm, LOUVER_ANY_GFN, true);
	else
		louver_forget(vm);
}

/*
 * Moves the window if memory has come where it is. A VM without one gets another search only once
 * its memslots have changed: the same search would find the GiB that a device has just claimed.
 */
void louver_place_window(struct louver_vm *vm)
{
	if (vm->window ? has_memory_in(vm->kvm, vm->window) :
			 vm->slots_searched != slots_generation(vm->kvm) + 1)
		louver_move_window(vm);
}
