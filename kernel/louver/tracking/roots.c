// SPDX-License-Identifier: GPL-2.0-only
/*
 * Hides the guest's kernel from user mode. A root is a top-level page table of the guest. To
 * track one is to watch it for writes, and to have the user view (the EPT of user mode) show a
 * nearly empty stand-in for each table that its kernel half links.
 *
 * Where that cannot work, user mode gets a copy of the root instead (memory/copy.c). A known
 * root (known.c) has a shadow, and so needs no hiding either. trackers.c chooses the roots.
 */
#include "tracking.h"

static gfn_t kernel_table(const u64 *root, int slot)
{
	return louver_linked_table(root[LOUVER_KERNEL_SLOTS + slot]);
}

static void link_table(struct louver_vm *vm, gfn_t gfn, int slot, bool hide)
{
	struct louver_frame *frame = louver_frame_get(vm, gfn);

	vm->linked_tables += !frame->links++;
	if (hide && !frame->hides++) {
		frame->stand_in = louver_stand_in(vm, slot);
		vm->hidden_tables++;
	}
	louver_frame_update(vm, frame);
}

static void unlink_table(struct louver_vm *vm, gfn_t gfn, bool hidden)
{
	struct louver_frame *frame = louver_frame_get(vm, gfn);
	bool last = !--frame->links;

	vm->linked_tables -= last;
	if (hidden && !--frame->hides)
		vm->hidden_tables--;
	louver_frame_update(vm, frame);
	if (last)
		louver_revoke_table(vm, gfn);
}

/* The table and rights of @entry, or zero if user mode can reach nothing through it. */
static u64 open_entry(u64 entry)
{
	const u64 open = _PAGE_PRESENT | _PAGE_USER;

	return (entry & open) == open ? entry & (LOUVER_ADDRESS_MASK | open | _PAGE_RW | _PAGE_NX) : 0;
}

/*
 * Brings @root up to date with @entries. Links all new tables before unlinking any old one, so
 * that a table which has only moved stays hidden throughout.
 */
static void relink(struct louver_vm *vm, struct louver_root *root, const u64 *entries, bool copied)
{
	bool all = copied != root->copied;

	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table != LOUVER_NO_GFN && (all || table != root->tables[slot]))
			link_table(vm, table, root->levels == PT32E_ROOT_LEVEL ? LOUVER_PAE_SLOT : slot, !copied);
	}
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot), old = root->tables[slot];

		if (old != LOUVER_NO_GFN && (all || table != old))
			unlink_table(vm, old, !root->copied);
		root->tables[slot] = table;
	}
	WRITE_ONCE(root->last_entry, open_entry(entries[PTRS_PER_PTE - 1]));
	WRITE_ONCE(root->copied, copied);
}

void louver_root_init(struct louver_root *root)
{
	root->gfn = LOUVER_NO_GFN;
	root->levels = PT64_ROOT_4LEVEL;
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++)
		root->tables[slot] = LOUVER_NO_GFN;
}

static bool links_in_kernel_half(const u64 *entries, gfn_t table)
{
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++)
		if (kernel_table(entries, slot) == table)
			return true;
	return false;
}

/*
 * Whether a kernel-half entry points to a table outside guest RAM. The EPT cannot replace such
 * a table, so user mode must run on a copy of this root.
 */
static bool links_beyond_ram(struct kvm *kvm, const u64 *entries)
{
	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table != LOUVER_NO_GFN && !kvm_is_visible_gfn(kvm, table))
			return true;
	}
	return false;
}

/*
 * Whether user mode must run on a copy of the root at @gfn. Hiding the kernel half needs four
 * levels, and must not take the root itself, or a user table, with it. A copy also leaves out
 * supervisor entries in the lower half. But Linux has those while it calls firmware, so they
 * are no reason to give up gates, as a copy would.
 */
static bool needs_copy(struct kvm *kvm, const u64 *entries, gfn_t gfn, unsigned int levels,
		       bool has_gates)
{
	if (levels != PT64_ROOT_4LEVEL || links_in_kernel_half(entries, gfn) ||
	    links_beyond_ram(kvm, entries))
		return true;

	for (int i = 0; i < LOUVER_KERNEL_SLOTS; i++) {
		gfn_t table = louver_linked_table(entries[i]);

		if (table != LOUVER_NO_GFN &&
		    (table == gfn || links_in_kernel_half(entries, table) ||
		     (!has_gates && !(entries[i] & _PAGE_USER))))
			return true;
	}
	return false;
}

