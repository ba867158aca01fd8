// SPDX-License-Identifier: GPL-2.0-only
/* Each vCPU's own top levels of the two views, and the window beneath them. */
#include <linux/vmalloc.h>

#include "gates.h"

#define EPT_RWX		VMX_EPT_RWX_MASK
#define EPT_TABLE	(EPT_RWX | LOUVER_EPT_USER_EXECUTE)
#define EPT_LEAF	((MTRR_TYPE_WRBACK << VMX_EPT_MT_EPTE_SHIFT) | VMX_EPT_IPAT_BIT)
#define EPT_READ_ONLY	(EPT_LEAF | VMX_EPT_READABLE_MASK)
#define EPT_DATA	(EPT_READ_ONLY | VMX_EPT_WRITABLE_MASK)
#define EPT_CODE	(EPT_LEAF | VMX_EPT_EXECUTABLE_MASK)

/* An EPT page table that maps nothing but the zero page: 512 empty directories. */
static u64 *empty_directories;

static u64 *next_table(u64 entry)
{
	return entry & EPT_RWX ? __va(entry & LOUVER_ADDRESS_MASK) : NULL;
}

bool louver_is_zero_page(hpa_t hpa)
{
	return hpa == page_to_phys(ZERO_PAGE(0));
}

int louver_window_init(void)
{
	empty_directories = (u64 *)__get_free_page(GFP_KERNEL);
	if (!empty_directories)
		return -ENOMEM;
	memset64(empty_directories, page_to_phys(ZERO_PAGE(0)) | EPT_READ_ONLY, PTRS_PER_PTE);
	return 0;
}

void louver_window_exit(void)
{
	free_page((unsigned long)empty_directories);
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
}

static void map_gates(struct louver_window *window, enum louver_view view,
		      const struct louver_gates *gates)
{
	u64 *table = window->trees[view].tables[PG_LEVEL_4K];
	u64 code = window->shows_code && view == LOUVER_KERNEL_VIEW ? EPT_CODE | EPT_READ_ONLY : EPT_CODE;

	for (int i = 0; i <= LOUVER_CODE_PAGES; i++)
		table[i] = page_to_phys(vmalloc_to_page(gates->code + i * PAGE_SIZE)) |
			   (i < LOUVER_CODE_PAGES ? code : EPT_READ_ONLY);
	table[LOUVER_SCRATCH / PAGE_SIZE] = __pa(window->scratch) | EPT_DATA;
	if (view == LOUVER_KERNEL_VIEW)
		table[LOUVER_PRIVATE / PAGE_SIZE] = __pa(window->private) | EPT_DATA;
}

/* Leaves the window with @gates, if any, and an empty skeleton. */
void louver_window_reset(struct louver_window *window, gpa_t base,
			 const struct louver_gates *gates)
{
	for (int view = 0; view < LOUVER_VIEWS; view++) {
		u64 **tables = window->trees[view].tables;

		clear_page(tables[PG_LEVEL_4K]);
		clear_page(tables[PG_LEVEL_2M]);
		tables[PG_LEVEL_2M][LOUVER_GATES / SZ_2M] = __pa(tables[PG_LEVEL_4K]) | EPT_RWX;
		if (gates)
			map_gates(window, view, gates);
	}
	window->base = base;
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
 * If @gpa lies among directories that the user view has not needed yet, gives it empty
 * ones there, and returns true. Nothing is flushed, since no TLB holds an absent entry.
 */
bool louver_window_link_directory(struct louver_window *window, gpa_t gpa)
{
	u64 *directory = window->trees[LOUVER_USER_VIEW].tables[PG_LEVEL_2M];
	u64 *entry = &directory[louver_index(gpa, PG_LEVEL_2M)];

	if (gpa - window->base - LOUVER_DIRECTORIES >= LOUVER_DIRECTORIES_SIZE || *entry)
		return false;
	*entry = __pa(empty_directories) | EPT_RWX;
	return true;
}

/*
 * The vCPU's own page at @offset in the user view, where it is read-only.
 * It is empty when first asked for, and NULL once the pool is spent.
 */
void *louver_window_page(struct louver_window *window, unsigned long offset)
{
	u64 *directory = window->trees[LOUVER_USER_VIEW].tables[PG_LEVEL_2M];
	u64 *entry = &directory[louver_index(offset, PG_LEVEL_2M)];
	u64 *table;
	void *page;

	louver_window_link_directory(window, window->base + offset);
	table = next_table(*entry);
	if (!table || table == empty_directories) {
		page = take_page(window);
		if (!page)
			return NULL;
		if (table)
			copy_page(page, table);
		table = page;
		*entry = __pa(table) | EPT_RWX;
	}

	entry = &table[louver_index(offset, PG_LEVEL_4K)];
	if (*entry && !louver_is_zero_page(*entry & LOUVER_ADDRESS_MASK))
		return next_table(*entry);
	page = take_page(window);
	if (page)
		*entry = __pa(page) | EPT_READ_ONLY;
	return page;
}

static void mirror_view(struct louver_vcpu *lv, enum louver_view view)
{
	int root_level = lv->vcpu->arch.mmu->root_role.level;
	u64 **tables = lv->window.trees[view].tables;
	u64 *shared = louver_view_root(lv->vcpu, view);

	for (int level = root_level; level > PG_LEVEL_2M; level--) {
		u64 *link = &tables[level][louver_index(lv->window.base, level)];

		for (int i = 0; i < PTRS_PER_PTE; i++)
			tables[level][i] = shared ? READ_ONCE(shared[i]) : 0;
		shared = next_table(*link);
		*link = __pa(tables[level - 1]) | EPT_TABLE;
	}
	lv->window.eptp_list[view] = __pa(tables[root_level]) | VMX_EPTP_MT_WB |
				     (root_level == 5 ? VMX_EPTP_PWL_5 : VMX_EPTP_PWL_4);
}

/*
 * The copies name KVM's tables without holding them. That is safe as a TLB
 * entry is: KVM frees a table only after a flush or a change of root, and both
 * make the window stale before the vCPU enters again. Call under RCU.
 */
void louver_window_mirror(struct louver_vcpu *lv)
{
	for (int view = 0; view < LOUVER_VIEWS; view++)
		mirror_view(lv, view);
}

/* KVM adds tables without a flush, so a fault may mean that the copy lacks one. */
void louver_window_note_fault(struct louver_vcpu *lv, enum louver_view view, gpa_t gpa)
{
	int level = lv->vcpu->arch.mmu->root_role.level;

	while (level > PG_LEVEL_1G &&
	       louver_index(gpa, level) == louver_index(lv->window.base, level))
		level--;
	if (!next_table(lv->window.trees[view].tables[level][louver_index(gpa, level)]))
		lv->window.stale = true;
}

/* Walks an EPT as the processor would, for any access. Call under mmu_lock and RCU. */
hpa_t louver_translate(u64 eptp, gpa_t gpa)
{
	int level = (eptp & VMX_EPTP_PWL_MASK) == VMX_EPTP_PWL_5 ? 5 : 4;
	u64 entry = eptp;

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
