// SPDX-License-Identifier: GPL-2.0-only
/*
 * The roots tracker, which fits any guest kernel, and costs no exit at a context switch.
 *
 * A root is a top-level page table of the guest. It becomes known when user mode is first about
 * to run on it. From then on it is watched for writes, and has a shadow (memory/shadows.c), which
 * a view of its own shows in its place (memory/rootviews.c). Every return to user mode looks for
 * that view, in an exit gate or at a VM entry, so none runs on a root without a shadow.
 *
 * Nothing tells us that a root has been freed. It is forgotten once it loses an entry, or once its
 * frame is written, or used by a process, while no vCPU is on it.
 */
#include "tracking.h"

/* These bound the memory that a guest can make us hold. Past them the oldest root is forgotten. */
#define MAX_KNOWN		1024
#define MAX_LINKED_TABLES	2048

/* Stops the vCPUs, and has each let go of its shadows before it enters the guest again. */
static void recall_shadows(struct louver_vm *vm)
{
	WRITE_ONCE(vm->shadow_generation, vm->shadow_generation + 1);
	louver_stop_vcpus(vm);
}

/*
 * A vCPU's skeleton has the user pages under one last entry, and gates cannot change those. So
 * only roots with the same last entry have views together, and a kernel that keeps changing it
 * is left to the cr3 tracker.
 */
static void set_last_entry(struct louver_vm *vm, u64 entry)
{
	if (entry == vm->last_entry)
		return;
	recall_shadows(vm);
	WRITE_ONCE(vm->last_entry, entry);
}

static void forget(struct louver_vm *vm, struct louver_known_root *known)
{
	struct louver_frame *frame = louver_frame_get(vm, known->root.gfn);

	recall_shadows(vm);
	frame->known = NULL;
	/* The frame stays watched no longer, unless for another reason. One update serves both. */
	frame->watches--;
	known->root.gfn = LOUVER_NO_GFN;
	louver_frame_update(vm, frame);
	louver_root_track(vm, &known->root, LOUVER_NO_GFN);

	/* The table under the last entry may be freed with the last root that links it. */
	frame = xa_load(&vm->frames, louver_linked_table(vm->last_entry));
	if (!frame || !frame->links)
		set_last_entry(vm, 0);

	list_del(&known->link);
	vm->known_count--;
	if (known->shadow)
		put_page(known->shadow);
	kfree(known);
	cond_resched();
}

static struct louver_known_root *learn(struct louver_vm *vm, gfn_t gfn, struct page *shadow)
{
	struct louver_known_root *known = kmalloc(sizeof(*known), LOUVER_GFP);

	louver_root_init(&known->root);
	known->root.is_known = true;
	known->shadow = shadow;
	louver_frame_get(vm, gfn)->known = known;
	louver_root_track(vm, &known->root, gfn);

	while (vm->known_count && (vm->known_count == MAX_KNOWN || vm->linked_tables > MAX_LINKED_TABLES))
		forget(vm, list_first_entry(&vm->known, struct louver_known_root, link));
	list_add_tail(&known->link, &vm->known);
	vm->known_count++;
	return known;
}

/* Tracks the new root at @gfn for the kernel, whose right to run its code lasts while a tracked root links that. */
void louver_know_root(struct louver_vm *vm, gfn_t gfn)
{
	lockdep_assert_held(&vm->lock);
	learn(vm, gfn, NULL);
}

/* Makes the root at @gfn fit for user mode, and returns its shadow. Or ends all shadowing, and returns NULL. */
struct page *louver_shadow_root(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_known_root *known = louver_find_known(vm, gfn);
	bool is_new = !known || !known->shadow;

	lockdep_assert_held(&vm->lock);
	/* No vCPU is in user mode on a root that has had no shadow, so none sees it empty. */
	if (!known)
		known = learn(vm, gfn, alloc_page(LOUVER_GFP));
	else if (is_new)
		known->shadow = alloc_page(LOUVER_GFP);
	if (is_new) {
		louver_frame_update(vm, louver_frame_get(vm, gfn));
		louver_fill_shadow(vm, known);
	}

	if (vm->last_entry && vm->last_entry != known->root.last_entry)
		WRITE_ONCE(vm->last_entry_changes, vm->last_entry_changes + 1);
	if (!louver_shadows_roots(vm)) {
		louver_rebuild_windows(vm);
		louver_forget_roots(vm);
		return NULL;
	}
	set_last_entry(vm, known->root.last_entry);
	return known->shadow;
}

void louver_forget_roots(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	while (vm->known_count)
		forget(vm, list_first_entry(&vm->known, struct louver_known_root, link));
}

/* A vCPU that waits to be started keeps the last root that it was seen on, which may be long gone. */
static bool is_on_root(struct louver_vcpu *lv, gfn_t gfn)
{
	int state = louver_mp_state(lv->vcpu);

	return READ_ONCE(lv->running_root) == gfn &&
	       (state == KVM_MP_STATE_RUNNABLE || state == KVM_MP_STATE_HALTED);
}

static bool is_loaded(struct louver_vm *vm, gfn_t gfn)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu) && is_on_root(to_louver_vcpu(vcpu), gfn))
			return true;
	return false;
}

/*
 * Follows a process's use of @gfn, which is not its own root. Returns whether that is a root in
 * use, which must stay known.
 */
bool louver_keeps_root(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_known_root *known = louver_find_known(vm, gfn);

	lockdep_assert_held(&vm->lock);
	if (!known)
		return false;
	louver_stop_vcpus(vm);
	if (is_loaded(vm, gfn))
		return true;
	forget(vm, known);
	return false;
}

static void reread(struct louver_vm *vm, struct louver_known_root *known)
{
	u64 last_entry = known->root.last_entry;

	louver_root_track(vm, &known->root, known->root.gfn);
	if (known->root.last_entry != last_entry || vm->linked_tables > MAX_LINKED_TABLES ||
	    (known->shadow && !louver_fill_shadow(vm, known)))
		forget(vm, known);
	cond_resched();
}

/* Follows a write to @gfn, or to LOUVER_ANY_GFN. The vCPUs are stopped. */
void louver_known_refresh(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_known_root *known, *next;

	lockdep_assert_held(&vm->lock);
	if (gfn == LOUVER_ANY_GFN) {
		list_for_each_entry_safe(known, next, &vm->known, link)
			reread(vm, known);
		return;
	}
	known = louver_find_known(vm, gfn);
	if (known && is_loaded(vm, gfn))
		reread(vm, known);
	else if (known)
		forget(vm, known);
}
