// SPDX-License-Identifier: GPL-2.0-only
/*
 * Each vCPU's own top of the two EPTs, the kernel view and the user view.
 *
 * The window (base/window.h) is a range of guest-physical addresses in which each vCPU sees
 * pages of its own, but KVM's EPT is shared. So the vCPU runs on private tables from the root
 * down to the window. All their other entries are copies of KVM's, which this file keeps up to
 * date. The window holds the gates' code and data, and the skeleton: the few kernel mappings
 * that user mode keeps.
 */
#include <linux/vmalloc.h>

#include "ept.h"

bool louver_is_zero_page(hpa_t hpa)
{
	return hpa == page_to_phys(ZERO_PAGE(0));
}

static void *new_page(void)
{
	return (void *)__get_free_page(LOUVER_GFP);
}

void louver_window_alloc(struct louver_window *window)
{
	for (int view = 0; view < LOUVER_VIEWS; view++)
		for (int level = PG_LEVEL_4K; level <= PT64_ROOT_MAX_LEVEL; level++)
			window->trees[view].tables[level] = new_page();
	window->eptp_list = new_page();
	window->scratch = new_page();
	window->private = new_page();
	louver_listing_alloc(&window->roots);
}

void louver_window_free(struct louver_window *window)
{
	for (int view = 0; view < LOUVER_VIEWS; view++)
		for (int level = PG_LEVEL_4K; level <= PT64_ROOT_MAX_LEVEL; level++)
			free_page((unsigned long)window->trees[view].tables[level]);
	for (int i = 0; i < LOUVER_POOL_PAGES; i++)
		free_page((unsigned long)window->pool[i]);
	free_page((unsigned long)window->eptp_list);
	free_page((unsigned long)window->scratch);
	free_page((unsigned long)window->private);
	louver_listing_free(&window->roots);
	louver_root_views_free(&window->roots);
}

/* The EPT entries of the window's pages, in order. */
static u64 *window_entries(struct louver_window *window, enum louver_view view)
{
	return window->trees[view].tables[PG_LEVEL_4K] + louver_index(LOUVER_WINDOW, PG_LEVEL_4K);
}

static void map_code(u64 *entries, const u8 *gate_code, u64 rights)
{
	for (int i = 0; i <= LOUVER_CODE_PAGES; i++)
		entries[i] = page_to_phys(vmalloc_to_page(gate_code + i * PAGE_SIZE)) |
			     (i < LOUVER_CODE_PAGES ? rights : EPT_READ_ONLY);
}

static void map_gates(struct louver_vcpu *lv, const u8 *gate_code, unsigned int user_offset)
{
	struct louver_window *window = &lv->window;
	u64 *kernel = window_entries(window, LOUVER_KERNEL_VIEW), *user = window_entries(window, LOUVER_USER_VIEW);

	map_code(kernel, gate_code, window->shows_code ? EPT_CODE | EPT_READ_ONLY : EPT_CODE);
	map_code(user + user_offset / PAGE_SIZE, gate_code, EPT_CODE);
	kernel[LOUVER_SCRATCH / PAGE_SIZE] = __pa(window->scratch) | EPT_DATA;
	user[LOUVER_SCRATCH / PAGE_SIZE] = __pa(window->scratch) | EPT_DATA;
	kernel[LOUVER_PRIVATE / PAGE_SIZE] = __pa(window->private) | EPT_DATA;
	for (int i = 0; i < LOUVER_LISTING_PAGES; i++)
		kernel[LOUVER_LISTING / PAGE_SIZE + i] = __pa(window->roots.listing[i]) | EPT_READ_ONLY;
}

/*
 * Empties the window's skeleton and directories, and maps @gate_code unless that is NULL. The
 * user view gets it at @user_offset.
 */
void louver_window_reset(struct louver_vcpu *lv, const u8 *gate_code, unsigned int user_offset)
{
	struct louver_window *window = &lv->window;

	for (int view = 0; view < LOUVER_VIEWS; view++)
		memset64(window_entries(window, view), 0, LOUVER_WINDOW_SIZE / PAGE_SIZE);
	if (gate_code)
		map_gates(lv, gate_code, user_offset);
	memset64(window_entries(window, LOUVER_USER_VIEW) + LOUVER_DIRECTORIES / PAGE_SIZE,
		 page_to_phys(ZERO_PAGE(0)) | EPT_READ_ONLY,
		 (LOUVER_WINDOW_SIZE - LOUVER_DIRECTORIES) / PAGE_SIZE);
	window->pool_used = 0;
	window->stale = true;
}

static void *take_page(struct louver_window *window)
{
	void **page;

	if (window->pool_used == LOUVER_POOL_PAGES)
		return NULL;
	page = &window->pool[window->pool_used++];
	if (*page)
		clear_page(*page);
	else
		*page = new_page();
	return *page;
}

/*
 * The user view's entry for @gpa, or NULL. The entries around the window lead to the guest's
 * memory, and those before the skeleton to the gates.
 */
