// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stand-ins: the tables that the user view shows in place of those which a root links in its
 * kernel half. There is one for each slot of that half, and all vCPUs share it.
 *
 * A stand-in is empty but for the GiBs in which some vCPU's skeleton has a page. Each of
 * those links a directory in the window, whose contents every vCPU chooses for itself.
 */
#include "memory.h"

#define MAX_DIRECTORIES	((LOUVER_WINDOW_SIZE - LOUVER_DIRECTORIES) / PAGE_SIZE)
/* Two each for the IDT, GDT, LDT and TSS; one each for LSTAR, SYSENTER, the gates and the fixmap. */
#define SKELETON_DIRECTORIES 12

struct page *louver_stand_in(struct louver_vm *vm, int slot)
{
	lockdep_assert_held(&vm->lock);
	if (!vm->stand_ins[slot])
		vm->stand_ins[slot] = alloc_page(LOUVER_GFP);
	return vm->stand_ins[slot];
}

/* Makes sure that one more skeleton fits, if need be by having every vCPU build its own anew. */
void louver_reserve_directories(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (vm->directories + SKELETON_DIRECTORIES <= MAX_DIRECTORIES)
		return;
	louver_rebuild_windows(vm);
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++)
		if (vm->stand_ins[slot])
			clear_page(page_address(vm->stand_ins[slot]));
	vm->directories = 0;
}

/* Where the directory for @address lies. To the other vCPUs a new one is empty, so they may run on. */
gpa_t louver_directory_for(struct louver_vm *vm, u64 address)
{
	int slot = louver_index(address, PT64_ROOT_4LEVEL) % LOUVER_KERNEL_SLOTS;
	u64 *entry = (u64 *)page_address(louver_stand_in(vm, slot)) + louver_index(address, PG_LEVEL_1G);

	lockdep_assert_held(&vm->lock);
	if (!*entry && !WARN_ON_ONCE(vm->directories == MAX_DIRECTORIES))
		WRITE_ONCE(*entry, (LOUVER_WINDOW + LOUVER_DIRECTORIES + vm->directories++ * PAGE_SIZE) |
				   LOUVER_TABLE_FLAGS);
	return *entry & LOUVER_ADDRESS_MASK;
}

void louver_stand_ins_free(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		if (vm->stand_ins[slot])
			put_page(vm->stand_ins[slot]);
		vm->stand_ins[slot] = NULL;
	}
	vm->directories = 0;
}
