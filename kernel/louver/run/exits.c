// SPDX-License-Identifier: GPL-2.0-only
/*
 * Handles the VM exits that Louver causes, and returns LOUVER_NOT_OURS for all others.
 *
 * Most are violations in one of the two EPTs: the user view, which hides the guest's kernel, or
 * the kernel view, in which user code cannot run. A crossing between user mode and the kernel
 * exits unless a gate, a stub with VMFUNC, makes it. Such an exit only has to resume, since
 * entry.c chooses the view at each entry. The window is the guest-physical range of Louver's
 * own pages. @in_gate means that the exit came in a gate, and that louver_unwind() has since
 * moved RIP out of it.
 */
#include "run.h"

/* Of an EPT violation's qualification: the entry lets the kernel run the page. */
#define VIOLATION_EXECUTABLE BIT(5)

struct violation {
	gpa_t gpa;
	gfn_t gfn;
	unsigned long qualification;
	enum louver_view view;
	bool user;		/* at CPL 3 */
	bool in_event;		/* while an event was being delivered */
};

static void count(struct louver_vcpu *lv, int cause)
{
	/*
	 * Against L1TF: handling a crossing touches only what the guest may know. Any other
	 * cause touches far more.
	 */
	if (cause != LOUVER_EXIT_ENTRY && cause != LOUVER_EXIT_RETURN)
		louver_request_l1_flush(lv->vcpu);
	atomic64_inc(&lv->vm->exits[cause]);
	lv->traps[lv->trap_count++ % LOUVER_MAX_TRAPS] =
		(struct louver_trap){ kvm_rip_read(lv->vcpu), cause };
}

static int resume(struct louver_vcpu *lv, int cause)
{
	count(lv, cause);
	return LOUVER_RESUME;
}

static int emulate(struct louver_vcpu *lv, int cause)
{
	count(lv, cause);
	return louver_emulate(lv->vcpu);
}

static int shut_down(struct louver_vcpu *lv)
{
	kvm_make_request(KVM_REQ_TRIPLE_FAULT, lv->vcpu);
	return LOUVER_RESUME;
}

/* Handles an access to the window in the kernel view, other than the running of a gate. */
static int handle_kernel_in_window(struct louver_vcpu *lv, const struct violation *v)
{
	bool reads_code = lv->gates &&
			  vmcs_readl(GUEST_LINEAR_ADDRESS) - lv->gates->address < LOUVER_OPERANDS &&
			  !(v->qualification & (EPT_VIOLATION_ACC_WRITE | EPT_VIOLATION_ACC_INSTR));

	if (reads_code && !lv->window.shows_code) {
		lv->window.shows_code = true;
		lv->must_rebuild = true;
		return resume(lv, LOUVER_EXIT_READ);
	}
	/* Any other access does what it would without Louver, where no memory lies there. */
	return v->in_event ? shut_down(lv) : emulate(lv, LOUVER_EXIT_READ);
}

static int emulate_port_access(struct louver_vcpu *lv)
{
	kvm_clear_exception_queue(lv->vcpu);
	count(lv, LOUVER_EXIT_DESCRIPTOR);
	return louver_emulate_port_access(lv->vcpu);
}

/*
 * Whether the exit came in the delivery of a #GP for a process's port I/O. Our copy of the TSS
 * permits no port, but the guest's may. So wherever that delivery exits, even at a GDT that the
 * view has yet to map, KVM must not inject the #GP again.
 */
static bool is_refused_port(struct louver_vcpu *lv, const struct violation *v)
{
	return v->in_event && v->user && v->view == LOUVER_USER_VIEW &&
	       louver_will_reinject_gp0(lv->vcpu) && louver_decode_port_access(lv->vcpu);
}

