// SPDX-License-Identifier: GPL-2.0-only
/* Recognises the root that Linux copies the kernel half of all others from. */
#include "guest.h"

#define LINUX_IMAGE	0xffffffff80000000UL
#define MAX_DISTANCE	16

/*
 * It has no user half, and ends with the table of the kernel's image. So does
 * a table that only five-level paging uses, but that links nothing else.
 */
bool louver_is_reference(struct kvm *kvm, gfn_t gfn, gfn_t image_table)
{
	u64 *entries __free(kfree) = louver_read_table(kvm, gfn);

	return !memchr_inv(entries, 0, PAGE_SIZE / 2) &&
	       memchr_inv(entries + LOUVER_KERNEL_SLOTS, 0, PAGE_SIZE / 2 - sizeof(u64)) &&
	       louver_linked_table(entries[PTRS_PER_PTE - 1]) == image_table;
}

static bool has_all_of(struct kvm *kvm, gfn_t reference, gfn_t root)
{
	u64 *whole __free(kfree) = louver_read_table(kvm, reference);
	u64 *part __free(kfree) = louver_read_table(kvm, root);

	for (int i = LOUVER_KERNEL_SLOTS; i < PTRS_PER_PTE; i++)
		if ((part[i] & _PAGE_PRESENT) &&
		    louver_linked_table(part[i]) != louver_linked_table(whole[i]))
			return false;
	return true;
}

/*
 * In every version of head_64.S the reference lies a few pages before the
 * table of the kernel's image, and the directory of the image a few after it.
 */
gfn_t louver_find_reference(struct kvm_vcpu *vcpu)
{
	struct louver_walk walk;
	gfn_t image_table;

	if (louver_levels(vcpu) != PT64_ROOT_4LEVEL)
		return LOUVER_NO_GFN;
	louver_walk_current(vcpu, LINUX_IMAGE, &walk);
	image_table = walk.tables[PG_LEVEL_1G];
	if (walk.tables[PG_LEVEL_2M] == LOUVER_NO_GFN || image_table < MAX_DISTANCE ||
	    walk.tables[PG_LEVEL_2M] - image_table > MAX_DISTANCE)
		return LOUVER_NO_GFN;

	for (gfn_t gfn = image_table - 1; gfn > image_table - MAX_DISTANCE; gfn--)
		if (louver_is_reference(vcpu->kvm, gfn, image_table) &&
		    has_all_of(vcpu->kvm, gfn, louver_current_root(vcpu)))
			return gfn;
	return LOUVER_NO_GFN;
}
