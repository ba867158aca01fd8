// SPDX-License-Identifier: GPL-2.0-only
/*
 * Takes a protected vCPU into the guest and out again. It runs on one of two EPTs: the user
 * view, which hides the guest's kernel, or the kernel view. Its skeleton is the few kernel
 * mappings that the user view keeps, in a window of guest-physical addresses that is its own.
 * Gates are stubs that change view without a VM exit. KVM calls, in order:
 *
 *	louver_prepare()	before each entry: follow the guest's root and layout
 *	__louver_enter()	with interrupts off: choose the view
 *	__louver_leave()	with interrupts still off: put the guest's registers back
 */
#include "run.h"

#define MAX_MISREADS		64

/*
 * The control for exits on descriptor-table instructions. It is set if @wanted or if KVM needs
 * it, but not while such an instruction is being single-stepped.
 */
static u32 descriptor_exits(struct louver_vcpu *lv, bool wanted)
{
	return (wanted || louver_kvm_emulates_umip(lv->vcpu)) && !lv->step.reaches_descriptors ?
	       SECONDARY_EXEC_DESC : 0;
}

static void set_step_control(struct louver_vcpu *lv)
{
	if (lv->step.left)
		louver_set_primary_control(lv->vcpu, CPU_BASED_MONITOR_TRAP_FLAG);
	else
		louver_clear_primary_control(lv->vcpu, CPU_BASED_MONITOR_TRAP_FLAG);
}

/*
 * Sets the VMX controls that views need, or if not @ours takes them out. KVM rewrites some of
 * them as it goes, so they are set before each entry.
 */
static void set_controls(struct louver_vcpu *lv, bool ours)
{
	u32 secondary = louver_secondary_controls(lv->vcpu) &
			~(SECONDARY_EXEC_DESC | SECONDARY_EXEC_ENABLE_VMFUNC |
			  SECONDARY_EXEC_MODE_BASED_EPT_EXEC);

	secondary |= descriptor_exits(lv, ours);
	if (ours ? louver_mbec && !lv->step.runs_user_pages : louver_kvm_uses_mbec())
		secondary |= SECONDARY_EXEC_MODE_BASED_EPT_EXEC;
	if (lv->gates) {
		secondary |= SECONDARY_EXEC_ENABLE_VMFUNC;
		louver_intercept_faults(lv);
		louver_watch_cet(lv->vcpu);
	}
	louver_set_secondary_controls(lv->vcpu, secondary);
	set_step_control(lv);
	louver_set_cr3_controls(lv, ours);

	if (lv->active != ours)
		louver_intercept_sysenter_eip(lv->vcpu, ours);
	lv->active = ours;
}

static void set_gates(struct louver_vcpu *lv, struct louver_gates *gates)
{
	if (gates) {
		kref_get(&gates->references);
		vmcs_write64(VM_FUNCTION_CONTROL, VMX_VMFUNC_EPTP_SWITCHING);
		vmcs_write64(EPTP_LIST_ADDRESS, __pa(lv->window.eptp_list));
	}
	if (lv->gates && lv->gates != gates) {
		vmx_update_exception_bitmap(lv->vcpu);
		louver_release_cr4(lv->vcpu);
	}
	if (gates != lv->gates)
		lv->gate_rip = 0;
	louver_gates_put(lv->gates);
	lv->gates = gates;
	louver_restore_lstar(lv->vcpu);
}

/* Drops the vCPU's gates, and gives it KVM's own VMX controls again. */
void louver_clear_controls(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	set_gates(lv, NULL);
	set_controls(lv, false);
}

/*
 * Whether the skeleton has the user pages of another root. The pages that the guest opens to
 * user mode in its kernel half differ from one root to another. Without gates every return
 * exits, so the kernel's own roots need not count.
 */
static bool has_other_user_pages(struct louver_vcpu *lv)
{
	return lv->last_entry != louver_last_entry(lv) && (lv->gates || louver_in_user_mode());
}

/* Gates neither serve a copied root, nor begin with ENDBR64, nor keep a shadow stack. */
static bool allows_gates(struct louver_vcpu *lv, bool root_is_copied)
{
	return !root_is_copied && !lv->layout.has_cet;
}

/* Whether the skeleton must be built again, since virtual-8086 mode has come into use or gone out of it. */
static bool follow_vm86(struct louver_vcpu *lv)
{
	bool served = lv->serves_vm86;

	if (vmx_get_rflags(lv->vcpu) & X86_EFLAGS_VM) {
		lv->serves_vm86 = true;
		lv->vm86_until = jiffies + HZ;
	} else if (served && time_after(jiffies, lv->vm86_until)) {
		lv->serves_vm86 = false;
	}
	return lv->serves_vm86 != served;
}