static int handle_window(struct louver_vcpu *lv, const struct violation *v)
{
	if (v->view == LOUVER_KERNEL_VIEW)
		return handle_kernel_in_window(lv, v);
	/* The processor wants to set a flag of a page that a copied root maps itself. */
	if (lv->root_copy && v->gfn == gpa_to_gfn(LOUVER_WINDOW + LOUVER_SKELETON) && v->user && !v->in_event) {
		count(lv, LOUVER_EXIT_WRITE);
		return louver_handle_store(lv, louver_current_root(lv->vcpu), true);
	}
	/* If the GDT's page shows the TSS too, a call through a gate gets as far as the kernel's stack. */
	if (v->user && (!v->in_event || louver_will_reinject_supervisor_fault(lv->vcpu)) &&
	    louver_call_through_gate(lv))
		return resume(lv, LOUVER_EXIT_ENTRY);
	if (!v->user || v->in_event)
		return resume(lv, LOUVER_EXIT_ENTRY);
	if (louver_decode_port_access(lv->vcpu))
		return emulate_port_access(lv);
	/*
	 * Any other instruction has read a GDT that shares its page with both the IDT and the
	 * TSS.
	 */
	return emulate(lv, LOUVER_EXIT_DESCRIPTOR);
}

static int handle_kernel_fetch(struct louver_vcpu *lv, const struct violation *v)
{
	enum louver_fetch result = LOUVER_FETCH_RETRY;

	if (!kvm_is_visible_gfn(lv->vm->kvm, v->gfn))
		return LOUVER_NOT_OURS;

	guard(mutex)(&lv->vm->lock);
	if (lv->vm->protected)
		result = louver_grant(lv, vmcs_readl(GUEST_LINEAR_ADDRESS), v->gfn);

	if (result == LOUVER_FETCH_NEW_ROOT) {
		louver_know_root(lv->vm, louver_current_root(lv->vcpu));
		result = louver_grant(lv, vmcs_readl(GUEST_LINEAR_ADDRESS), v->gfn);
	}
	if (result == LOUVER_FETCH_STEP)
		louver_step_user_page(lv, v->gfn);
	if (result == LOUVER_FETCH_STALE)
		kvm_make_request(KVM_REQ_TLB_FLUSH_GUEST, lv->vcpu);
	return resume(lv, LOUVER_EXIT_EXECUTE);
}

/*
 * Handles a fetch that the view forbids. Mostly that is a crossing, or kernel code that has not
 * run before. Otherwise a process is running a frame that was taken for the kernel's.
 */
static int handle_fetch(struct louver_vcpu *lv, const struct violation *v, bool overlaid)
{
	if (v->view == LOUVER_KERNEL_VIEW)
		return v->user ? resume(lv, LOUVER_EXIT_RETURN) : handle_kernel_fetch(lv, v);
	if (!v->user)
		return resume(lv, LOUVER_EXIT_ENTRY);
	if (overlaid)
		return emulate(lv, LOUVER_EXIT_EXECUTE);

	scoped_guard(mutex, &lv->vm->lock)
		louver_revoke_frame(lv->vm, v->gfn);
	return resume(lv, LOUVER_EXIT_EXECUTE);
}

/*
 * Takes the jumps to gates out of the kernel's text, so that the instruction at RIP reads, and
 * is, the guest's own.
 */
static void bypass_patches(struct louver_vcpu *lv)
{
	guard(mutex)(&lv->vm->lock);
	louver_set_text_reader(lv, kvm_rip_read(lv->vcpu) ?: 1);
	lv->gate_rip = 0;
}

/*
 * Handles an access to a root that the user view lacks (memory/rootviews.c), other than a process's
 * write or fetch at its own. Mostly the frame has been freed, and is the process's page now.
 */
static int handle_absent_root(struct louver_vcpu *lv, const struct violation *v, bool is_own)
{
	/* The next entry takes the kernel view, or the root's own, which the process has left by VMFUNC. */
	if (!v->user || v->in_event)
		return resume(lv, LOUVER_EXIT_ENTRY);
	if (is_own)
		return resume(lv, LOUVER_EXIT_VMFUNC);

	guard(mutex)(&lv->vm->lock);
	/* If it were forgotten, its own vCPU would have it known again before this one got to it. */
	if (louver_keeps_root(lv->vm, v->gfn))
		louver_step_load(lv, v->gfn);
	return resume(lv, LOUVER_EXIT_READ);
}

static bool permits(const struct louver_mapping *mapping, unsigned long access)
{
	return !mapping->is_absent && !((access & EPT_VIOLATION_ACC_READ) && mapping->no_read) &&
	       !((access & EPT_VIOLATION_ACC_WRITE) && mapping->no_write) &&
	       !((access & EPT_VIOLATION_ACC_INSTR) && mapping->no_execute);
}

