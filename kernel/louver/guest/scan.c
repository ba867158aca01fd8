// SPDX-License-Identifier: GPL-2.0-only
/* Searches a guest's memory for its processes' top-level page tables, for LOUVER_FIND_ROOTS. */
#include <linux/highmem.h>

#include "guest.h"

/* The most that one ioctl searches. It cannot be killed, and the VM's other ioctls wait for it. */
#define MAX_FRAMES	32768

/* The memslot that holds @gfn, or else the next above it, or NULL. */
static struct kvm_memory_slot *slot_from(struct kvm *kvm, gfn_t gfn)
{
	struct kvm_memslot_iter iter;

	kvm_for_each_memslot_in_gfn_range(&iter, kvm_memslots(kvm), gfn,
					  gpa_to_gfn(LOUVER_ADDRESS_MASK))
		if (kvm_is_visible_memslot(iter.slot))
			return iter.slot;
	return NULL;
}

static unsigned int root_size(const struct louver_roots *search)
{
	return search->levels == PT32E_ROOT_LEVEL ? LOUVER_PDPTES * sizeof(u64) : PAGE_SIZE;
}

/*
 * Adds the roots in one frame to @search. Skips a page that is not resident: faulting each in
 * would bloat the VM, and read its swap.
 */
static void search_page(struct louver_roots *search, struct kvm_memory_slot *slot, gfn_t gfn)
{
	bool is_narrow = search->levels == PT32_ROOT_LEVEL;
	/* A narrow root maps pages itself, so an address alone says too little. */
	u64 telling = is_narrow ? ~(_PAGE_ACCESSED | _PAGE_DIRTY) : LOUVER_ADDRESS_MASK | _PAGE_PRESENT;
	struct page *page;
	void *bytes;

	if (!get_user_page_fast_only(__gfn_to_hva_memslot(slot, gfn), 0, &page))
		return;
	bytes = kmap_local_page(page);
	for (unsigned int offset = 0; offset < PAGE_SIZE; offset += root_size(search))
		if (!((louver_entry_at(bytes + offset, search->slot, is_narrow) ^ search->entry) & telling))
			search->roots[search->count++] = gfn_to_gpa(gfn) + offset;
	kunmap_local(bytes);
	put_page(page);
}

static int search_slot(struct kvm *kvm, struct louver_roots *search)
{
	gfn_t gfn = gpa_to_gfn(search->gpa), end;
	struct kvm_memory_slot *slot;

	slot = gfn < gpa_to_gfn(LOUVER_ADDRESS_MASK) ? slot_from(kvm, gfn) : NULL;
	if (!slot)
		return -ENXIO;
	gfn = max(gfn, slot->base_gfn);
	end = min_t(gfn_t, gfn + MAX_FRAMES, slot->base_gfn + slot->npages);

	for (search->count = 0; gfn < end && search->count + PAGE_SIZE / root_size(search) <= LOUVER_MAX_ROOTS; gfn++) {
		search_page(search, slot, gfn);
		cond_resched();
	}
	search->gpa = gfn_to_gpa(gfn);
	return 0;
}

/* Searches on from search->gpa, within one memslot. Must run in the VM's address space. */
int louver_find_roots(struct louver_vm *vm, struct louver_roots *search)
{
	unsigned int slots = root_size(search) / (search->levels == PT32_ROOT_LEVEL ? sizeof(u32) : sizeof(u64));
	int index, r;

	if (!(search->entry & _PAGE_PRESENT) || (search->gpa & ~LOUVER_ADDRESS_MASK) || search->slot >= slots)
		return -EINVAL;

	index = srcu_read_lock(&vm->kvm->srcu);
	r = search_slot(vm->kvm, search);
	srcu_read_unlock(&vm->kvm->srcu, index);
	return r;
}
