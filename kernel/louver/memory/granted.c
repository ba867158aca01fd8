// SPDX-License-Identifier: GPL-2.0-only
/*
 * The set of granted frames: those that hold kernel code, and so are executable in the kernel's
 * EPT. tracking/execute.c decides on them, in runs called grants. The set is kept by huge page.
 * It changes under both vm->lock and mmu_lock, so either is enough to read it.
 */
#include "memory.h"

#define FRAMES PTRS_PER_PTE

/* The granted frames of one huge page, and the grants that cover them. */
struct region {
	DECLARE_BITMAP(granted, FRAMES);
	unsigned int count;
	struct list_head grants;
};

static struct region *region_of(struct louver_vm *vm, gfn_t gfn)
{
	lockdep_assert(lockdep_is_held(&vm->lock) || lockdep_is_held(&vm->kvm->mmu_lock));
	return xa_load(&vm->granted, gfn / FRAMES);
}

/*
 * Counts the bits afresh, since grants can overlap once a frame has left one and is granted
 * anew.
 */
static void recount(struct louver_vm *vm, struct region *region)
{
	vm->granted_frames -= region->count;
	region->count = bitmap_weight(region->granted, FRAMES);
	vm->granted_frames += region->count;
}

/* The list of the grants within the huge page of @gfn, or NULL. */
struct list_head *louver_grants_near(struct louver_vm *vm, gfn_t gfn)
{
	struct region *region = region_of(vm, gfn);

	lockdep_assert_held(&vm->lock);
	return region ? &region->grants : NULL;
}

bool louver_is_granted(struct louver_vm *vm, gfn_t gfn)
{
	struct region *region = region_of(vm, gfn);

	return region && test_bit(gfn % FRAMES, region->granted);
}

/* Whether the huge page of @gfn must be split, since not all of its frames are granted alike. */
bool louver_is_partly_granted(struct louver_vm *vm, gfn_t gfn)
{
	struct region *region = region_of(vm, gfn);

	return region && region->count < FRAMES;
}

/* Grants @count frames within one huge page, and adds the grant's @link to that page's list. */
void louver_mark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			 struct list_head *link)
{
	struct region *region = region_of(vm, gfn);

	lockdep_assert_held(&vm->lock);
	if (!region) {
		region = kmalloc(sizeof(*region), LOUVER_GFP);
		INIT_LIST_HEAD(&region->grants);
		xa_store(&vm->granted, gfn / FRAMES, region, GFP_KERNEL | __GFP_NOFAIL);
	}
	list_add(link, &region->grants);

	write_lock(&vm->kvm->mmu_lock);
	bitmap_set(region->granted, gfn % FRAMES, count);
	__set_bit(louver_gib_of(gfn), vm->split_gibs);
	recount(vm, region);
	louver_unmap_frames(vm->kvm, gfn, count);
	write_unlock(&vm->kvm->mmu_lock);
}

/*
 * Takes @count frames out of the set. @link is that of a grant which ends, or NULL if the grant
 * only loses these frames.
 */
void louver_unmark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			   struct list_head *link)
{
	struct region *region = region_of(vm, gfn);

	lockdep_assert_held(&vm->lock);
	if (link)
		list_del(link);

	write_lock(&vm->kvm->mmu_lock);
	bitmap_clear(region->granted, gfn % FRAMES, count);
	recount(vm, region);
	if (list_empty(&region->grants))
		kfree(xa_erase(&vm->granted, gfn / FRAMES));
	louver_unmap_frames(vm->kvm, gfn, count);
	write_unlock(&vm->kvm->mmu_lock);
}

/* Copies out the granted frames of the first huge page, from code->gpa on, that has any. */
int louver_get_code(struct louver_vm *vm, struct louver_code *code)
{
	unsigned long index = gpa_to_gfn(code->gpa) / FRAMES;
	struct region *region;

	read_lock(&vm->kvm->mmu_lock);
	region = xa_find(&vm->granted, &index, ULONG_MAX, XA_PRESENT);
	if (region) {
		code->gpa = gfn_to_gpa(index * FRAMES);
		bitmap_to_arr64(code->frames, region->granted, FRAMES);
	}
	read_unlock(&vm->kvm->mmu_lock);
	return region ? 0 : -ENXIO;
}