/*
 * Handles an EPT violation in a gate. The instruction that faulted is no longer at RIP, so it
 * cannot be emulated. Either the page can simply be mapped, or the guest's own code takes over.
 */
static int handle_gate_violation(struct louver_vcpu *lv, const struct violation *v,
				 const struct louver_mapping *mapping)
{
	u64 error_code = v->qualification & EPT_VIOLATION_ACC_WRITE ? PFERR_WRITE_MASK : 0;

	if (!louver_in_window(v->gpa) && permits(mapping, v->qualification) &&
	    !louver_fault_in(lv->vcpu, v->gpa, error_code))
		return LOUVER_RESUME;

	if (lv->gate_rip)
		bypass_patches(lv);
	return resume(lv, LOUVER_EXIT_RETURN);
}

/*
 * Whether a process has reached for a device. KVM looks for MMIO entries in the kernel view alone, so the
 * user view has none, and its way to them would be a whole page fault each time. With a dirty ring it
 * takes that way, since louver_emulate() cuts string instructions short in a way that MMIO cannot resume.
 */
static bool is_process_mmio(struct louver_vcpu *lv, const struct violation *v)
{
	const unsigned long translated = EPT_VIOLATION_GVA_IS_VALID | EPT_VIOLATION_GVA_TRANSLATED;

	return v->view == LOUVER_USER_VIEW && v->user && !v->in_event && !louver_in_window(v->gpa) &&
	       (v->qualification & (translated | EPT_VIOLATION_ACC_INSTR)) == translated &&
	       !gfn_to_memslot(lv->vm->kvm, v->gfn) && !louver_has_dirty_ring(lv->vcpu);
}

static bool is_in_user_view(struct louver_vcpu *lv)
{
	return vmcs_read64(EPT_POINTER) != lv->window.eptp_list[LOUVER_KERNEL_VIEW];
}

static int handle_violation(struct louver_vcpu *lv, bool in_gate)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	bool in_user_view = is_in_user_view(lv);
	struct violation v = {
		.gpa = vmcs_read64(GUEST_PHYSICAL_ADDRESS),
		.qualification = vmx_get_exit_qual(vcpu),
		.view = in_user_view ? LOUVER_USER_VIEW : LOUVER_KERNEL_VIEW,
		.user = vmx_get_cpl(vcpu) == 3,
		.in_event = louver_exited_in_event(vcpu),
	};
	struct louver_mapping mapping;

	louver_keep_nmis_blocked(vcpu);
	v.gfn = gpa_to_gfn(v.gpa);
	if (is_process_mmio(lv, &v)) {
		louver_request_l1_flush(vcpu);
		return louver_emulate(vcpu);
	}
	scoped_guard(read_lock, &vcpu->kvm->mmu_lock)
		mapping = louver_frame_mapping(vcpu->kvm, v.view, v.gfn);
	/* MBEC keeps a page that the kernel view lets run from running as a user page. */
	if (louver_mbec && !in_user_view && !lv->step.runs_user_pages &&
	    (v.user || (v.qualification & VIOLATION_EXECUTABLE)))
		mapping.no_execute = true;
	louver_window_note_fault(lv, v.gpa);

	if (in_gate)
		return handle_gate_violation(lv, &v, &mapping);
	if (is_refused_port(lv, &v))
		return emulate_port_access(lv);
	if (louver_in_window(v.gpa))
		return handle_window(lv, &v);
	if (permits(&mapping, v.qualification))
		return LOUVER_NOT_OURS;
	if (mapping.is_absent) {
		bool is_own = lv->layout.levels == PT64_ROOT_4LEVEL && v.gfn == louver_current_root(vcpu);

		if (!is_own || !(v.qualification & (EPT_VIOLATION_ACC_WRITE | EPT_VIOLATION_ACC_INSTR)))
			return handle_absent_root(lv, &v, is_own);
	}
	if (v.qualification & EPT_VIOLATION_ACC_INSTR)
		return handle_fetch(lv, &v, mapping.overlay);
	if (v.qualification & EPT_VIOLATION_ACC_WRITE) {
		count(lv, LOUVER_EXIT_WRITE);
		return louver_handle_store(lv, v.gfn, in_user_view && mapping.overlay);
	}
	bypass_patches(lv);
	return resume(lv, LOUVER_EXIT_READ);
}

