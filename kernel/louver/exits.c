// SPDX-License-Identifier: GPL-2.0-only
/* Handles the VM exits that the views cause, and passes on all others. */
#include "gates.h"
#include "x86.h"

#define RESUME		1
#define NOT_OURS	2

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
	atomic64_inc(&lv->vm->exits[cause]);
}

static int resume(struct louver_vcpu *lv, int cause)
{
	count(lv, cause);
	return RESUME;
}

/* The emulator works on RAM and the guest's own tables, as if there were no views. */
static int emulate(struct louver_vcpu *lv, int cause)
{
	count(lv, cause);
	return kvm_emulate_instruction(lv->vcpu, 0);
}

static bool at_port_instruction(struct kvm_vcpu *vcpu)
{
	static const u8 prefixes[] = { 0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf2, 0xf3 };
	unsigned long rip = kvm_get_linear_rip(vcpu);
	struct x86_exception fault;
	u8 byte;

	for (int i = 0; i < LOUVER_MAX_INSN; i++) {
		if (kvm_read_guest_virt(vcpu, rip + i, &byte, 1, &fault))
			return false;
		if (!memchr(prefixes, byte, sizeof(prefixes)) &&
		    !(is_64_bit_mode(vcpu) && (byte & 0xf0) == 0x40))
			return (byte & 0xfc) == 0x6c || (byte & 0xf4) == 0xe4;
	}
	return false;
}

static int shut_down(struct louver_vcpu *lv)
{
	kvm_make_request(KVM_REQ_TRIPLE_FAULT, lv->vcpu);
	return RESUME;
}

static int handle_window(struct louver_vcpu *lv, const struct violation *v)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	struct kvm_queued_exception *exception = &vcpu->arch.exception;

	/* To the kernel, the window is as empty as it would be without us. */
	if (v->view == LOUVER_KERNEL_VIEW)
		return v->in_event ? shut_down(lv) : emulate(lv, LOUVER_EXIT_READ);

	/* An instruction has made the processor read the TSS. */
	if (v->user && !v->in_event)
		return emulate(lv, LOUVER_EXIT_DESCRIPTOR);

	/* Our copy of the TSS permits no port, but the guest's may. */
	if (v->user && exception->injected && exception->vector == GP_VECTOR &&
	    !exception->error_code && at_port_instruction(vcpu)) {
		kvm_clear_exception_queue(vcpu);
		return emulate(lv, LOUVER_EXIT_DESCRIPTOR);
	}
	return resume(lv, LOUVER_EXIT_ENTRY);
}

static int handle_kernel_fetch(struct louver_vcpu *lv, const struct violation *v)
{
	enum louver_fetch result = LOUVER_FETCH_RETRY;

	if (!kvm_is_visible_gfn(lv->vm->kvm, v->gfn))
		return NOT_OURS;

	scoped_guard(mutex, &lv->vm->lock)
		if (lv->vm->protected)
			result = louver_grant(lv, vmcs_readl(GUEST_LINEAR_ADDRESS), v->gfn);

	if (result == LOUVER_FETCH_EMULATE)
		return emulate(lv, LOUVER_EXIT_EXECUTE);
	if (result == LOUVER_FETCH_STALE)
		kvm_make_request(KVM_REQ_TLB_FLUSH_GUEST, lv->vcpu);
	return resume(lv, LOUVER_EXIT_EXECUTE);
}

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

/* No other vCPU runs between the write and what follows from it. */
static int handle_write(struct louver_vcpu *lv, const struct violation *v)
{
	const unsigned long translated = EPT_VIOLATION_GVA_IS_VALID | EPT_VIOLATION_GVA_TRANSLATED;
	struct louver_vm *vm = lv->vm;
	int r = RESUME;

	count(lv, LOUVER_EXIT_WRITE);
	guard(mutex)(&vm->lock);
	/* These need no grant on the frame, and the emulator may not know them. */
	if ((v->user || v->in_event) && louver_revoke_frame(vm, v->gfn))
		return RESUME;
	louver_stop_vcpus(vm);

	if ((v->qualification & translated) == EPT_VIOLATION_GVA_IS_VALID) {
		louver_set_accessed(lv->vcpu, vmcs_readl(GUEST_LINEAR_ADDRESS), v->gfn);
		louver_written(lv->vcpu, v->gfn);
	} else if (!v->in_event) {
		r = kvm_emulate_instruction(lv->vcpu, 0);
	} else if (vm->placement) {
		/* A stack shares a page with the IDT. Trap mode does not watch that. */
		louver_gates_remove(vm);
	} else if (xa_load(&vm->frames, v->gfn)) {
		r = shut_down(lv);
	}
	louver_take_writes(lv);
	return r;
}

/* Lets the instruction at RIP see, and be, the guest's own text. */
static void bypass_patches(struct louver_vcpu *lv)
{
	guard(mutex)(&lv->vm->lock);
	louver_set_text_reader(lv, kvm_rip_read(lv->vcpu) ?: 1);
	lv->gate_rip = 0;
}

