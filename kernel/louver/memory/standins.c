// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stand-ins hide the guest's kernel. They are the page tables that the user view (the EPT of
 * user mode) shows in place of those which a root table links in its kernel half. There is one
 * for each slot of that half, and all vCPUs share it.
 *
 * User mode still needs a few kernel pages, such as the IDT, and they differ by vCPU. Each vCPU
 * maps them in its skeleton (gates/skeleton.c). So a stand-in is empty but for the GiBs in
 * which some skeleton has a page. Each of those links a page directory in the window, the
 * guest-physical range whose contents every vCPU chooses for itself.
 */
#include "memory.h"

#define MAX_DIRECTORIES	((LOUVER_WINDOW_SIZE - LOUVER_DIRECTORIES) / PAGE_SIZE)
/*
 * The most directories that one skeleton needs. Two each for the IDT, GDT, LDT and TSS; one
 * each for LSTAR, SYSENTER, the gates and the fixmap.
 */
#define SKELETON_DIRECTORIES 12

/* The stand-in for @slot of the kernel half, made on first use. */
struct page *louver_stand_in(struct louver_vm *vm, int slot)
{
	lockdep_assert_held(&vm->lock);
	if (!vm->stand_ins[slot])
		vm->stand_ins[slot] = alloc_page(LOUVER_GFP);
	return vm->stand_ins[slot];
}

/*
 * Makes sure that the window has directories for one more skeleton. If too few are left, frees
 * them all, and has every vCPU build its skeleton anew.
 */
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

/*
 * The guest-physical address of the directory for @address, assigned on first use. To the other
 * vCPUs a new directory is empty, so they need not be stopped.
 */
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
