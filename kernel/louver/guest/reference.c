// SPDX-License-Identifier: GPL-2.0-only
/*
 * Finds Linux's reference table: the root page table (init_top_pgt) from which it copies the
 * kernel half of every other. Watching that one table spares an exit at each load of CR3.
 */
#include "guest.h"

#define LINUX_IMAGE	0xffffffff80000000UL
#define MAX_DISTANCE	16

/*
 * Whether @gfn looks like the reference: it has no user half, and its last entry links
 * @image_table, which maps the kernel's image. A table that only five-level paging uses looks
 * the same, but links nothing else, so there must be another entry too.
 */
bool louver_is_reference(struct kvm *kvm, gfn_t gfn, gfn_t image_table)
{
	u64 *entries __free(kfree) = louver_read_table(kvm, gfn);

	return !memchr_inv(entries, 0, PAGE_SIZE / 2) &&
	       memchr_inv(entries + LOUVER_KERNEL_SLOTS, 0, PAGE_SIZE / 2 - sizeof(u64)) &&
	       louver_linked_table(entries[PTRS_PER_PTE - 1]) == image_table;
}

/* Whether @reference links every table that @root does in its kernel half, at the same slot. */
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
 * Returns the reference of the vCPU's kernel, or LOUVER_NO_GFN. In every version of head_64.S
 * the reference lies a few pages before the table of the kernel's image, and the directory of
 * the image a few after it.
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
