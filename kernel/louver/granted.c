// SPDX-License-Identifier: GPL-2.0-only
/* The set of frames that execute.c has granted, kept by huge page. */
#include "louver.h"

#define FRAMES PTRS_PER_PTE

struct region {
	DECLARE_BITMAP(granted, FRAMES);
	unsigned int count;
	struct list_head grants;
};

static struct region *region_of(struct louver_vm *vm, gfn_t gfn)
{
	return xa_load(&vm->granted, gfn / FRAMES);
}

/* The grants within the huge page of @gfn, or NULL. */
struct list_head *louver_grants_near(struct louver_vm *vm, gfn_t gfn)
{
	struct region *region = region_of(vm, gfn);

	return region ? &region->grants : NULL;
}

bool louver_is_granted(struct louver_vm *vm, gfn_t gfn)
{
	struct region *region = region_of(vm, gfn);

	return region && test_bit(gfn % FRAMES, region->granted);
}

/* Whether the huge page of @gfn has frames of both kinds. */
bool louver_is_partly_granted(struct louver_vm *vm, gfn_t gfn)
{
	struct region *region = region_of(vm, gfn);

	return region && region->count < FRAMES;
}

/* The frames lie within one huge page, and none is granted yet. */
void louver_mark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			 struct list_head *link)
{
	struct region *region = region_of(vm, gfn);

	if (!region) {
		region = kmalloc(sizeof(*region), LOUVER_GFP);
		INIT_LIST_HEAD(&region->grants);
		xa_store(&vm->granted, gfn / FRAMES, region, GFP_KERNEL | __GFP_NOFAIL);
	}
	list_add(link, &region->grants);
	vm->granted_frames += count;

	write_lock(&vm->kvm->mmu_lock);
	bitmap_set(region->granted, gfn % FRAMES, count);
	region->count += count;
	louver_unmap_frames(vm->kvm, gfn, count);
	write_unlock(&vm->kvm->mmu_lock);
}

void louver_unmark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			   struct list_head *link)
{
	struct region *region = region_of(vm, gfn);

	list_del(link);
	vm->granted_frames -= count;

	write_lock(&vm->kvm->mmu_lock);
	bitmap_clear(region->granted, gfn % FRAMES, count);
	region->count -= count;
	if (!region->count)
		kfree(xa_erase(&vm->granted, gfn / FRAMES));
	louver_unmap_frames(vm->kvm, gfn, count);
	write_unlock(&vm->kvm->mmu_lock);
}