/* Follows the vCPU's root, and builds its skeleton again if need be. Under vm->lock. */
static void update(struct louver_vcpu *lv, bool rebuild)
{
	struct louver_vm *vm = lv->vm;
	bool can_have_gates;

	lockdep_assert_held(&vm->lock);
	if (rebuild) {
		lv->must_rebuild = false;
		louver_read_layout(lv->vcpu, &lv->layout);
		lv->kernel_base = louver_kernel_base(lv->vcpu, &lv->layout);
	}
	louver_follow(lv, rebuild || lv->generation != vm->generation);
	can_have_gates = allows_gates(lv, lv->roots[0]->copied);
	if (vm->placement &&
	    (!can_have_gates || louver_plan_levels(&louver_gates_of(vm)->plan) != lv->layout.levels))
		louver_gates_remove(vm);
	else if (can_have_gates && louver_revival_is_due(lv))
		louver_gates_revive(lv);
	louver_gates_follow_tracker(vm);

	if (rebuild || lv->generation != vm->generation || lv->roots[0]->copied != !!lv->root_copy ||
	    has_other_user_pages(lv)) {
		louver_reserve_directories(vm);
		lv->generation = vm->generation;
		set_gates(lv, louver_gates_of(vm));
		louver_skeleton_build(lv);
	}
	if (lv->root_copy)
		louver_copy_user_half(lv);
}

/*
 * Has all that was derived from guest memory read again, if it is stale. Returns false once
 * reads have failed many times running: memory that stays unreadable fails KVM_RUN, as a fault
 * on it would.
 */
static bool can_read_memory(struct louver_vcpu *lv)
{
	u64 slots_read = READ_ONCE(lv->vm->slots_read);

	if (likely(slots_read == kvm_memslots(lv->vm->kvm)->generation))
		return true;
	louver_read_afresh(lv);
	return slots_read != LOUVER_MISREAD || ++lv->misreads % MAX_MISREADS;
}

/*
 * Brings the vCPU's tracked root, skeleton and controls up to date before an entry with views.
 * Called under SRCU, and may sleep.
 *
 * The tests for whether there is work need no lock. Whoever changes their answer stops the
 * vCPUs, and that sends this one through louver_sync() and back here.
 */
int louver_prepare(struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);
	struct louver_vm *vm = lv->vm;
	bool first_process, rebuild;

	lockdep_assert_held(&vcpu->mutex);
	/* In case KVM has left for user space without handling the last exit. */
	lv->in_guest = false;
	if (!can_read_memory(lv))
		return -EFAULT;

	if (lv->step.left)
		louver_check_step(lv);
	if (lv->kernel != READ_ONCE(vm->kernel_changes)) {
		lv->kernel = READ_ONCE(vm->kernel_changes);
		lv->ran_user = false;
		lv->boot_updates = 0;
	}

	if (lv->layout.levels == PT32E_ROOT_LEVEL || lv->serves_vm86)
		lv->must_rebuild |= follow_vm86(lv) && lv->gates;

	/* Only at its first process has a booting kernel set up all that the skeleton copies. */
	first_process = !lv->ran_user && vmx_get_cpl(vcpu) == 3;
	rebuild = !lv->active || first_process || lv->must_rebuild ||
		  lv->generation != READ_ONCE(vm->generation) || !louver_has_layout(vcpu, &lv->layout);

	if (rebuild || louver_must_follow(lv) || has_other_user_pages(lv) || louver_search_is_due(lv) ||
	    (louver_revival_is_due(lv) && allows_gates(lv, lv->root_copy))) {
		guard(mutex)(&vm->lock);

		/* Whoever changed these has left a request, so this entry will be called off. */
		if (!vm->protected || !vm->has_room)
			return 0;
		louver_request_l1_flush(vcpu);
		lv->ran_user |= first_process;
		if (first_process)
			louver_note_first_process(vm);
		/*
		 * Linux changes root thousands of times as it boots, and each exits until its
		 * reference root (guest/reference.c) is found. So look early.
		 */
		if (first_process || louver_search_is_due(lv) ||
		    (!lv->ran_user && is_power_of_2(++lv->boot_updates)))
			louver_tracker_start(lv);
		update(lv, rebuild);
		if (first_process && vm->required &&
		    louver_has_low_supervisor_page(lv, louver_has_shadow_root(lv)))
			louver_hold_guest(vm, LOUVER_HELD_EXPOSED);
		/*
		 * A table that could not be read counts as empty, so the next attempt searches
		 * again.
		 */
		if (first_process && READ_ONCE(vm->slots_read) == LOUVER_MISREAD)
			lv->ran_user = false;
	}
	set_controls(lv, true);
	return 0;
}

/* KVM is flushing the TLB, so the vCPU's copies of its EPT entries may be out of date too. */
void __louver_flush_tlb(struct louver_vcpu *lv)
{
	lv->window.stale = true;
}

static void redirect_syscall(struct louver_vcpu *lv)
{
	louver_override_lstar(louver_entry_gate(lv->gates, LOUVER_SYSCALL));
}

