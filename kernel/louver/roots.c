// SPDX-License-Identifier: GPL-2.0-only
/*
 * Hides, from the user view, each table that a tracked root links in its
 * kernel half.
 *
 * Linux copies that half from a reference table, so tracking the reference is
 * enough, and costs no exit. For any other guest each vCPU tracks the root
 * that it runs on.
 */
#include "louver.h"

#define LAST_SLOT		(LOUVER_KERNEL_SLOTS - 1)
#define LINUX_IMAGE		0xffffffff80000000UL
#define REFERENCE_DISTANCE	16

DEFINE_FREE(table, u64 *, kfree(_T))

/* A root outside RAM reads as empty. */
static u64 *read_root(struct kvm *kvm, gfn_t gfn)
{
	u64 *entries = kmalloc(PAGE_SIZE, LOUVER_GFP);

	if (gfn != LOUVER_NO_GFN)
		kvm_read_guest_page(kvm, gfn, entries, 0, PAGE_SIZE);
	return entries;
}

static gfn_t linked_table(u64 entry)
{
	return entry & _PAGE_PRESENT ? gpa_to_gfn(entry & LOUVER_ADDRESS_MASK) : LOUVER_NO_GFN;
}

static gfn_t kernel_table(const u64 *root, int slot)
{
	return linked_table(root[LOUVER_KERNEL_SLOTS + slot]);
}

/* Every entry leads into the window, where each vCPU has a directory of its own. */
static struct page *stand_in(struct louver_vm *vm, int slot)
{
	u64 *entries;

	if (vm->stand_ins[slot])
		return vm->stand_ins[slot];

	vm->stand_ins[slot] = alloc_page(LOUVER_GFP);
	entries = page_address(vm->stand_ins[slot]);
	for (int i = 0; i < PTRS_PER_PTE; i++)
		entries[i] = (vm->window + louver_directory_offset(slot, i)) | LOUVER_TABLE_FLAGS;
	return vm->stand_ins[slot];
}

void louver_stand_ins_free(struct louver_vm *vm)
{
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		if (vm->stand_ins[slot])
			put_page(vm->stand_ins[slot]);
		vm->stand_ins[slot] = NULL;
	}
}

static void hide(struct louver_vm *vm, gfn_t gfn, int slot)
{
	struct louver_frame *frame = louver_frame_get(vm, gfn);

	if (frame->hides++)
		return;
	frame->stand_in = stand_in(vm, slot);
	vm->hidden_tables++;
	louver_frame_update(vm, frame);
}

static void reveal(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame = louver_frame_get(vm, gfn);

	if (--frame->hides)
		return;
	vm->hidden_tables--;
	louver_frame_update(vm, frame);
	louver_revoke_table(vm, gfn);
}

void louver_root_init(struct louver_root *root)
{
	root->gfn = LOUVER_NO_GFN;
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++)
		root->tables[slot] = LOUVER_NO_GFN;
}

/* Makes @root follow the table at @gfn: a new one, the same one again, or none. */
void louver_root_track(struct louver_vm *vm, struct louver_root *root, gfn_t gfn)
{
	u64 *entries __free(table) = NULL;

	louver_watch(vm, gfn);
	entries = read_root(vm->kvm, gfn);

	/* Hide all before revealing any: a table may only have moved. */
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table != root->tables[slot] && table != LOUVER_NO_GFN)
			hide(vm, table, slot);
	}
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table != root->tables[slot] && root->tables[slot] != LOUVER_NO_GFN)
			reveal(vm, root->tables[slot]);
		root->tables[slot] = table;
	}

	louver_unwatch(vm, root->gfn);
	WRITE_ONCE(root->gfn, gfn);
}

/* Whether the reference table accounts for the whole kernel half of a root. */
bool louver_root_is_hidden(struct louver_vm *vm, gfn_t gfn)
{
	u64 *entries __free(table) = read_root(vm->kvm, gfn);

	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table != LOUVER_NO_GFN && table != vm->reference.tables[slot])
			return false;
	}
	return true;
}

/* Whether hiding the kernel half would take the root itself, or a user table, with it. */
bool louver_root_shares_tables(struct kvm *kvm, gfn_t gfn)
{
	u64 *entries __free(table) = read_root(kvm, gfn);

	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table == LOUVER_NO_GFN)
			continue;
		if (table == gfn)
			return true;
		for (int i = 0; i < LOUVER_KERNEL_SLOTS; i++)
			if (linked_table(entries[i]) == table)
				return true;
	}
	return false;
}

/* Linux's reference has no user half, and ends with the table of the kernel's image. */
static bool looks_like_reference(struct kvm *kvm, gfn_t gfn, gfn_t image_table)
{
	u64 *entries __free(table) = read_root(kvm, gfn);

	return !memchr_inv(entries, 0, PAGE_SIZE / 2) &&
	       kernel_table(entries, LAST_SLOT) == image_table;
}

/*
 * In every version of head_64.S the reference lies a few pages before the
 * table of the kernel's image, and the directory of the image right after it.
 */
void louver_reference_find(struct louver_vm *vm, gfn_t root)
{
	u64 *entries __free(table) = read_root(vm->kvm, root);
	gfn_t image_table = kernel_table(entries, LAST_SLOT);
	struct louver_walk walk;

	louver_walk(vm->kvm, root, LOUVER_ROOT_LEVEL, LINUX_IMAGE, &walk);
	if (image_table == LOUVER_NO_GFN || image_table < REFERENCE_DISTANCE ||
	    walk.tables[PG_LEVEL_2M] != image_table + 1)
		return;

	for (gfn_t gfn = image_table - 1; gfn > image_table - REFERENCE_DISTANCE; gfn--) {
		if (!looks_like_reference(vm->kvm, gfn, image_table))
			continue;
		louver_root_track(vm, &vm->reference, gfn);
		if (louver_root_is_hidden(vm, root))
			return;
		louver_root_track(vm, &vm->reference, LOUVER_NO_GFN);
	}
}

static void refresh_root(struct louver_vm *vm, struct louver_root *root, gfn_t written)
{
	if (written == LOUVER_ANY_GFN || written == root->gfn)
		louver_root_track(vm, root, root->gfn);
}

void louver_roots_refresh(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_root *reference = &vm->reference;
	struct kvm_vcpu *vcpu;
	unsigned long i;

	/* Once another kernel overwrites it, the vCPUs track their own roots. */
	if (reference->gfn != LOUVER_NO_GFN &&
	    !looks_like_reference(vm->kvm, reference->gfn, reference->tables[LAST_SLOT]))
		louver_root_track(vm, reference, LOUVER_NO_GFN);

	refresh_root(vm, reference, gfn);
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu))
			refresh_root(vm, &to_louver_vcpu(vcpu)->root, gfn);
}