static int handle_cr_access(struct louver_vcpu *lv)
{
	const unsigned long mov_to_cr3 = 3, register_and_type = 0x3f;
	unsigned long qualification = vmx_get_exit_qual(lv->vcpu);
	unsigned long value;

	if ((qualification & register_and_type) != mov_to_cr3)
		return LOUVER_NOT_OURS;
	count(lv, LOUVER_EXIT_ROOT);
	value = kvm_register_read(lv->vcpu, (qualification >> 8) & 15);
	lv->cr3_operand = value;
	WRITE_ONCE(lv->must_follow, true);
	return kvm_complete_insn_gp(lv->vcpu, kvm_set_cr3(lv->vcpu, value));
}

static int handle_descriptor_access(struct louver_vcpu *lv)
{
	/* KVM must refuse the process, as the processor would if it had UMIP. */
	if (louver_kvm_emulates_umip(lv->vcpu) && vmx_get_cpl(lv->vcpu)) {
		count(lv, LOUVER_EXIT_DESCRIPTOR);
		return LOUVER_NOT_OURS;
	}
	if (lv->active && !lv->step.left && louver_load_ldt(lv)) {
		count(lv, LOUVER_EXIT_DESCRIPTOR);
		return kvm_skip_emulated_instruction(lv->vcpu);
	}
	louver_step_descriptor_access(lv);
	return resume(lv, LOUVER_EXIT_DESCRIPTOR);
}

static int handle_step(struct louver_vcpu *lv)
{
	count(lv, lv->step.cause);
	louver_stepped(lv);
	return LOUVER_RESUME;
}

/*
 * Handles a VMFUNC that failed. A process's bad index gets #UD, as on stock KVM. After one in a
 * gate, RIP is no longer at the VMFUNC, and the guest's own code takes over.
 */
static int handle_vmfunc(struct louver_vcpu *lv, bool in_gate)
{
	if (!in_gate)
		kvm_queue_exception(lv->vcpu, UD_VECTOR);
	else if (lv->gate_rip)
		bypass_patches(lv);
	return resume(lv, LOUVER_EXIT_VMFUNC);
}

/*
 * Reports whether an exit gate ran with interrupts on; see emit_probe() in gates/returns.c.
 * Returns whether the exit was the probe's own, and so needs nothing more.
 */
static bool take_probe(struct louver_vcpu *lv)
{
	bool interrupts_on = vmx_get_rflags(lv->vcpu) & X86_EFLAGS_IF;
	bool is_probe = louver_exit_reason(lv->vcpu) == EXIT_REASON_EXCEPTION_NMI &&
			is_icebp(vmx_get_intr_info(lv->vcpu));

	if (is_probe || interrupts_on) {
		guard(mutex)(&lv->vm->lock);
		louver_gates_probed(lv, lv->probed_gate, interrupts_on);
	}
	lv->probed_gate = -1;
	return is_probe;
}

/* Handles an exception that the guest's own code has raised, perhaps only because of the user view. */
static int handle_own_exception(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;

	if (is_in_user_view(lv)) {
		/* Only a call gate takes a 32-bit process to the kernel's own code without an exit. */
		if (louver_is_ungated_event(vcpu) || (louver_has_32_bit_gates(lv) && !vmx_get_cpl(vcpu)))
			return resume(lv, LOUVER_EXIT_ENTRY);
		if (louver_is_process_gp0(vcpu) && louver_decode_port_access(vcpu))
			return emulate_port_access(lv);
	}
	if (is_gp_fault(vmx_get_intr_info(vcpu)) && louver_kvm_wants_gp())
		return LOUVER_NOT_OURS;
	louver_reflect_fault(vcpu);
	return resume(lv, LOUVER_EXIT_EXECUTE);
}

/*
 * Handles an exception that faults.c has made exit. A page fault in a gate ends the gates, which
 * is always safe. After any other there, the guest's own instruction takes over, and faults where
 * its kernel expects that.
 */
