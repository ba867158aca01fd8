// SPDX-License-Identifier: GPL-2.0-only
/*
 * A shadow is what the EPT of user mode (rootviews.c) shows in place of its root, a top-level
 * page table. It has the root's entries for user mode. Its kernel half links only the nearly
 * empty stand-ins (standins.c). So it hides any kernel, even from a root that maps itself or has
 * entries of its own, and CR3 stays the guest's. tracking/known.c chooses the roots.
 *
 * A shadow is read-only, and has the root's own accessed flags. When the processor would set
 * one, it exits, and writes/stores.c sets the flag in the root.
 */
#include "memory.h"

/*
 * Brings the shadow up to date with its root, which is watched. Returns false if an entry has
 * changed in more than its flags of use, or has gone. A TLB may then hold what the shadow no
 * longer has, and the caller must take the shadow away.
 */
bool louver_fill_shadow(struct louver_vm *vm, struct louver_known_root *known)
{
	u64 *entries __free(kfree) = louver_read_table(vm->kvm, known->root.gfn);
	u64 *shadow = page_address(known->shadow);

	lockdep_assert_held(&vm->lock);
	for (int i = 0; i < LOUVER_KERNEL_SLOTS; i++) {
		u64 entry = louver_entry_for_user(entries[i], known->root.gfn);

		if (shadow[i] && ((shadow[i] ^ entry) & ~(_PAGE_ACCESSED | _PAGE_DIRTY)))
			return false;
		WRITE_ONCE(shadow[i], entry);
	}
	memcpy(shadow + LOUVER_KERNEL_SLOTS, vm->stand_in_links, sizeof(vm->stand_in_links));
	return true;
}

/* Puts @entry at @slot of the kernel half of each shadow, present and to come. */
void louver_link_stand_in(struct louver_vm *vm, int slot, u64 entry)
{
	struct louver_known_root *known;

	lockdep_assert_held(&vm->lock);
	vm->stand_in_links[slot] = entry;
	list_for_each_entry(known, &vm->known, link)
		if (known->shadow)
			WRITE_ONCE(((u64 *)page_address(known->shadow))[LOUVER_KERNEL_SLOTS + slot], entry);
}
