// SPDX-License-Identifier: GPL-2.0-only
/*
 * Chooses the roots to track: the guest's top-level page tables whose kernel half roots.c hides
 * from user mode. There are three ways, called trackers. The reference is the root from which
 * Linux copies the kernel half of all others.
 *
 * reference	Linux's reference table stands for every root. This costs no exit.
 * cr3		Each load of CR3 exits, and each vCPU tracks the root that it is on.
 * cr3-targets	Each vCPU tracks its last four roots, and loads those without an exit.
 *
 * While vm->reference is not trusted, the first works as cr3 does.
 */
#include "tracking.h"

#define SEARCH_INTERVAL	(HZ / 4)

/*
 * The root's address in CR3 if the vCPU must track its own root, or INVALID_GPA if the
 * reference is enough. A PAE root is not a whole page.
 */
static inline u64 cr3_to_follow(struct louver_vcpu *lv)
{
	if (READ_ONCE(lv->vm->trusted) && !READ_ONCE(lv->own_grants) &&
	    lv->layout.levels == PT64_ROOT_4LEVEL)
		return INVALID_GPA;
	return kvm_read_cr3(lv->vcpu) &
	       (lv->layout.levels == PT32E_ROOT_LEVEL ? GENMASK(31, 5) : LOUVER_ADDRESS_MASK);
}

/* Whether user mode is on a new root, which must be compared with the trusted reference. */
static inline bool must_check_root(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->vm->trusted) && louver_in_user_mode() &&
	       louver_current_root(lv->vcpu) != lv->checked_root;
}

/* Whether louver_follow() has work to do. Needs no lock. */
bool louver_must_follow(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->must_follow) || lv->followed_cr3 != cr3_to_follow(lv) ||
	       must_check_root(lv);
}

/*
 * Whether it is time to look for the reference again. A search fails while the kernel is on a
 * root of its own, so it is repeated from user mode.
 */
bool louver_search_is_due(struct louver_vcpu *lv)
{
	struct louver_vm *vm = lv->vm;

	return !READ_ONCE(vm->trusted) && time_after_eq(jiffies, READ_ONCE(vm->next_search)) &&
	       READ_ONCE(vm->tracker) == LOUVER_TRACK_REFERENCE && !READ_ONCE(vm->disproved) &&
	       louver_in_user_mode();
}

static void distrust(struct louver_vm *vm)
{
	louver_stop_vcpus(vm);
	WRITE_ONCE(vm->trusted, false);
}

static void drop_root(struct louver_vm *vm, struct louver_root *root)
{
	if (root->gfn != LOUVER_NO_GFN || root->copied)
		louver_root_track(vm, root, LOUVER_NO_GFN);
}

/* Stops tracking the vCPU's own roots. */
void louver_unfollow(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	for (int i = 0; i < LOUVER_TARGETS; i++)
		drop_root(lv->vm, lv->roots[i]);
	WRITE_ONCE(lv->must_follow, true);
}

/* Brings the root at @gfn to the front of lv->roots. If it is new, it replaces the last. */
static void follow_table(struct louver_vcpu *lv, gfn_t gfn, bool afresh)
{
	int last = lv->vm->tracker == LOUVER_TRACK_TARGETS ? LOUVER_TARGETS - 1 : 0;
	struct louver_root *root;
	int i = 0;

	while (i < last && lv->roots[i]->gfn != gfn)
		i++;
	for (; i; i--)
		swap(lv->roots[i], lv->roots[i - 1]);

	root = lv->roots[0];
	root->levels = lv->layout.levels;
	if (afresh || root->gfn != gfn)
		louver_root_track(lv->vm, root, gfn);
	if (gpa_to_gfn(lv->cr3_operand & LOUVER_ADDRESS_MASK) == gfn)
		root->operand = lv->cr3_operand;
}

/*
 * Tracks the vCPU's present root, unless the reference stands for it. Ends the trust in the
 * reference if user mode is on a root that links more. With @afresh, a known root is read
 * again.
 */