static int handle_exception(struct louver_vcpu *lv, bool in_gate)
{
	struct kvm_vcpu *vcpu = lv->vcpu;

	if (!louver_has_intercepted(lv))
		return LOUVER_NOT_OURS;
	if (!in_gate)
		return handle_own_exception(lv);
	if (is_page_fault(vmx_get_intr_info(vcpu))) {
		/* The guest has a second copy of its text's tables, as KPTI does. */
		guard(mutex)(&lv->vm->lock);
		louver_gates_remove(lv->vm);
	} else if (lv->gate_rip) {
		bypass_patches(lv);
	}
	return resume(lv, LOUVER_EXIT_EXECUTE);
}

static int dispatch(struct louver_vcpu *lv, bool in_gate)
{
	switch (louver_exit_reason(lv->vcpu)) {
	case EXIT_REASON_EPT_VIOLATION:
		return handle_violation(lv, in_gate);
	case EXIT_REASON_EPT_MISCONFIG:
		/* The vCPU's copy of an MMIO entry may have outlived KVM's. */
		louver_window_note_fault(lv, vmcs_read64(GUEST_PHYSICAL_ADDRESS));
		return LOUVER_NOT_OURS;
	case EXIT_REASON_CR_ACCESS:
		return handle_cr_access(lv);
	case EXIT_REASON_GDTR_IDTR:
	case EXIT_REASON_LDTR_TR:
		return handle_descriptor_access(lv);
	case EXIT_REASON_EXCEPTION_NMI:
		return handle_exception(lv, in_gate);
	case EXIT_REASON_MONITOR_TRAP_FLAG:
		return handle_step(lv);
	case EXIT_REASON_VMFUNC:
		return handle_vmfunc(lv, in_gate);
	default:
		return LOUVER_NOT_OURS;
	}
}

static int dispatch_without_views(struct louver_vcpu *lv)
{
	switch (louver_exit_reason(lv->vcpu)) {
	case EXIT_REASON_GDTR_IDTR:
	case EXIT_REASON_LDTR_TR:
		return handle_descriptor_access(lv);
	case EXIT_REASON_MONITOR_TRAP_FLAG:
		return handle_step(lv);
	case EXIT_REASON_EXCEPTION_NMI:
		if (!louver_met_sentry(lv))
			return LOUVER_NOT_OURS;
		louver_step(lv, LOUVER_EXIT_DESCRIPTOR);
		return resume(lv, LOUVER_EXIT_DESCRIPTOR);
	default:
		return LOUVER_NOT_OURS;
	}
}

/* Sees each exit before KVM does. Returns as an exit handler does, or LOUVER_NOT_OURS. */
int __louver_handle_exit(struct kvm_vcpu *vcpu, fastpath_t fastpath)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);
	bool in_gate;

	lockdep_assert_held(&vcpu->mutex);
	if (!lv->in_guest) {
		/* Any exit may end in user mode, as a task switch does once KVM has emulated it. */
		if (louver_is_watched_for_processes(lv))
			kvm_make_request(KVM_REQ_LOUVER, vcpu);
		return louver_needs_no_handler(vcpu, fastpath) ? LOUVER_NOT_OURS : dispatch_without_views(lv);
	}
	lv->in_guest = false;

	in_gate = louver_unwind(lv);
	if (!in_gate && louver_has_32_bit_gates(lv) && is_in_user_view(lv))
		louver_finish_far_call(lv);
	if (lv->reader_rip && lv->reader_rip != kvm_rip_read(vcpu)) {
		guard(mutex)(&lv->vm->lock);
		louver_set_text_reader(lv, 0);
	}
	/* Single-stepping through a gate would be rolled back to the same place at each step. */
	if (lv->gate_rip && (vmx_get_rflags(vcpu) & X86_EFLAGS_TF))
		bypass_patches(lv);

	if (lv->probed_gate >= 0 && take_probe(lv))
		return resume(lv, LOUVER_EXIT_EXECUTE);
	return louver_needs_no_handler(vcpu, fastpath) ? LOUVER_NOT_OURS : dispatch(lv, in_gate);
}
