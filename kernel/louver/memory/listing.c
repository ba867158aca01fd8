// SPDX-License-Identifier: GPL-2.0-only
/*
 * A vCPU's listing is a table of the roots (top-level page tables) for which it has an EPT that
 * hides the guest's kernel, a root view (rootviews.c). An exit gate looks CR3 up there before it
 * returns to user mode, and on a miss takes a VM exit instead. So a context switch needs none.
 *
 * It is a cache, in sets of LOUVER_LISTING_WAYS. A false miss only costs an exit, so a root may be
 * displaced at any time. The guest cannot write it, and only the vCPU's own thread does.
 */
#include "memory.h"

static void empty(struct louver_listed *entries, size_t size)
{
	memset64((u64 *)entries, LOUVER_NO_GFN, size / sizeof(u64));
}

static struct louver_listed *set_of(struct louver_root_views *roots, gfn_t gfn)
{
	unsigned int offset = (gfn * LOUVER_SET_STRIDE) & LOUVER_SET_MASK;

	return (void *)roots->listing[offset / PAGE_SIZE] + offset_in_page(offset);
}

void louver_listing_alloc(struct louver_root_views *roots)
{
	for (int i = 0; i < LOUVER_LISTING_PAGES; i++) {
		roots->listing[i] = (void *)__get_free_page(LOUVER_GFP);
		empty(roots->listing[i], PAGE_SIZE);
	}
}

void louver_listing_free(struct louver_root_views *roots)
{
	for (int i = 0; i < LOUVER_LISTING_PAGES; i++)
		free_page((unsigned long)roots->listing[i]);
}

/* The entry for the root at @gfn, or NULL. */
const struct louver_listed *louver_find_listed(struct louver_root_views *roots, gfn_t gfn)
{
	const struct louver_listed *set = set_of(roots, gfn);

	for (int way = 0; way < LOUVER_LISTING_WAYS; way++)
		if (set[way].root == gfn)
			return &set[way];
	return NULL;
}

/* Lists a new root in the way that a gate tries first. The oldest of a full set drops out. */
void louver_list(struct louver_root_views *roots, gfn_t gfn, unsigned int view)
{
	struct louver_listed *set = set_of(roots, gfn);

	memmove(set + 1, set, LOUVER_SET_SIZE - sizeof(*set));
	*set = (struct louver_listed){ .root = gfn, .view = view };
}

/* Unlists the root at @gfn, and all that share its set. */
void louver_unlist_set(struct louver_root_views *roots, gfn_t gfn)
{
	empty(set_of(roots, gfn), LOUVER_SET_SIZE);
}
