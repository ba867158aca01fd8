// SPDX-License-Identifier: GPL-2.0-only
/*
 * Chooses the roots to track: the guest's top-level page tables whose kernel half roots.c hides
 * from user mode. There are four ways, called trackers. The reference is the root from which
 * Linux copies the kernel half of all others.
 *
 * reference	Linux's reference table stands for every root. This costs no exit.
 * roots	Each root is tracked from its first use in user mode; see known.c.
 * cr3		Each load of CR3 exits, and each vCPU tracks the root that it is on.
 * cr3-targets	Each vCPU tracks its last four roots, and loads those without an exit.
 *
 * While vm->reference is not trusted, the first works as the second does.
 *
 * With PAE, those two hide the kernel's one page directory, and vm->reference holds only that.
 * This assumes nothing: each entry to user mode checks the PDPTE, and no exit gate gets through
 * under another directory (gates/skeleton.c). A guest with several, or with two or five levels, has
 * its roots followed as by cr3.
 */
#include "tracking.h"

#define SEARCH_INTERVAL	(HZ / 4)

static inline bool has_reference(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->vm->trusted) && lv->layout.levels == READ_ONCE(lv->vm->reference.levels);
}

/*
 * The root's address in CR3 if its loads must exit, or else INVALID_GPA. A PAE root is not a
 * whole page.
 */
static inline u64 cr3_to_follow(struct louver_vcpu *lv)
{
	if ((has_reference(lv) || louver_has_shadow_root(lv)) && !READ_ONCE(lv->own_grants))
		return INVALID_GPA;
	return kvm_read_cr3(lv->vcpu) &
	       (lv->layout.levels == PT32E_ROOT_LEVEL ? GENMASK(31, 5) : LOUVER_ADDRESS_MASK);
}

/* What tells one root from another, as far as the reference goes. */
static inline gfn_t kernel_half(struct louver_vcpu *lv)
{
	return lv->layout.levels == PT32E_ROOT_LEVEL ? louver_last_directory(lv->vcpu) :
						       louver_current_root(lv->vcpu);
}

/* Whether user mode is on a new root, which must be compared with the trusted reference. */
static inline bool must_check_root(struct louver_vcpu *lv)
{
	return has_reference(lv) && louver_in_user_mode() && kernel_half(lv) != lv->checked_root;
}

/* Whether user mode is about to run on a root whose shadow the vCPU is not ready to make a view for. */
static inline bool lacks_shadow(struct louver_vcpu *lv)
{
	return louver_has_shadow_root(lv) && (louver_in_user_mode() || lv->is_inspected) &&
	       !louver_is_offered(lv, louver_current_root(lv->vcpu));
}

/* Whether the present root has a view that will last until the entry. An ioctl makes its own. */
static inline bool has_root_view(struct louver_vcpu *lv)
{
	return !lv->window.stale && !lv->is_inspected &&
	       louver_find_listed(&lv->window.roots, louver_current_root(lv->vcpu));
}

static inline bool has_old_shadows(struct louver_vcpu *lv)
{
	return lv->window.roots.generation != READ_ONCE(lv->vm->shadow_generation);
}

/* Whether louver_follow() has work to do. Needs no lock. */
bool louver_must_follow(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->must_follow) || lv->followed_cr3 != cr3_to_follow(lv) ||
	       must_check_root(lv) || has_old_shadows(lv) || (lacks_shadow(lv) && !has_root_view(lv));
}

static inline bool may_search(struct louver_vm *vm, unsigned int levels)
{
	return louver_shadows_roots(vm) && !READ_ONCE(vm->disproved) &&
	       (levels == PT32E_ROOT_LEVEL || READ_ONCE(vm->tracker) == LOUVER_TRACK_REFERENCE);
}

/*
 * Whether it is time to look for the reference again. A search fails while the kernel is on a
 * root of its own, so it is repeated from user mode.
 */
bool louver_search_is_due(struct louver_vcpu *lv)
{
	struct louver_vm *vm = lv->vm;

	return may_search(vm, lv->layout.levels) && time_after_eq(jiffies, READ_ONCE(vm->next_search)) &&
	       louver_in_user_mode();
}

