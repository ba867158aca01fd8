// SPDX-License-Identifier: GPL-2.0-only
/*
 * Drops what Louver has derived from a guest's memory, when the grounds for it have gone:
 * the kernel has ended, protection has, or the memslots have changed.
 */
#include "life.h"

/*
 * Gives up the vCPU's roots, its own rights to execute, and its watch on the IDT. Any thread
 * may call this.
 */
void louver_vcpu_release(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	louver_revoke_own(lv);
	louver_unfollow(lv);
	louver_unwatch_idt(lv);
}

/* Drops all knowledge of the guest's kernel. If still protected, the vCPUs learn it anew. */
void louver_forget(struct louver_vm *vm)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	lockdep_assert_held(&vm->lock);
	louver_rebuild_windows(vm);
	louver_drop_loan(vm);
	louver_gates_suspend(vm);
	louver_revoke_all(vm);
	louver_forget_suspects(vm);
	louver_tracker_stop(vm);
	louver_forget_roots(vm);
	vm->disproved = false;
	vm->last_entry_changes = 0;
	WRITE_ONCE(vm->next_search, jiffies);
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu))
			louver_vcpu_release(to_louver_vcpu(vcpu));
	WARN_ON_ONCE(!xa_empty(&vm->frames) || !xa_empty(&vm->granted));
	scoped_guard(write_lock, &vm->kvm->mmu_lock)
		bitmap_zero(vm->split_gibs, LOUVER_GIBS);
}

/*
 * Updates vm->has_room, and forgets the kernel if a memslot has come onto Louver's addresses,
 * or left them.
 */
void louver_check_room(struct louver_vm *vm)
{
	bool has_room = louver_has_room(vm->kvm);

	lockdep_assert_held(&vm->lock);
	if (has_room == vm->has_room)
		return;
	WRITE_ONCE(vm->has_room, has_room);
	if (vm->protected)
		louver_forget(vm);
}

/*
 * Rereads every watched frame, since what we derived from them may be stale: a read failed, or
 * the memslots changed. Stops all vCPUs. Takes vm->lock.
 */
void louver_read_afresh(struct louver_vcpu *lv)
{
	struct louver_vm *vm = lv->vm;
	u64 generation;

	guard(mutex)(&vm->lock);
	generation = kvm_memslots(vm->kvm)->generation;
	if (!vm->protected || READ_ONCE(vm->slots_read) == generation)
		return;

	louver_stop_vcpus(vm);
	/*
	 * Store this only once the vCPUs are stopped, since they test it without the lock. The
	 * barrier puts it before the reads below, any of which may void it again.
	 */
	smp_store_mb(vm->slots_read, generation);
	louver_request_l1_flush(lv->vcpu);
	louver_check_room(vm);
	louver_refresh_all(vm);
	if (lv->ran_user)
		louver_tracker_start(lv);
}