static u64 *skeleton_entry(struct louver_window *window, gpa_t gpa)
{
	if (WARN_ON_ONCE(!louver_in_window(gpa) || gpa < LOUVER_WINDOW + LOUVER_SKELETON))
		return NULL;
	return window_entries(window, LOUVER_USER_VIEW) + (gpa - LOUVER_WINDOW) / PAGE_SIZE;
}

static void set_skeleton_entry(struct louver_window *window, u64 *entry, hpa_t page)
{
	window->stale |= *entry != (page | EPT_READ_ONLY);
	*entry = page | EPT_READ_ONLY;
}

/* Shows a @page that all vCPUs share at @gpa in the user view, read-only. */
void louver_window_share(struct louver_window *window, gpa_t gpa, struct page *page)
{
	u64 *entry = skeleton_entry(window, gpa);

	if (entry)
		set_skeleton_entry(window, entry, page_to_phys(page));
}

/*
 * Returns the vCPU's own page at @gpa in the user view, where it is read-only. The page is
 * empty when first asked for. Returns NULL if the pool has no more.
 */
void *louver_window_page(struct louver_window *window, gpa_t gpa)
{
	u64 *entry = skeleton_entry(window, gpa);
	void *page;

	if (!entry)
		return NULL;
	if (*entry && !louver_is_zero_page(*entry & LOUVER_ADDRESS_MASK))
		return __va(*entry & LOUVER_ADDRESS_MASK);
	page = take_page(window);
	if (page)
		set_skeleton_entry(window, entry, __pa(page));
	return page;
}

static void mirror_view(struct louver_vcpu *lv, enum louver_view view)
{
	const unsigned int first = louver_index(LOUVER_WINDOW, PG_LEVEL_4K);
	struct louver_tree *tree = &lv->window.trees[view];
	u64 *shared = copy_path(lv, tree, louver_view_root(lv->vcpu, view), LOUVER_WINDOW);

	copy_entries(tree->tables[PG_LEVEL_4K], shared, 0, first);
	copy_entries(tree->tables[PG_LEVEL_4K], shared, first + LOUVER_WINDOW_SIZE / PAGE_SIZE, PTRS_PER_PTE);
	lv->window.eptp_list[view] = eptp_of(lv, tree);
}

/*
 * Copies KVM's entries into the vCPU's tables of both views.
 *
 * The copies name KVM's tables and pages without holding them. That is safe as a TLB entry is:
 * KVM lets go of either only after a flush or a change of root, and both make the window stale
 * before the vCPU enters again.
 */
void louver_window_mirror(struct louver_vcpu *lv)
{
	lockdep_assert_in_rcu_reader();
	for (int view = 0; view < LOUVER_VIEWS; view++)
		mirror_view(lv, view);
}

/*
 * Notes a fault at @gpa if it may mean that a copied entry lags. That can happen since KVM
 * fills an entry, or adds rights to it, without a flush.
 */
void louver_window_note_fault(struct louver_vcpu *lv, gpa_t gpa)
{
	int level = parting_level(lv, gpa, LOUVER_WINDOW);

	/*
	 * An address that is wider than the EPT has the indices of another, which may be the
	 * window's.
	 */
	if (louver_in_window(gpa) || gpa >> (PAGE_SHIFT + 9 * louver_ept_levels(lv->vcpu)))
		return;
	for (int view = 0; view < LOUVER_VIEWS; view++) {
		if (level == PG_LEVEL_4K || lv->window.roots.count ||
		    !next_table(lv->window.trees[view].tables[level][louver_index(gpa, level)])) {
			lv->window.has_missed = true;
			lv->window.missed = gpa;
		}
	}
}

/*
 * Copies the entries for the address that louver_window_note_fault() noted. This needs no
 * flush, since the fault has dropped the address from the TLB.
 */
void louver_window_mirror_missed(struct louver_vcpu *lv)
{
	struct louver_window *window = &lv->window;

	lockdep_assert_in_rcu_reader();
	window->has_missed = false;
	for (int view = 0; view < LOUVER_VIEWS; view++)
		copy_parting_entry(lv, &window->trees[view], louver_view_root(lv->vcpu, view),
				   window->missed, LOUVER_WINDOW);
	louver_root_view_mirror_missed(lv, window->missed);
}

/*
 * Walks an EPT as the processor would. Returns the host page at @gpa, or INVALID_PAGE if it
 * allows no access at all. Outside the window, the caller holds mmu_lock.
 */
hpa_t louver_translate(u64 eptp, gpa_t gpa)
{
	int level = (eptp & VMX_EPTP_PWL_MASK) == VMX_EPTP_PWL_5 ? 5 : 4;
	u64 entry = eptp;

	lockdep_assert_in_rcu_reader();
	for (;; level--) {
		u64 *table = __va(entry & LOUVER_ADDRESS_MASK);

		entry = READ_ONCE(table[louver_index(gpa, level)]);
		if (!(entry & EPT_RWX))
			return INVALID_PAGE;
		if (level == PG_LEVEL_4K || (entry & PT_PAGE_SIZE_MASK))
			break;
	}
	return (entry & LOUVER_ADDRESS_MASK) | (gpa & (KVM_HPAGE_SIZE(level) - 1) & PAGE_MASK);
}
