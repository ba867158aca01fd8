/* SPDX-License-Identifier: GPL-2.0-only */
/* The EPT tables that a vCPU has for itself (window.c, rootviews.c), which are mostly copies of KVM's. */
#ifndef LOUVER_EPT_H
#define LOUVER_EPT_H

#include "memory.h"

#define EPT_RWX		VMX_EPT_RWX_MASK
#define EPT_TABLE	(EPT_RWX | LOUVER_EPT_USER_EXECUTE)
#define EPT_LEAF	((MTRR_TYPE_WRBACK << VMX_EPT_MT_EPTE_SHIFT) | VMX_EPT_IPAT_BIT)
#define EPT_READ_ONLY	(EPT_LEAF | VMX_EPT_READABLE_MASK)
#define EPT_DATA	(EPT_READ_ONLY | VMX_EPT_WRITABLE_MASK)
#define EPT_CODE	(EPT_LEAF | VMX_EPT_EXECUTABLE_MASK)

/*
 * The table that an entry above the last level links, or NULL. KVM's MMIO entries are not
 * readable.
 */
static inline u64 *next_table(u64 entry)
{
	return (entry & VMX_EPT_READABLE_MASK) && !(entry & PT_PAGE_SIZE_MASK) ?
	       __va(entry & LOUVER_ADDRESS_MASK) : NULL;
}

static inline void copy_entries(u64 *own, const u64 *shared, unsigned int from, unsigned int to)
{
	if (!shared) {
		memset64(own + from, 0, to - from);
		return;
	}
	for (unsigned int i = from; i < to; i++)
		own[i] = READ_ONCE(shared[i]);
}

/* Fills @tree from the EPT at @shared, down to the last table for @gpa. Returns that of @shared, or NULL. */
static inline u64 *copy_path(struct louver_vcpu *lv, struct louver_tree *tree, u64 *shared, gpa_t gpa)
{
	for (int level = louver_ept_levels(lv->vcpu); level > PG_LEVEL_4K; level--) {
		u64 *link = &tree->tables[level][louver_index(gpa, level)];

		copy_entries(tree->tables[level], shared, 0, PTRS_PER_PTE);
		shared = next_table(*link);
		*link = __pa(tree->tables[level - 1]) | EPT_TABLE;
	}
	return shared;
}

static inline u64 eptp_of(struct louver_vcpu *lv, const struct louver_tree *tree)
{
	int levels = louver_ept_levels(lv->vcpu);

	return __pa(tree->tables[levels]) | VMX_EPTP_MT_WB | (levels == 5 ? VMX_EPTP_PWL_5 : VMX_EPTP_PWL_4);
}

/* The level at which the walk for @gpa parts from that for @path, and so meets a copied entry. */
static inline int parting_level(struct louver_vcpu *lv, gpa_t gpa, gpa_t path)
{
	int level = louver_ept_levels(lv->vcpu);

	while (level > PG_LEVEL_4K && louver_index(gpa, level) == louver_index(path, level))
		level--;
	return level;
}

/* Copies the one entry that @tree, which leads down to @path, has for @gpa from the EPT at @shared. */
static inline void copy_parting_entry(struct louver_vcpu *lv, struct louver_tree *tree, u64 *shared,
				      gpa_t gpa, gpa_t path)
{
	int last = parting_level(lv, gpa, path);
	unsigned int index = louver_index(gpa, last);

	for (int level = louver_ept_levels(lv->vcpu); shared && level > last; level--)
		shared = next_table(READ_ONCE(shared[louver_index(gpa, level)]));
	copy_entries(tree->tables[last], shared, index, index + 1);
}

#endif
