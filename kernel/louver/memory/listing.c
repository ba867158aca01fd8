// SPDX-License-Identifier: GPL-2.0-only
/*
 * The listing is a table of the roots (top-level page tables) on which user mode may run, since
 * the user view shows a shadow for each (shadows.c). An exit gate looks CR3 up there before it
 * returns to user mode, and on a miss takes a VM exit instead. So a context switch needs none.
 *
 * It is a cache of frame numbers, in sets of LOUVER_LISTING_WAYS. Gates and entering vCPUs read
 * it without a lock. A false miss only costs an exit, so a root may be listed or displaced at
 * any time. But before one loses its shadow, the vCPUs must be stopped and it must be unlisted.
 */
#include "memory.h"

/* Makes the listing, when protection first comes on. It is read without a lock, so it lasts as long as the VM. */
void louver_listing_alloc(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (vm->listing[0])
		return;
	for (int i = 0; i < LOUVER_LISTING_PAGES; i++)
		vm->listing[i] = (u64 *)__get_free_page(LOUVER_GFP);
	louver_unlist_all(vm);
}

void louver_listing_free(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	for (int i = 0; i < LOUVER_LISTING_PAGES; i++)
		free_page((unsigned long)vm->listing[i]);
}

bool louver_is_listed(struct louver_vm *vm, gfn_t gfn)
{
	u64 *set = louver_set_of(vm, gfn);

	for (int way = 0; way < LOUVER_LISTING_WAYS; way++)
		if (READ_ONCE(set[way]) == gfn)
			return true;
	return false;
}

/* Lists the root at @gfn in the way that a gate tries first. The oldest of a full set drops out. */
void louver_list(struct louver_vm *vm, gfn_t gfn)
{
	u64 *set = louver_set_of(vm, gfn);
	int way = 0;

	lockdep_assert_held(&vm->lock);
	while (way < LOUVER_LISTING_WAYS - 1 && set[way] != LOUVER_NO_GFN && set[way] != gfn)
		way++;
	for (; way; way--)
		WRITE_ONCE(set[way], set[way - 1]);
	WRITE_ONCE(set[0], gfn);
}

void louver_unlist(struct louver_vm *vm, gfn_t gfn)
{
	u64 *set = louver_set_of(vm, gfn);

	lockdep_assert_held(&vm->lock);
	for (int way = 0; way < LOUVER_LISTING_WAYS; way++)
		if (set[way] == gfn)
			WRITE_ONCE(set[way], LOUVER_NO_GFN);
}

void louver_unlist_all(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	for (int i = 0; i < LOUVER_LISTING_PAGES; i++)
		memset64(vm->listing[i], LOUVER_NO_GFN, PTRS_PER_PTE);
}