static bool permits(const struct louver_mapping *mapping, unsigned long access)
{
	return !((access & EPT_VIOLATION_ACC_READ) && mapping->no_read) &&
	       !((access & EPT_VIOLATION_ACC_WRITE) && mapping->no_write) &&
	       !((access & EPT_VIOLATION_ACC_INSTR) && mapping->no_execute);
}

/*
 * The instruction that faulted is no longer at RIP, so it cannot be emulated.
 * Either the page can simply be mapped, or the guest's own code takes over.
 */
static int handle_gate_violation(struct louver_vcpu *lv, const struct violation *v,
				 const struct louver_mapping *mapping)
{
	u64 error_code = v->qualification & EPT_VIOLATION_ACC_WRITE ? PFERR_WRITE_MASK : 0;

	if (!louver_in_window(&lv->window, v->gpa) && permits(mapping, v->qualification) &&
	    !louver_fault_in(lv->vcpu, v->gpa, error_code))
		return RESUME;

	if (lv->gate_rip)
		bypass_patches(lv);
	return resume(lv, LOUVER_EXIT_RETURN);
}

static int handle_violation(struct louver_vcpu *lv, bool in_gate)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	bool in_user_view = vmcs_read64(EPT_POINTER) == lv->window.eptp_list[LOUVER_USER_VIEW];
	struct violation v = {
		.gpa = vmcs_read64(GUEST_PHYSICAL_ADDRESS),
		.qualification = vmx_get_exit_qual(vcpu),
		.view = in_user_view ? LOUVER_USER_VIEW : LOUVER_KERNEL_VIEW,
		.user = vmx_get_cpl(vcpu) == 3,
		.in_event = to_vmx(vcpu)->idt_vectoring_info & VECTORING_INFO_VALID_MASK,
	};
	struct louver_mapping mapping;

	/* The IRET will run again, and NMIs must stay blocked until it does. */
	if (!v.in_event && (v.qualification & INTR_INFO_UNBLOCK_NMI))
		vmcs_set_bits(GUEST_INTERRUPTIBILITY_INFO, GUEST_INTR_STATE_NMI);

	v.gfn = gpa_to_gfn(v.gpa);
	scoped_guard(read_lock, &vcpu->kvm->mmu_lock)
		mapping = louver_mapping(vcpu->kvm, v.view, v.gfn);
	louver_window_note_fault(lv, v.view, v.gpa);

	if (in_gate)
		return handle_gate_violation(lv, &v, &mapping);
	if (louver_in_window(&lv->window, v.gpa))
		return handle_window(lv, &v);
	if (permits(&mapping, v.qualification))
		return NOT_OURS;
	if (v.qualification & EPT_VIOLATION_ACC_INSTR)
		return handle_fetch(lv, &v, mapping.overlay);
	if (v.qualification & EPT_VIOLATION_ACC_WRITE)
		return handle_write(lv, &v);
	bypass_patches(lv);
	return resume(lv, LOUVER_EXIT_READ);
}

static int handle_cr_access(struct louver_vcpu *lv)
{
	const unsigned long mov_to_cr3 = 3, register_and_type = 0x3f;
	unsigned long qualification = vmx_get_exit_qual(lv->vcpu);
	unsigned long value;

	if ((qualification & register_and_type) != mov_to_cr3)
		return NOT_OURS;
	count(lv, LOUVER_EXIT_ROOT);
	value = kvm_register_read(lv->vcpu, (qualification >> 8) & 15);
	return kvm_complete_insn_gp(lv->vcpu, kvm_set_cr3(lv->vcpu, value));
}

static int dispatch(struct louver_vcpu *lv, bool in_gate)
{
	switch (to_vmx(lv->vcpu)->exit_reason.basic) {
	case EXIT_REASON_EPT_VIOLATION:
		return handle_violation(lv, in_gate);
	case EXIT_REASON_CR_ACCESS:
		return handle_cr_access(lv);
	case EXIT_REASON_GDTR_IDTR:
	case EXIT_REASON_LDTR_TR:
		return emulate(lv, LOUVER_EXIT_DESCRIPTOR);
	case EXIT_REASON_VMFUNC:
		kvm_queue_exception(lv->vcpu, UD_VECTOR);
		return resume(lv, LOUVER_EXIT_VMFUNC);
	default:
		return NOT_OURS;
	}
}

int __louver_handle_exit(struct louver_vcpu *lv, fastpath_t fastpath,
			 louver_exit_handler_t stock_handler)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	int r = NOT_OURS;
	bool in_gate;

	if (!lv->in_guest)
		return stock_handler(vcpu, fastpath);
	lv->in_guest = false;

	in_gate = louver_unwind(lv);
	if (lv->reader_rip && lv->reader_rip != kvm_rip_read(vcpu)) {
		guard(mutex)(&lv->vm->lock);
		louver_set_text_reader(lv, 0);
	}
	/* A debugger would be rolled back to the same place at each step. */
	if (lv->gate_rip && (vmx_get_rflags(vcpu) & X86_EFLAGS_TF))
		bypass_patches(lv);

	if (!vmx->fail && !vmx->exit_reason.failed_vmentry && fastpath == EXIT_FASTPATH_NONE)
		r = dispatch(lv, in_gate);
	return r == NOT_OURS ? stock_handler(vcpu, fastpath) : r;
}