/* Gates differ by whether the reference is trusted, and each vCPU sees to that as it rebuilds. */
static void set_trust(struct louver_vm *vm, bool trusted)
{
	louver_rebuild_windows(vm);
	WRITE_ONCE(vm->trusted, trusted);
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

static bool reference_covers(struct louver_vcpu *lv)
{
	const struct louver_root *reference = &lv->vm->reference;

	if (lv->layout.levels == PT32E_ROOT_LEVEL)
		return lv->kernel_base == LOUVER_PAE_BASE && kernel_half(lv) == reference->tables[0];
	return louver_root_covers(lv->vm->kvm, reference, kernel_half(lv));
}

/* Ends the trust in the reference, for this kernel's life, if user mode is on a root that links more. */
static void check_root(struct louver_vcpu *lv)
{
	struct louver_vm *vm = lv->vm;

	if (reference_covers(lv)) {
		lv->checked_root = kernel_half(lv);
		vm->confirmed = true;
		return;
	}
	/* A PAE kernel may boot on another directory than it keeps, so that one proves nothing. */
	if (vm->confirmed || lv->layout.levels != PT32E_ROOT_LEVEL) {
		WRITE_ONCE(vm->disproved, true);
		louver_note(vm, LOUVER_EVENT_REFERENCE_LOST);
	}
	/* A directory that is a process's own will be freed, and so must not stay hidden. */
	if (lv->layout.levels == PT32E_ROOT_LEVEL)
		louver_tracker_stop(vm);
	else
		set_trust(vm, false);
}

/* Gives the root a shadow if user mode needs one. That may make the VM forget others, so theirs go afterwards. */
static void follow_shadow(struct louver_vcpu *lv, gfn_t gfn)
{
	struct page *shadow;

	if (has_old_shadows(lv) || !louver_has_shadow_root(lv))
		louver_leave_shadows(lv);
	shadow = lacks_shadow(lv) ? louver_shadow_root(lv->vm, gfn) : NULL;
	if (has_old_shadows(lv))
		louver_leave_shadows(lv);
	if (shadow)
		louver_offer_shadow(lv, gfn, shadow);
}

/* Makes sure that the vCPU's present root is hidden from user mode. With @afresh, a followed root is read again. */
void louver_follow(struct louver_vcpu *lv, bool afresh)
{
	gfn_t gfn = louver_current_root(lv->vcpu);
	bool is_pae = lv->layout.levels == PT32E_ROOT_LEVEL;

	lockdep_assert_held(&lv->vm->lock);
	if (afresh)
		lv->checked_root = LOUVER_ANY_GFN;
	if (must_check_root(lv))
		check_root(lv);
	follow_shadow(lv, gfn);
	if (lv->followed_cr3 != INVALID_GPA && lv->followed_cr3 != cr3_to_follow(lv))
		louver_revoke_own(lv);

	lv->followed_cr3 = cr3_to_follow(lv);
	WRITE_ONCE(lv->running_root, gfn);
	if (lv->followed_cr3 == INVALID_GPA || louver_has_shadow_root(lv) || (is_pae && has_reference(lv)))
		louver_unfollow(lv);
	else if (is_pae)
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

/* Hides the page directory of a PAE kernel that has the last GiB. Returns whether it has done so. */
static bool hide_directory(struct louver_vcpu *lv)
{
	gfn_t directory = louver_last_directory(lv->vcpu);
	struct louver_layout layout;

	louver_read_layout(lv->vcpu, &layout);
	if (louver_kernel_base(lv->vcpu, &layout) != LOUVER_PAE_BASE || directory == LOUVER_NO_GFN ||
	    !kvm_is_visible_gfn(lv->vm->kvm, directory))
		return false;
	louver_tracker_stop(lv->vm);
	louver_root_hide_directory(lv->vm, &lv->vm->reference, directory);
	return true;
}

static bool track_reference(struct louver_vcpu *lv)
{
	struct louver_vm *vm = lv->vm;
	gfn_t reference = louver_find_reference(lv->vcpu);

	if (reference == LOUVER_NO_GFN)
		return false;
	louver_root_track(vm, &vm->reference, reference);
	return !vm->reference.copied;
}

/* Looks, in the kernel that the vCPU runs, for a table that can stand for every root. */
void louver_tracker_start(struct louver_vcpu *lv)
{
	unsigned int levels = louver_levels(lv->vcpu);
	struct louver_vm *vm = lv->vm;

	lockdep_assert_held(&vm->lock);
	if (!may_search(vm, levels))
		return;
	WRITE_ONCE(vm->next_search, jiffies + SEARCH_INTERVAL);
	if (!(levels == PT32E_ROOT_LEVEL ? hide_directory(lv) : track_reference(lv)))
		return;
	vm->confirmed = false;
	lv->checked_root = LOUVER_ANY_GFN;
	set_trust(vm, true);
	louver_forget_roots(vm);
}

/* Stops trusting and tracking the reference. */
void louver_tracker_stop(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	set_trust(vm, false);
	louver_root_track(vm, &vm->reference, LOUVER_NO_GFN);
	WRITE_ONCE(vm->reference.levels, PT64_ROOT_4LEVEL);
}

/* The LOUVER_TRACK_* that the chosen tracker has come to for this kernel. */
u32 louver_tracker_at_work(struct louver_vm *vm)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	lockdep_assert_held(&vm->lock);
	if (vm->trusted && vm->reference.levels == PT64_ROOT_4LEVEL)
		return vm->tracker;
	if (vm->tracker != LOUVER_TRACK_REFERENCE && vm->tracker != LOUVER_TRACK_ROOTS)
		return vm->tracker;
	if (!vm->trusted && !louver_shadows_roots(vm))
		return LOUVER_TRACK_CR3;
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu) && to_louver_vcpu(vcpu)->roots[0]->copied)
			return LOUVER_TRACK_CR3;
	return LOUVER_TRACK_ROOTS;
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
	louver_known_refresh(vm, gfn);
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu))
			refresh_vcpu(to_louver_vcpu(vcpu), gfn);
}
