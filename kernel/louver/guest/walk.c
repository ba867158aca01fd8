// SPDX-License-Identifier: GPL-2.0-only
/* Reads the guest's page tables from RAM. Callers hold SRCU. */
#include <linux/bitfield.h>

#include "guest.h"

/* In a narrow entry of 4 MiB, bits 32 to 39 of the address. */
#define HIGH_ADDRESS	GENMASK(20, 13)

static unsigned int entry_offset(u64 address, int level, bool is_narrow)
{
	return is_narrow ? louver_narrow_index(address, level) * sizeof(u32) :
			   louver_index(address, level) * sizeof(u64);
}

/*
 * Reads part of a guest frame, and returns whether it could.
 *
 * Callers take what cannot be read as empty, which is right for a frame outside RAM. But RAM
 * can fail too, as when the host is out of memory, and a root table that seemed empty would
 * hide nothing from user mode. So after such a failure no vCPU runs until louver_read_afresh()
 * has read everything again.
 */
bool louver_read_frame(struct kvm *kvm, gfn_t gfn, void *data, int offset, int size)
{
	if (gfn == LOUVER_NO_GFN)
		return false;
	if (!kvm_read_guest_page(kvm, gfn, data, offset, size))
		return true;
	if (kvm_is_visible_gfn(kvm, gfn)) {
		WRITE_ONCE(to_louver_vm(kvm)->slots_read, LOUVER_MISREAD);
		kvm_make_all_cpus_request(kvm, KVM_REQ_LOUVER);
	}
	return false;
}

static u64 read_entry(struct kvm *kvm, gfn_t table, u64 address, int level, bool is_narrow)
{
	u64 entry = 0;

	return louver_read_frame(kvm, table, &entry, entry_offset(address, level, is_narrow),
				 is_narrow ? sizeof(u32) : sizeof(u64)) ? entry : 0;
}

/* Returns a copy of the table at @gfn, empty if it cannot be read. The caller frees the copy. */
u64 *louver_read_table(struct kvm *kvm, gfn_t gfn)
{
	u64 *entries = kmalloc(PAGE_SIZE, LOUVER_GFP);

	louver_read_frame(kvm, gfn, entries, 0, PAGE_SIZE);
	return entries;
}

static bool walk_from(struct kvm *kvm, gfn_t table, int level, bool is_narrow, u64 address,
		      struct louver_walk *walk)
{
	gfn_t offset_mask;
	u64 entry;

	*walk = (struct louver_walk){ .writable = true, .user = true, .executable = true, .is_narrow = is_narrow };
	for (int i = 0; i <= PT64_ROOT_MAX_LEVEL; i++)
		walk->tables[i] = LOUVER_NO_GFN;

	for (;; level--) {
		walk->tables[level] = table;
		entry = read_entry(kvm, table, address, level, is_narrow);
		if (!(entry & _PAGE_PRESENT))
			return false;

		walk->writable &= !!(entry & _PAGE_RW);
		walk->user &= !!(entry & _PAGE_USER);
		walk->executable &= !(entry & _PAGE_NX);
		table = gpa_to_gfn(entry & LOUVER_ADDRESS_MASK);
		if (louver_is_leaf(entry, level))
			break;
	}

	offset_mask = KVM_PAGES_PER_HPAGE(level) - 1;
	if (is_narrow && level > PG_LEVEL_4K) {
		offset_mask = gpa_to_gfn(SZ_4M) - 1;
		table |= gpa_to_gfn(FIELD_GET(HIGH_ADDRESS, entry) << 32);
	}
	walk->gfn = (table & ~offset_mask) | ((address >> PAGE_SHIFT) & offset_mask);
	return true;
}

/*
 * Translates @address, starting from @table at @level, and returns whether it is mapped. The
 * tables visited are recorded even if it is not.
 */
bool louver_walk(struct kvm *kvm, gfn_t table, int level, u64 address, struct louver_walk *walk)
{
	return walk_from(kvm, table, level, false, address, walk);
}

/* As louver_walk(), from the table at @level of the earlier @walk. */
bool louver_walk_again(struct kvm *kvm, int level, u64 address, struct louver_walk *walk)
{
	return walk_from(kvm, walk->tables[level], level, walk->is_narrow, address, walk);
}

/* As louver_walk(), from the vCPU's CR3 or PDPTEs. */
bool louver_walk_current(struct kvm_vcpu *vcpu, u64 address, struct louver_walk *walk)
{
	unsigned int levels = louver_levels(vcpu);
	gfn_t directory;

	if (levels && levels != PT32E_ROOT_LEVEL)
		return walk_from(vcpu->kvm, louver_current_root(vcpu), levels, levels == PT32_ROOT_LEVEL,
				 address, walk);

	directory = levels ? louver_linked_table(kvm_pdptr_read(vcpu, (u32)address / SZ_1G)) :
			     LOUVER_NO_GFN;
	return louver_walk(vcpu->kvm, directory, PG_LEVEL_2M, address, walk);
}

/* Reads guest virtual memory, whatever its rights. Returns whether all of it could be read. */
bool louver_read_virtual(struct kvm_vcpu *vcpu, u64 address, void *data, size_t size)
{
	while (size) {
		size_t offset = offset_in_page(address), piece = min(size, PAGE_SIZE - offset);
		struct louver_walk walk;

		if (!louver_walk_current(vcpu, address, &walk) ||
		    !louver_read_frame(vcpu->kvm, walk.gfn, data, offset, piece))
			return false;
		address += piece;
		data += piece;
		size -= piece;
	}
	return true;
}

/*
 * Makes the update to the entry for @address in @table that the processor could not, because
 * the EPT write-protects @table: sets the accessed flag, or else the dirty flag. The vCPUs must
 * be stopped. Returns whether there was anything to set.
 */
bool louver_set_accessed(struct kvm_vcpu *vcpu, u64 address, gfn_t table)
{
	bool write_protect = kvm_is_cr0_bit_set(vcpu, X86_CR0_WP);
	struct kvm *kvm = vcpu->kvm;
	struct louver_walk walk;
	bool changed = false;

	louver_walk_current(vcpu, address, &walk);
	for (int level = PG_LEVEL_4K; level <= PT64_ROOT_MAX_LEVEL; level++) {
		u8 flags, old;

		if (walk.tables[level] != table)
			continue;
		old = (u8)read_entry(kvm, table, address, level, walk.is_narrow);
		flags = old;
		if (!(flags & _PAGE_PRESENT))
			continue;
		if ((flags & _PAGE_ACCESSED) && louver_is_leaf(flags, level) &&
		    ((flags & _PAGE_RW) || !write_protect))
			flags |= _PAGE_DIRTY;
		flags |= _PAGE_ACCESSED;
		kvm_write_guest_page(kvm, table, &flags, entry_offset(address, level, walk.is_narrow), sizeof(flags));
		changed |= flags != old;
	}
	return changed;
}
