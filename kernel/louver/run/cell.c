// SPDX-License-Identifier: GPL-2.0-only
/*
 * Views for a cell: a VM whose owner isolates parts of it from each other, and asks for this by
 * LOUVER_CAP_CELL_VIEWS. It is apart from the protection of a guest's kernel. A view is an EPT
 * that the guest selects by VMFUNC. In view N, the GiB at the base shows the Nth GiB after it.
 * That only renames the VM's own memory, so it needs no privilege. What it isolates is the
 * guest's affair.
 *
 * A view is a copy of the top two levels of KVM's EPT. All that is below them, and so every
 * leaf, stays KVM's. The copies name those tables without holding them, which is safe as a TLB
 * entry is: KVM frees a table only after a flush or a change of root, and either empties the
 * EPTP list before the next entry.
 */
#include "run.h"

#define CELL_SPAN	(PTRS_PER_PTE * (gpa_t)SZ_1G)

/* One vCPU's views. Only the holder of vcpu->mutex touches them. */
struct louver_cell {
	gpa_t base;
	unsigned int views, view;	/* how many there are, and the current one */
	/* KVM's root, when the list was last emptied. A flush voids it. */
	hpa_t root;
	/*
	 * VMFUNC's list. Zero for a view whose copy is out of date, so that a VMFUNC to it
	 * exits.
	 */
	u64 *eptp_list;
	/* Two pages for each view that has been used: the PML4, and its one table. */
	u64 *tables[] __counted_by(views);
};

static struct louver_cell *to_cell(struct kvm_vcpu *vcpu)
{
	return louver_anchor(vcpu)->cell;
}

static bool is_table(u64 entry)
{
	return (entry & VMX_EPT_READABLE_MASK) && !(entry & PT_PAGE_SIZE_MASK);
}

static int use_view(struct louver_cell *cell, unsigned int view)
{
	if (!cell->tables[view]) {
		u64 *tables = (u64 *)__get_free_pages(GFP_KERNEL_ACCOUNT | __GFP_ZERO, 1);

		if (!tables)
			return -ENOMEM;
		tables[0] = __pa(tables + PTRS_PER_PTE) | VMX_EPT_RWX_MASK | LOUVER_EPT_USER_EXECUTE;
		cell->tables[view] = tables;
	}
	cell->view = view;
	return 0;
}

/* KVM's table for the first 512 GiB, or NULL. */
static const u64 *shared_table(struct kvm_vcpu *vcpu)
{
	const u64 *table = __va(louver_ept_root(vcpu));

	lockdep_assert_in_rcu_reader();
	for (int level = louver_ept_levels(vcpu); table && level > PG_LEVEL_1G; level--) {
		u64 entry = READ_ONCE(table[0]);

		table = is_table(entry) ? __va(entry & LOUVER_ADDRESS_MASK) : NULL;
	}
	return table;
}

/*
 * Copies KVM's table into the current view. A leaf is left out, since the processor would mark
 * the copy dirty.
 */
static void mirror(struct kvm_vcpu *vcpu, struct louver_cell *cell)
{
	u64 *copy = cell->tables[cell->view] + PTRS_PER_PTE;
	unsigned int first = cell->base / SZ_1G;
	const u64 *shared = shared_table(vcpu);

	for (int i = 0; i < PTRS_PER_PTE; i++) {
		u64 entry = shared ? READ_ONCE(shared[i]) : 0;

		copy[i] = is_table(entry) ? entry : 0;
	}
	copy[first] = copy[first + cell->view];
	cell->eptp_list[cell->view] = louver_eptp(vcpu, cell->tables[cell->view]);
	ept_sync_context(cell->eptp_list[cell->view]);
}

void louver_cell_flush_tlb(struct louver_cell *cell)
{
	cell->root = INVALID_PAGE;
}

/* Loads the current view for a VM entry. A nested VM has a VMCS of its own, which gets no views. */
void louver_cell_enter(struct kvm_vcpu *vcpu)
{
	struct louver_cell *cell = to_cell(vcpu);

	lockdep_assert_irqs_disabled();
	if (is_guest_mode(vcpu))
		return;
	if (cell->root != louver_ept_root(vcpu)) {
		cell->root = louver_ept_root(vcpu);
		memset64(cell->eptp_list, 0, cell->views);
	}
	if (!cell->eptp_list[cell->view])
		mirror(vcpu, cell);
	vmcs_write64(EPT_POINTER, cell->eptp_list[cell->view]);
	/* KVM clears this bit whenever it recomputes these controls. */
	louver_set_secondary_controls(vcpu, louver_secondary_controls(vcpu) | SECONDARY_EXEC_ENABLE_VMFUNC);
}

/* Finds out after a VM exit which view the guest has switched to. */
void louver_cell_leave(struct kvm_vcpu *vcpu)
{
	struct louver_cell *cell = to_cell(vcpu);
	u64 eptp = vmcs_read64(EPT_POINTER);

	lockdep_assert_irqs_disabled();
	for (int view = 0; view < cell->views && cell->eptp_list[cell->view] != eptp; view++)
		if (cell->eptp_list[view] == eptp)
			cell->view = view;
}

