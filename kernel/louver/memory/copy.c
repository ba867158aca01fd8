// SPDX-License-Identifier: GPL-2.0-only
/*
 * Runs user mode on a root page table of ours: a copy of the guest's user half, beside a kernel
 * half that maps only what is needed to leave user mode (the skeleton; gates/skeleton.c).
 *
 * Louver usually leaves CR3 as it is, and replaces tables in the EPT. A copy is for two and five
 * levels, for PAE with more than one kernel directory, and under the cr3 trackers for a root that
 * maps itself; tracking/roots.c decides. The guest never sees the copy: user mode cannot read CR3,
 * and every way out of user mode exits, since such a vCPU has no gates.
 */
#include "memory.h"

static const u32 pdpte_fields[LOUVER_PDPTES] = {
	GUEST_PDPTR0, GUEST_PDPTR1, GUEST_PDPTR2, GUEST_PDPTR3,
};

/*
 * Fills the user half of lv->root_copy from the current root, leaving out supervisor entries
 * and any that link the root itself. The root is write-protected, so the copy stays true until
 * the vCPU is next stopped.
 */
void louver_copy_user_half(struct louver_vcpu *lv)
{
	bool is_narrow = lv->layout.levels == PT32_ROOT_LEVEL;
	size_t size = louver_user_slots(lv) * (is_narrow ? sizeof(u32) : sizeof(u64));
	gfn_t root = louver_current_root(lv->vcpu);
	u64 *copy = lv->root_copy;

	lockdep_assert_held(&lv->vm->lock);
	if (lv->layout.levels == PT32E_ROOT_LEVEL)
		return;
	if (!louver_read_frame(lv->vm->kvm, root, copy, 0, size))
		memset(copy, 0, size);

	for (unsigned int i = 0; i < louver_user_slots(lv); i++) {
		u64 entry = louver_entry_for_user(louver_entry_at(copy, i, is_narrow), root);

		/* The copy is read-only. To set a flag the processor exits, which is worth it only for a page's. */
		if (entry && !(entry & _PAGE_PSE))
			entry |= _PAGE_ACCESSED;
		if (is_narrow)
			((u32 *)copy)[i] = entry;
		else
			copy[i] = entry;
	}
}

/* Turns @root from the guest's own CR3 and PDPTEs into those that user mode gets. */
void louver_user_root(struct louver_vcpu *lv, struct louver_root_registers *root)
{
	if (!lv->root_copy)
		return;
	if (lv->layout.levels != PT32E_ROOT_LEVEL) {
		root->cr3 = (root->cr3 & ~LOUVER_ADDRESS_MASK) | (LOUVER_WINDOW + LOUVER_SKELETON);
		return;
	}
	for (int i = lv->kernel_base / SZ_1G; i < LOUVER_PDPTES; i++)
		root->pdptes[i] = lv->root_copy[i] & (LOUVER_ADDRESS_MASK | _PAGE_PRESENT);
}

static void write_root(struct louver_vcpu *lv, const struct louver_root_registers *root)
{
	vmcs_writel(GUEST_CR3, root->cr3);
	for (int i = 0; i < LOUVER_PDPTES && lv->layout.levels == PT32E_ROOT_LEVEL; i++)
		__vmcs_writel(pdpte_fields[i], root->pdptes[i]);
}

/*
 * Puts the copy into the VMCS. This and louver_unload_copy() bracket the run itself, so the
 * rest of KVM sees only the guest's root.
 */
void louver_load_copy(struct louver_vcpu *lv)
{
	struct louver_root_registers root = { .cr3 = vmcs_readl(GUEST_CR3) };

	lockdep_assert_irqs_disabled();
	for (int i = 0; i < LOUVER_PDPTES && lv->layout.levels == PT32E_ROOT_LEVEL; i++)
		root.pdptes[i] = __vmcs_readl(pdpte_fields[i]);
	lv->own_root = root;
	louver_user_root(lv, &root);
	write_root(lv, &root);
}

void louver_unload_copy(struct louver_vcpu *lv)
{
	lockdep_assert_irqs_disabled();
	write_root(lv, &lv->own_root);
}
