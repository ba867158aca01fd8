// SPDX-License-Identifier: GPL-2.0-only
/*
 * Finds supervisor pages among a process's own addresses. Louver hides only the kernel's half
 * of the address space, so Meltdown could read such pages, and `louver vm protect` refuses a
 * guest that has them. A required guest, whose processes may never run unprotected, must not
 * run such a process while it waits for that verdict. So the module makes the same bounded
 * search.
 */
#include "guest.h"

/* A kernel with such pages shows them in its first tables. */
#define MAX_TABLES 64

struct search {
	struct kvm *kvm;
	unsigned int tables_left;
	bool is_narrow;
};

static bool is_in_table(struct search *search, gfn_t table, int level, bool user);

static bool is_under_entry(struct search *search, u64 entry, int level, bool user)
{
	if (!(entry & _PAGE_PRESENT))
		return false;
	user &= !!(entry & _PAGE_USER);
	return louver_is_leaf(entry, level) ? !user :
	       is_in_table(search, louver_linked_table(entry), level - 1, user);
}

static bool is_among(struct search *search, const u64 *entries, unsigned int count, int level, bool user)
{
	for (unsigned int i = 0; i < count; i++)
		if (is_under_entry(search, louver_entry_at(entries, i, search->is_narrow), level, user))
			return true;
	return false;
}

static bool is_in_table(struct search *search, gfn_t table, int level, bool user)
{
	u64 *entries __free(kfree) = NULL;

	if (!search->tables_left)
		return false;
	search->tables_left--;
	entries = louver_read_table(search->kvm, table);
	return is_among(search, entries, PTRS_PER_PTE << search->is_narrow, level, user);
}

static bool is_on_root(struct louver_vcpu *lv, bool has_shadow)
{
	u64 *root __free(kfree) = NULL;
	struct search search = { lv->vm->kvm, MAX_TABLES, lv->layout.levels == PT32_ROOT_LEVEL };

	if (lv->layout.levels == PT32E_ROOT_LEVEL) {
		for (unsigned int i = 0; i < lv->kernel_base / SZ_1G; i++)
			if (is_under_entry(&search, kvm_pdptr_read(lv->vcpu, i) | _PAGE_USER, PT32E_ROOT_LEVEL, true))
				return true;
		return false;
	}
	root = louver_read_table(search.kvm, louver_current_root(lv->vcpu));
	for (unsigned int i = 0; has_shadow && i < LOUVER_KERNEL_SLOTS; i++)
		root[i] = louver_entry_for_user(root[i], louver_current_root(lv->vcpu));
	return is_among(&search, lv->root_copy ?: root, louver_user_slots(lv), lv->layout.levels, true);
}

/* Whether the root that user mode is about to get maps such a page. May stop the vCPUs. */
bool louver_has_low_supervisor_page(struct louver_vcpu *lv, bool has_shadow)
{
	lockdep_assert_held(&lv->vm->lock);
	if (!is_on_root(lv, has_shadow))
		return false;
	/* Another vCPU may have reused a table during that search, so confirm with all stopped. */
	louver_stop_vcpus(lv->vm);
	return is_on_root(lv, has_shadow);
}
