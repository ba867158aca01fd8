// SPDX-License-Identifier: GPL-2.0-only
/*
 * A root view is the EPT in which user mode runs on one root (a top-level page table). It differs
 * from the vCPU's user view in one page: it shows that root's shadow (shadows.c), where the user
 * view has nothing.
 *
 * One EPT cannot show all shadows. It does not tell a page walk from a read, and a kernel can free
 * a root, have a device fill the frame, and give that to a process, all unseen. The process would
 * read the shadow. As it is, it finds the frame absent and exits. So does one that takes another
 * root's view by VMFUNC, at its first page walk.
 *
 * A vCPU makes a view when it first returns to user mode on a root, and drops them all whenever
 * its window (window.c) is stale. Only its own thread touches them.
 */
#include "ept.h"

static_assert(LOUVER_VIEWS + LOUVER_ROOT_VIEWS <= VMFUNC_EPTP_ENTRIES);

static struct louver_root_view *new_view(void)
{
	struct louver_root_view *view = kmalloc(sizeof(*view), LOUVER_GFP);

	for (int level = PG_LEVEL_4K; level <= louver_most_ept_levels(); level++)
		view->tree.tables[level] = (u64 *)__get_free_page(LOUVER_GFP);
	return view;
}

static void withdraw_offer(struct louver_root_views *roots)
{
	if (roots->offered_shadow)
		put_page(roots->offered_shadow);
	roots->offered_shadow = NULL;
}

void louver_root_views_free(struct louver_root_views *roots)
{
	withdraw_offer(roots);
	for (int i = 0; i < LOUVER_ROOT_VIEWS && roots->views[i]; i++) {
		for (int level = PG_LEVEL_4K; level <= louver_most_ept_levels(); level++)
			free_page((unsigned long)roots->views[i]->tree.tables[level]);
		kfree(roots->views[i]);
	}
}

/* Takes the views out of the reach of VMFUNC. What a TLB has of one is flushed before its tables serve again. */
void louver_drop_root_views(struct louver_window *window)
{
	struct louver_root_views *roots = &window->roots;

	memset64(window->eptp_list + LOUVER_VIEWS, 0, roots->count);
	while (roots->count)
		louver_unlist_set(roots, roots->views[--roots->count]->root);
}

/* Lets go of all shadows, since the VM has freed one, or no longer finds all their roots fit. */
void louver_leave_shadows(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	louver_drop_root_views(&lv->window);
	withdraw_offer(&lv->window.roots);
	lv->window.roots.generation = lv->vm->shadow_generation;
}

/* Gets ready to make a view for the root at @gfn. That happens with interrupts off, so the memory is found here. */
void louver_offer_shadow(struct louver_vcpu *lv, gfn_t gfn, struct page *shadow)
{
	struct louver_root_views *roots = &lv->window.roots;

	lockdep_assert_held(&lv->vm->lock);
	if (roots->count == LOUVER_ROOT_VIEWS)
		louver_drop_root_views(&lv->window);
	if (!roots->views[roots->count])
		roots->views[roots->count] = new_view();
	withdraw_offer(roots);
	get_page(shadow);
	roots->offered_shadow = shadow;
	roots->offered_root = gfn;
}

static u64 *user_view_root(struct louver_vcpu *lv)
{
	return lv->window.trees[LOUVER_USER_VIEW].tables[louver_ept_levels(lv->vcpu)];
}

/* An offer has room for one view. It needs a second only once the first has been dropped, with all others. */
static u64 make_offered_view(struct louver_vcpu *lv)
{
	struct louver_root_views *roots = &lv->window.roots;
	unsigned int index = LOUVER_VIEWS + roots->count;
	struct louver_root_view *view = roots->views[roots->count++];
	u64 *leaves = view->tree.tables[PG_LEVEL_4K];
	gpa_t gpa = gfn_to_gpa(roots->offered_root);
	u64 eptp = eptp_of(lv, &view->tree);

	copy_entries(leaves, copy_path(lv, &view->tree, user_view_root(lv), gpa), 0, PTRS_PER_PTE);
	leaves[louver_index(gpa, PG_LEVEL_4K)] = page_to_phys(roots->offered_shadow) | EPT_READ_ONLY;
	ept_sync_context(eptp);

	view->root = roots->offered_root;
	lv->window.eptp_list[index] = eptp;
	louver_list(roots, view->root, index);
	return eptp;
}

/*
 * The EPT for user mode on the vCPU's present root. Making a view follows the window's copies into
 * KVM's tables. So the caller has just mirrored them under mmu_lock, or is about to enter the
 * guest: with interrupts off, and no flush pending, KVM can free none of them.
 */
u64 louver_user_eptp(struct louver_vcpu *lv)
{
	struct louver_root_views *roots = &lv->window.roots;
	const struct louver_listed *listed;
	gfn_t gfn;

	lockdep_assert_in_rcu_reader();
	if (!roots->offered_shadow)
		return lv->window.eptp_list[LOUVER_USER_VIEW];
	gfn = louver_current_root(lv->vcpu);
	listed = louver_find_listed(roots, gfn);
	if (listed)
		return lv->window.eptp_list[listed->view];
	return louver_is_offered(lv, gfn) ? make_offered_view(lv) : lv->window.eptp_list[LOUVER_USER_VIEW];
}

/* Copies the user view's entry for @gpa into the present root's view. Any other view gets it at its own fault. */
void louver_root_view_mirror_missed(struct louver_vcpu *lv, gpa_t gpa)
{
	struct louver_root_views *roots = &lv->window.roots;
	const struct louver_listed *listed =
		roots->count ? louver_find_listed(roots, louver_current_root(lv->vcpu)) : NULL;
	gpa_t root;

	lockdep_assert_in_rcu_reader();
	if (!listed)
		return;
	root = gfn_to_gpa(listed->root);
	if (gpa_to_gfn(gpa) != listed->root)
		copy_parting_entry(lv, &roots->views[listed->view - LOUVER_VIEWS]->tree, user_view_root(lv), gpa, root);
}