static int handle_vmfunc(struct kvm_vcpu *vcpu, struct louver_cell *cell)
{
	u32 function = louver_rax(vcpu), view = louver_rcx(vcpu);

	if (function || view >= cell->views) {
		kvm_queue_exception(vcpu, UD_VECTOR);
		return 1;
	}
	return use_view(cell, array_index_nospec(view, cell->views)) ?:
	       kvm_skip_emulated_instruction(vcpu);
}

static bool is_in_huge_page(struct kvm_vcpu *vcpu, gpa_t gpa)
{
	const u64 *shared;

	guard(rcu)();
	shared = VALID_PAGE(louver_ept_root(vcpu)) ? shared_table(vcpu) : NULL;
	return shared && (READ_ONCE(shared[gpa / SZ_1G]) & PT_PAGE_SIZE_MASK);
}

static int handle_violation(struct kvm_vcpu *vcpu, struct louver_cell *cell)
{
	unsigned long access = vmx_get_exit_qual(vcpu);
	u64 error_code = (access & EPT_VIOLATION_ACC_WRITE ? PFERR_WRITE_MASK : 0) |
			 (access & EPT_VIOLATION_ACC_INSTR ? PFERR_FETCH_MASK : 0);
	gpa_t gpa = vmcs_read64(GUEST_PHYSICAL_ADDRESS);
	gpa_t meant = gpa - cell->base < SZ_1G ? gpa + cell->view * (gpa_t)SZ_1G : gpa;

	if (gpa >= CELL_SPAN || is_in_huge_page(vcpu, meant))
		return -EFAULT;
	/* KVM adds tables without a flush, so an empty entry in the copy may be out of date. */
	if (!cell->tables[cell->view][PTRS_PER_PTE + gpa / SZ_1G])
		cell->eptp_list[cell->view] = 0;
	if (meant == gpa)
		return LOUVER_NOT_OURS;
	louver_keep_nmis_blocked(vcpu);
	return louver_fault_in(vcpu, meant, error_code) ?: 1;
}

int louver_cell_handle_exit(struct kvm_vcpu *vcpu, fastpath_t fastpath)
{
	if (is_guest_mode(vcpu) || louver_needs_no_handler(vcpu, fastpath))
		return LOUVER_NOT_OURS;
	switch (louver_exit_reason(vcpu)) {
	case EXIT_REASON_VMFUNC:
		return handle_vmfunc(vcpu, to_cell(vcpu));
	case EXIT_REASON_EPT_VIOLATION:
		return handle_violation(vcpu, to_cell(vcpu));
	default:
		return LOUVER_NOT_OURS;
	}
}

void louver_cell_free(struct kvm_vcpu *vcpu)
{
	struct louver_cell *cell = to_cell(vcpu);

	if (!cell)
		return;
	louver_anchor(vcpu)->cell = NULL;
	louver_update_hooks(vcpu);
	for (int view = 0; view < cell->views; view++)
		free_pages((unsigned long)cell->tables[view], 1);
	free_page((unsigned long)cell->eptp_list);
	kfree(cell);
}

/* Ends the views of a vCPU that is about to be protected. It goes on with what view 0 showed. */
void louver_cell_disable(struct kvm_vcpu *vcpu)
{
	lockdep_assert_held(&vcpu->mutex);
	if (!to_cell(vcpu))
		return;
	louver_set_secondary_controls(vcpu, louver_secondary_controls(vcpu) & ~SECONDARY_EXEC_ENABLE_VMFUNC);
	vmcs_write64(VM_FUNCTION_CONTROL, 0);
	louver_cell_free(vcpu);
	kvm_mmu_reset_context(vcpu);
}

/* The most views that a cell can have on this host. */
int louver_cell_views(void)
{
	return louver_host_can_have_cells() ? LOUVER_MAX_CELL_VIEWS : 0;
}

/* Serves KVM_ENABLE_CAP, whose arguments are the base and the number of views. */
int louver_cell_enable(struct kvm_vcpu *vcpu, const struct kvm_enable_cap *request)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	u64 base = request->args[0], views = request->args[1];
	struct louver_cell *cell;

	lockdep_assert_held(&vcpu->mutex);
	if (!views || views > louver_cell_views() || !IS_ALIGNED(base, SZ_1G) ||
	    base > CELL_SPAN - views * SZ_1G || request->args[2] || request->args[3])
		return -EINVAL;
	/* The operator's protection comes first. If that begins later, it ends these views. */
	if (to_louver_vcpu(vcpu) || to_cell(vcpu) || is_guest_mode(vcpu) ||
	    (vm && (READ_ONCE(vm->protected) || READ_ONCE(vm->standing_by))))
		return -EBUSY;

	cell = kzalloc(struct_size(cell, tables, views), GFP_KERNEL_ACCOUNT);
	if (!cell)
		return -ENOMEM;
	cell->views = views;
	cell->base = base;
	cell->root = INVALID_PAGE;
	cell->eptp_list = (u64 *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
	louver_anchor(vcpu)->cell = cell;
	if (!cell->eptp_list || use_view(cell, 0)) {
		louver_cell_free(vcpu);
		return -ENOMEM;
	}
	louver_update_hooks(vcpu);
	vmcs_write64(EPTP_LIST_ADDRESS, __pa(cell->eptp_list));
	vmcs_write64(VM_FUNCTION_CONTROL, VMX_VMFUNC_EPTP_SWITCHING);
	return 0;
}
