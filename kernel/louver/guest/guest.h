/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 2: reads a guest's registers and page tables. Nothing here changes what an EPT maps. A
 * root is a top-level page table of the guest.
 */
#ifndef LOUVER_GUEST_H
#define LOUVER_GUEST_H

#include "../base/base.h"

/* The result of walking the guest's page tables in RAM. */
struct louver_walk {
	gfn_t gfn;			/* the frame that the address maps to */
	/* The tables on the way, by level; LOUVER_NO_GFN for those not visited. */
	gfn_t tables[PT64_ROOT_MAX_LEVEL + 1];
	bool writable, user, executable;	/* as all levels together allow */
	bool is_narrow;			/* the tables are those of paging without PAE */
};

/* The registers of the guest's own kernel, even while the vCPU runs one of that kernel's VMs. */
struct louver_own_kernel {
	unsigned int levels;
	u64 cr3, lstar, sysenter_eip;
	bool has_smep;
};

static inline gfn_t louver_current_root(struct kvm_vcpu *vcpu)
{
	return gpa_to_gfn(kvm_read_cr3(vcpu) & LOUVER_ADDRESS_MASK);
}

/* The lowest address of the upper half of the address space, with this many levels of paging. */
static inline u64 louver_upper_half(unsigned int levels)
{
	return levels > PT32E_ROOT_LEVEL ? -KVM_HPAGE_SIZE(levels) * LOUVER_KERNEL_SLOTS : SZ_2G;
}

/* The size of an IDT entry, or of an LDT's descriptor. A 32-bit one is the first half of a 64-bit one. */
static inline unsigned int louver_idt_stride(const struct louver_layout *layout)
{
	return layout->levels > PT32E_ROOT_LEVEL ? sizeof(gate_desc) : sizeof(gate_desc) / 2;
}

/* The frame that a page-table entry points to, or LOUVER_NO_GFN if it is not present. */
static inline gfn_t louver_linked_table(u64 entry)
{
	return entry & _PAGE_PRESENT ? gpa_to_gfn(entry & LOUVER_ADDRESS_MASK) : LOUVER_NO_GFN;
}

/* What a shadow or a copy of @root gives user mode for an @entry in its lower half. */
static inline u64 louver_entry_for_user(u64 entry, gfn_t root)
{
	gfn_t table = louver_linked_table(entry);

	return table != LOUVER_NO_GFN && table != root && (entry & _PAGE_USER) ? entry : 0;
}

/* The page directory of a PAE vCPU's last GiB, or LOUVER_NO_GFN. */
static inline gfn_t louver_last_directory(struct kvm_vcpu *vcpu)
{
	return louver_linked_table(kvm_pdptr_read(vcpu, LOUVER_PDPTES - 1));
}

/* The index of @address in a table at @level, where the last level is 1. */
static inline unsigned int louver_index(u64 address, int level)
{
	return (address >> (PAGE_SHIFT + 9 * (level - 1))) % PTRS_PER_PTE;
}

/* Without PAE a table is narrow: it has twice as many entries, of half the size. */
static inline unsigned int louver_narrow_index(u32 address, int level)
{
	return (address >> (PAGE_SHIFT + 10 * (level - 1))) % (2 * PTRS_PER_PTE);
}

/* The entry at @index of a table of either kind. */
static inline u64 louver_entry_at(const void *table, unsigned int index, bool is_narrow)
{
	return is_narrow ? ((const u32 *)table)[index] : ((const u64 *)table)[index];
}

static inline bool louver_is_leaf(u64 entry, int level)
{
	return level == PG_LEVEL_4K || (level <= PG_LEVEL_1G && (entry & _PAGE_PSE));
}

/* How many entries of the vCPU's root are for user addresses, unless it has PAE. */
static inline unsigned int louver_user_slots(struct louver_vcpu *lv)
{
	return lv->layout.levels == PT32_ROOT_LEVEL ? lv->kernel_base / SZ_4M : LOUVER_KERNEL_SLOTS;
}

/* walk.c */
bool louver_read_frame(struct kvm *kvm, gfn_t gfn, void *data, int offset, int size);
u64 *louver_read_table(struct kvm *kvm, gfn_t gfn);
bool louver_walk(struct kvm *kvm, gfn_t table, int level, u64 address, struct louver_walk *walk);
bool louver_walk_again(struct kvm *kvm, int level, u64 address, struct louver_walk *walk);
bool louver_walk_current(struct kvm_vcpu *vcpu, u64 address, struct louver_walk *walk);
bool louver_read_virtual(struct kvm_vcpu *vcpu, u64 address, void *data, size_t size);
bool louver_set_accessed(struct kvm_vcpu *vcpu, u64 address, gfn_t table);

/* layout.c */
void louver_read_layout(struct kvm_vcpu *vcpu, struct louver_layout *layout);
bool louver_has_layout(struct kvm_vcpu *vcpu, const struct louver_layout *known);
bool louver_runs_high_kernel(struct kvm_vcpu *vcpu);
u64 louver_kernel_base(struct kvm_vcpu *vcpu, const struct louver_layout *layout);
u64 louver_fault_handler(struct kvm_vcpu *vcpu, const struct louver_layout *layout);
u32 louver_condition(struct kvm_vcpu *vcpu, const struct louver_layout *layout);
struct louver_own_kernel louver_own_kernel(struct kvm_vcpu *vcpu);

/* reference.c */
bool louver_is_reference(struct kvm *kvm, gfn_t gfn, gfn_t image_table);
gfn_t louver_find_reference(struct kvm_vcpu *vcpu);

/* lowpages.c */
bool louver_has_low_supervisor_page(struct louver_vcpu *lv, bool has_shadow);

/* room.c */
bool louver_has_room(struct kvm *kvm);

/* fingerprint.c */
int louver_take_fingerprint(struct louver_vm *vm, struct louver_fingerprint *fingerprint);
bool louver_has_fingerprint(struct kvm_vcpu *vcpu, const struct louver_fingerprint *known);

/* scan.c */
int louver_find_roots(struct louver_vm *vm, struct louver_roots *search);

#endif