void louver_follow(struct louver_vcpu *lv, bool afresh)
{
	gfn_t gfn = louver_current_root(lv->vcpu);
	struct louver_vm *vm = lv->vm;

	lockdep_assert_held(&vm->lock);
	if (afresh)
		lv->checked_root = LOUVER_NO_GFN;
	if (must_check_root(lv)) {
		WRITE_ONCE(vm->disproved, !louver_root_covers(vm->kvm, &vm->reference, gfn));
		if (vm->disproved) {
			louver_note(vm, LOUVER_EVENT_REFERENCE_LOST);
			distrust(vm);
		}
		lv->checked_root = gfn;
	}
	if (lv->followed_cr3 != INVALID_GPA && lv->followed_cr3 != cr3_to_follow(lv))
		louver_revoke_own(lv);

	lv->followed_cr3 = cr3_to_follow(lv);
	WRITE_ONCE(lv->running_root, gfn);
	if (lv->followed_cr3 == INVALID_GPA)
		louver_unfollow(lv);
	else if (lv->layout.levels == PT32E_ROOT_LEVEL)
		louver_root_track_pae(lv);
	else
		follow_table(lv, gfn, afresh);
	WRITE_ONCE(lv->must_follow, false);
}

/*
 * Sets CR3-load exiting and the CR3-target values, or clears them if not @ours. This needs no
 * lock: whoever changes what it reads stops the vCPU first, and so it runs again before the
 * entry.
 */
void louver_set_cr3_controls(struct louver_vcpu *lv, bool ours)
{
	unsigned int targets = 0, room = 0;

	if (ours && lv->followed_cr3 != INVALID_GPA)
		louver_set_primary_control(lv->vcpu, CPU_BASED_CR3_LOAD_EXITING);
	else
		louver_clear_primary_control(lv->vcpu, CPU_BASED_CR3_LOAD_EXITING);

	/* The vCPU's own rights to execute, or its copy of the root, are good for one root only. */
	if (ours && READ_ONCE(lv->vm->tracker) == LOUVER_TRACK_TARGETS &&
	    !READ_ONCE(lv->own_grants) && !lv->root_copy)
		room = min(LOUVER_TARGETS, louver_host_cr3_targets());
	for (unsigned int i = 0; i < room; i++) {
		u64 operand = READ_ONCE(lv->roots[i]->operand);

		if (operand && !READ_ONCE(lv->roots[i]->copied))
			__vmcs_writel(CR3_TARGET_VALUE0 + 2 * targets++, operand);
	}
	if (targets != lv->targets)
		vmcs_write32(CR3_TARGET_COUNT, targets);
	lv->targets = targets;
}

/* Looks, in the kernel that the vCPU runs, for a table that can stand for every root. */
void louver_tracker_start(struct louver_vcpu *lv)
{
	struct louver_vm *vm = lv->vm;
	gfn_t reference;

	lockdep_assert_held(&vm->lock);
	if (vm->trusted || vm->tracker != LOUVER_TRACK_REFERENCE || vm->disproved)
		return;
	WRITE_ONCE(vm->next_search, jiffies + SEARCH_INTERVAL);
	reference = louver_find_reference(lv->vcpu);
	if (reference == LOUVER_NO_GFN)
		return;
	louver_root_track(vm, &vm->reference, reference);
	WRITE_ONCE(vm->trusted, !vm->reference.copied);
}

/* Stops trusting and tracking the reference, so that each vCPU follows its own root. */
void louver_tracker_stop(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	distrust(vm);
	louver_root_track(vm, &vm->reference, LOUVER_NO_GFN);
}

static void refresh_reference(struct louver_vm *vm, gfn_t written)
{
	struct louver_root *reference = &vm->reference;

	if (reference->gfn == LOUVER_NO_GFN || (written != LOUVER_ANY_GFN && written != reference->gfn))
		return;

	/* Another kernel may have overwritten it. */
	if (louver_is_reference(vm->kvm, reference->gfn, reference->tables[LOUVER_KERNEL_SLOTS - 1])) {
		louver_root_track(vm, reference, reference->gfn);
		if (!reference->copied)
			return;
	}
	louver_tracker_stop(vm);
}

/* A root that is written while the vCPU is on another may have been freed, so it is let go. */
static void refresh_vcpu(struct louver_vcpu *lv, gfn_t written)
{
	for (int i = 0; i < LOUVER_TARGETS; i++) {
		struct louver_root *root = lv->roots[i];

		if (root->gfn == LOUVER_NO_GFN || (written != LOUVER_ANY_GFN && written != root->gfn))
			continue;
		louver_root_track(lv->vm, root,
				  root->gfn == READ_ONCE(lv->running_root) ? root->gfn : LOUVER_NO_GFN);
		WRITE_ONCE(lv->must_follow, true);
	}
}

/* Rereads each tracked root that lies at @gfn, or all for LOUVER_ANY_GFN. The vCPUs are stopped. */
void louver_tracker_refresh(struct louver_vm *vm, gfn_t gfn)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	lockdep_assert_held(&vm->lock);
	refresh_reference(vm, gfn);
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu))
			refresh_vcpu(to_louver_vcpu(vcpu), gfn);
}