bool louver_root_needs_copy(struct kvm *kvm, gfn_t gfn, unsigned int levels)
{
	u64 *entries __free(kfree) = louver_read_table(kvm, gfn);

	return needs_copy(kvm, entries, gfn, levels, false);
}

/*
 * Whether the root at @gfn is one of the kernel's own, as for calling firmware: its lower half
 * has entries, but none for user mode.
 */
bool louver_root_is_borrowed(struct kvm *kvm, gfn_t gfn)
{
	u64 *entries __free(kfree) = louver_read_table(kvm, gfn);
	u64 flags = 0;

	for (int i = 0; i < LOUVER_KERNEL_SLOTS; i++)
		if (entries[i] & _PAGE_PRESENT)
			flags |= entries[i];
	return flags && !(flags & _PAGE_USER);
}

static void set_gfn(struct louver_vm *vm, struct louver_root *root, gfn_t gfn)
{
	louver_unwatch(vm, root->gfn);
	if (gfn != root->gfn)
		root->operand = 0;
	WRITE_ONCE(root->gfn, gfn);
}

/* Makes @root track the table at @gfn: a new one, the same one again, or LOUVER_NO_GFN for none. */
void louver_root_track(struct louver_vm *vm, struct louver_root *root, gfn_t gfn)
{
	u64 *entries __free(kfree) = NULL;

	lockdep_assert_held(&vm->lock);
	louver_watch(vm, gfn);
	/* A root without PAE maps pages itself, so its entries are of no use to execute.c. */
	entries = louver_read_table(vm->kvm, root->levels == PT32_ROOT_LEVEL ? LOUVER_NO_GFN : gfn);
	/* A guest that scatters links over all addresses would make us hold far more for each. */
	for (int slot = 0; root->is_known && slot < LOUVER_KERNEL_SLOTS; slot++)
		if (kernel_table(entries, slot) != LOUVER_NO_GFN &&
		    !kvm_is_visible_gfn(vm->kvm, kernel_table(entries, slot)))
			entries[LOUVER_KERNEL_SLOTS + slot] = 0;
	relink(vm, root, entries, gfn != LOUVER_NO_GFN &&
	       (root->is_known || needs_copy(vm->kvm, entries, gfn, root->levels, vm->placement)));
	set_gfn(vm, root, gfn);
}

/* Tracks the vCPU's PDPTEs. They lie in registers, so there is nothing to watch. */
void louver_root_track_pae(struct louver_vcpu *lv)
{
	u64 *entries __free(kfree) = louver_read_table(lv->vm->kvm, LOUVER_NO_GFN);

	lockdep_assert_held(&lv->vm->lock);
	lv->roots[0]->levels = PT32E_ROOT_LEVEL;
	for (int i = lv->kernel_base / SZ_1G; i < LOUVER_PDPTES; i++)
		entries[LOUVER_KERNEL_SLOTS + i] = kvm_pdptr_read(lv->vcpu, i);
	relink(lv->vm, lv->roots[0], entries, true);
	set_gfn(lv->vm, lv->roots[0], LOUVER_NO_GFN);
}

/* Makes @root stand for each PAE root whose last GiB has this page @directory, by hiding that. */
void louver_root_hide_directory(struct louver_vm *vm, struct louver_root *root, gfn_t directory)
{
	u64 *entries __free(kfree) = louver_read_table(vm->kvm, LOUVER_NO_GFN);

	lockdep_assert_held(&vm->lock);
	root->levels = PT32E_ROOT_LEVEL;
	entries[LOUVER_KERNEL_SLOTS] = gfn_to_gpa(directory) | _PAGE_PRESENT;
	relink(vm, root, entries, false);
}

/* Whether @root accounts for the whole kernel half of the table at @gfn. */
bool louver_root_covers(struct kvm *kvm, const struct louver_root *root, gfn_t gfn)
{
	u64 *entries __free(kfree) = louver_read_table(kvm, gfn);

	for (int slot = 0; slot < LOUVER_KERNEL_SLOTS; slot++) {
		gfn_t table = kernel_table(entries, slot);

		if (table != LOUVER_NO_GFN && table != root->tables[slot])
			return false;
	}
	return true;
}