/*
 * Loads the view for this entry. It follows from the vCPU's state alone, so an exit on the way
 * into or out of the kernel needs no handling: user code runs in the user view, and all else,
 * injected events too, in the kernel view.
 */
static void choose_view(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	enum louver_view view;
	bool injecting;

	if (lv->window.stale) {
		lv->window.stale = false;
		louver_window_mirror(lv);
		louver_drop_root_views(&lv->window);
		for (view = 0; view < LOUVER_VIEWS; view++)
			ept_sync_context(lv->window.eptp_list[view]);
	}
	if (lv->window.has_missed)
		louver_window_mirror_missed(lv);

	injecting = louver_is_injecting();
	view = louver_in_user_mode() && !injecting ? LOUVER_USER_VIEW : LOUVER_KERNEL_VIEW;
	vmcs_write64(EPT_POINTER, view == LOUVER_USER_VIEW ? louver_user_eptp(lv) : lv->window.eptp_list[view]);
	lv->on_copy = view == LOUVER_USER_VIEW && lv->root_copy;

	if (lv->syscall_gated)
		redirect_syscall(lv);
	/*
	 * Go back into an exit gate that the vCPU was rolled out of. Otherwise each host
	 * interrupt in one would cost another exit, at the guest's own return.
	 */
	if (lv->gate_rip && !injecting && !vmx_get_cpl(vcpu) &&
	    kvm_rip_read(vcpu) == lv->origin_rip)
		kvm_rip_write(vcpu, lv->gate_rip);
	lv->gate_rip = 0;

	if (READ_ONCE(lv->vm->mitigations))
		louver_mitigate(vcpu, READ_ONCE(lv->vm->mitigations), view);
}

/*
 * Enters a vCPU that runs no kernel which can be isolated. Loads of the IDT exit, since that of
 * a kernel's is the last moment to give the vCPU its views. If the guest requires protection,
 * the sentry (sentry.c) makes an entry to user mode exit too.
 */
static void enter_without_views(struct louver_vcpu *lv)
{
	bool is_watched = louver_is_watched_for_processes(lv);
	/* No kernel runs a process without a TSS to come back by, and few loaders have one. */
	bool needs_sentry = is_watched && vmcs_readl(GUEST_TR_BASE);
	u32 secondary = louver_secondary_controls(lv->vcpu) & ~SECONDARY_EXEC_DESC;

	/* An event's delivery reads the GDT, which the sentry takes away. So step it instead. */
	if (needs_sentry && louver_is_injecting())
		louver_step(lv, LOUVER_EXIT_DESCRIPTOR);
	secondary |= descriptor_exits(lv, is_watched || louver_levels(lv->vcpu));
	louver_set_secondary_controls(lv->vcpu, secondary);
	set_step_control(lv);

	lv->sentry.is_posted = false;
	if (needs_sentry && !lv->step.left)
		louver_post_sentry(lv);
}

/*
 * Keeps PEBS off while the vCPU has views. The processor writes PEBS records through the
 * guest's page tables, into a buffer that the user view lacks, and the fault would end the
 * guest. KVM gives no guest BTS, which does the same.
 */
void __louver_filter_perf_msrs(struct kvm_vcpu *vcpu, struct perf_guest_switch_msr *msrs, int count)
{
	for (int i = 0; i < count && louver_has_views(vcpu); i++)
		if (msrs[i].msr == MSR_IA32_PEBS_ENABLE)
			msrs[i].guest = 0;
}

void __louver_enter(struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	lockdep_assert_irqs_disabled();
	if (!lv->active) {
		enter_without_views(lv);
		return;
	}

	/* After an exit that KVM's fast path took, the vCPU goes on where it was. */
	if (!lv->in_guest)
		choose_view(lv);
	lv->in_guest = true;
	lv->misreads = 0;

	if (lv->on_copy)
		louver_load_copy(lv);
	if (lv->sysenter_gated)
		vmcs_writel(GUEST_SYSENTER_EIP, louver_entry_gate(lv->gates, LOUVER_SYSENTER));
}

void __louver_leave(struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	lockdep_assert_irqs_disabled();
	if (!lv->active) {
		if (lv->sentry.is_posted)
			louver_lift_sentry(lv);
		return;
	}
	if (lv->on_copy)
		louver_unload_copy(lv);
	if (lv->sysenter_gated)
		vmcs_writel(GUEST_SYSENTER_EIP, lv->layout.sysenter_eip);
	/*
	 * KVM takes it that CR3 has not changed while its loads exit, but a CR3-target does not
	 * exit.
	 */
	if (lv->targets)
		louver_reread_cr3(vcpu);
	if (lv->targets || READ_ONCE(lv->vm->known_count))
		WRITE_ONCE(lv->running_root, louver_current_root(lv->vcpu));
}
