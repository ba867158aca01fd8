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
 *
 * With PAE all is one level down: one stand-in replaces the kernel's page directory, and links
 * page tables in the window. For the shadows of roots (shadows.c), the other stand-ins also
 * have an address in the window themselves.
 */
#include "memory.h"

#define MAX_DIRECTORIES	((LOUVER_WINDOW_SIZE - LOUVER_DIRECTORIES) / PAGE_SIZE)
/*
 * The most directories that one skeleton needs. Two each for the IDT, GDT, LDT and TSS; one
 * each for LSTAR, SYSENTER, the gates and the fixmap. As many again for their stand-ins, or
 * with PAE for the rest of the fixmap.
 */
#define SKELETON_DIRECTORIES 24

/* The stand-in for @slot of the kernel half, made on first use. */
struct page *louver_stand_in(struct louver_vm *vm, int slot)
{
	lockdep_assert_held(&vm->lock);
	if (!vm->stand_ins[slot])
		vm->stand_ins[slot] = alloc_page(LOUVER_GFP);
	return vm->stand_ins[slot];
}

/* Whether the window has directories for one more skeleton. */
bool louver_has_directories(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	return vm->directories + SKELETON_DIRECTORIES <= MAX_DIRECTORIES;
}

static void drop_directories(struct louver_vm *vm)
{
	for (int slot = 0; slot < ARRAY_SIZE(vm->stand_ins); slot++)
		if (vm->stand_ins[slot])
			clear_page(page_address(vm->stand_ins[slot]));
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++)
		if (vm->stand_in_links[slot])
			louver_link_stand_in(vm, slot, 0);
	vm->directories = 0;
}

/*
 * Makes sure that the window has directories for one more skeleton. If too few are left, frees
 * them all, and has every vCPU build its skeleton anew.
 */
void louver_reserve_directories(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (louver_has_directories(vm))
		return;
	louver_rebuild_windows(vm);
	drop_directories(vm);
}

/* An entry that links an unused page of the window. To the other vCPUs that is empty, so they need not be stopped. */
static u64 new_link(struct louver_vm *vm)
{
	if (WARN_ON_ONCE(vm->directories == MAX_DIRECTORIES))
		return 0;
	return (LOUVER_WINDOW + LOUVER_DIRECTORIES + vm->directories++ * PAGE_SIZE) | LOUVER_TABLE_FLAGS;
}

/*
 * The vCPU's own table that a stand-in links for @address, assigned on first use: a page
 * directory, or with PAE a page table. NULL if the vCPU has no page left.
 */
u64 *louver_table_under_stand_in(struct louver_vcpu *lv, u64 address)
{
	bool is_pae = lv->layout.levels == PT32E_ROOT_LEVEL;
	int slot = is_pae ? LOUVER_PAE_SLOT : louver_index(address, PT64_ROOT_4LEVEL) % LOUVER_KERNEL_SLOTS;
	struct louver_vm *vm = lv->vm;
	struct page *stand_in = louver_stand_in(vm, slot);
	u64 *entry = (u64 *)page_address(stand_in) + louver_index(address, lv->layout.levels - 1);

	lockdep_assert_held(&vm->lock);
	if (!is_pae) {
		if (!vm->stand_in_links[slot])
			louver_link_stand_in(vm, slot, new_link(vm));
		louver_window_share(&lv->window, vm->stand_in_links[slot] & LOUVER_ADDRESS_MASK, stand_in);
	}
	if (!*entry)
		WRITE_ONCE(*entry, new_link(vm));
	return louver_window_page(&lv->window, *entry & LOUVER_ADDRESS_MASK);
}

void louver_stand_ins_free(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	drop_directories(vm);
	for (int slot = 0; slot < ARRAY_SIZE(vm->stand_ins); slot++) {
		if (vm->stand_ins[slot])
			put_page(vm->stand_ins[slot]);
		vm->stand_ins[slot] = NULL;
	}
}
