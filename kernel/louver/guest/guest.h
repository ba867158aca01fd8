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
};

/* The registers of the guest's own kernel, even while the vCPU runs one of that kernel's VMs. */
struct louver_own_kernel {
	unsigned int levels;
	u64 cr3, lstar, sysenter_eip;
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

/* The frame that a page-table entry points to, or LOUVER_NO_GFN if it is not present. */
static inline gfn_t louver_linked_table(u64 entry)
{
	return entry & _PAGE_PRESENT ? gpa_to_gfn(entry & LOUVER_ADDRESS_MASK) : LOUVER_NO_GFN;
}

/* The index of @address in a table at @level, where the last level is 1. */
static inline unsigned int louver_index(u64 address, int level)
{
	return (address >> (PAGE_SHIFT + 9 * (level - 1))) % PTRS_PER_PTE;
}

static inline bool louver_is_leaf(u64 entry, int level)
{
	return level == PG_LEVEL_4K || (level <= PG_LEVEL_1G && (entry & _PAGE_PSE));
}

/* walk.c */
bool louver_read_frame(struct kvm *kvm, gfn_t gfn, void *data, int offset, int size);
u64 *louver_read_table(struct kvm *kvm, gfn_t gfn);
bool louver_walk(struct kvm *kvm, gfn_t table, int level, u64 address, struct louver_walk *walk);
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
bool louver_has_low_supervisor_page(struct louver_vcpu *lv);

/* room.c */
bool louver_has_room(struct kvm *kvm);

/* fingerprint.c */
int louver_take_fingerprint(struct louver_vm *vm, struct louver_fingerprint *fingerprint);
bool louver_has_fingerprint(struct kvm_vcpu *vcpu, const struct louver_fingerprint *known);

/* scan.c */
int louver_find_roots(struct louver_vm *vm, struct louver_roots *search);

#endif
