// SPDX-License-Identifier: GPL-2.0-only
/*
 * Keeps one vCPU in step with its VM, on the way into the guest:
 *
 *	louver_sync()		after a request: join, leave, or wait for the VM
 *	louver_prepare()	before each entry: follow the guest's root and layout
 *	__louver_enter()	with interrupts off: choose the view
 */
#include "gates.h"
#include "mmu.h"
#include "smm.h"
#include "x86.h"

static struct louver_range segment_range(struct kvm_vcpu *vcpu, int index)
{
	struct kvm_segment segment;

	vmx_get_segment(vcpu, &segment, index);
	if (segment.unusable)
		return (struct louver_range){};
	return (struct louver_range){ segment.base, segment.limit + 1ULL };
}

static u64 guest_msr(struct kvm_vcpu *vcpu, u32 index)
{
	struct vmx_uret_msr *msr = vmx_find_uret_msr(to_vmx(vcpu), index);

	return msr ? msr->data : 0;
}

void louver_read_layout(struct kvm_vcpu *vcpu, struct louver_layout *layout)
{
	*layout = (struct louver_layout){
		.idt = { vmcs_readl(GUEST_IDTR_BASE), vmcs_read32(GUEST_IDTR_LIMIT) + 1 },
		.gdt = { vmcs_readl(GUEST_GDTR_BASE), vmcs_read32(GUEST_GDTR_LIMIT) + 1 },
		.ldt = segment_range(vcpu, VCPU_SREG_LDTR),
		.tss = segment_range(vcpu, VCPU_SREG_TR),
		.lstar = guest_msr(vcpu, MSR_LSTAR),
		.syscall_mask = guest_msr(vcpu, MSR_SYSCALL_MASK),
		.sysenter_eip = vmcs_readl(GUEST_SYSENTER_EIP),
	};
}

bool louver_wants_views(struct kvm_vcpu *vcpu)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);

	/* The vCPU is new, or its mode is changing. */
	if (vm)
		kvm_make_request(KVM_REQ_LOUVER, vcpu);
	return to_louver_vcpu(vcpu);
}

/* Gives up what the vCPU holds of the VM's. Any thread may, under vm->lock. */
void louver_vcpu_release(struct louver_vcpu *lv)
{
	louver_revoke_own(lv);
	louver_root_track(lv->vm, &lv->root, LOUVER_NO_GFN);
	louver_unwatch_idt(lv);
}

static void set_controls(struct louver_vcpu *lv, bool ours)
{
	struct vcpu_vmx *vmx = to_vmx(lv->vcpu);
	u32 primary = exec_controls_get(vmx) & ~CPU_BASED_CR3_LOAD_EXITING;
	u32 secondary = secondary_exec_controls_get(vmx) &
			~(SECONDARY_EXEC_DESC | SECONDARY_EXEC_ENABLE_VMFUNC);

	if (ours && READ_ONCE(lv->root.gfn) != LOUVER_NO_GFN)
		primary |= CPU_BASED_CR3_LOAD_EXITING;
	if (ours || (vmx_umip_emulated() && kvm_is_cr4_bit_set(lv->vcpu, X86_CR4_UMIP)))
		secondary |= SECONDARY_EXEC_DESC;
	if (ours && lv->gates)
		secondary |= SECONDARY_EXEC_ENABLE_VMFUNC;
	exec_controls_set(vmx, primary);
	secondary_exec_controls_set(vmx, secondary);

	if (lv->active != ours)
		vmx_set_intercept_for_msr(lv->vcpu, MSR_IA32_SYSENTER_EIP, MSR_TYPE_W, ours);
	lv->active = ours;
}

static void set_gates(struct louver_vcpu *lv, struct louver_gates *gates)
{
	if (gates) {
		kref_get(&gates->references);
		vmcs_write64(VM_FUNCTION_CONTROL, VMX_VMFUNC_EPTP_SWITCHING);
		vmcs_write64(EPTP_LIST_ADDRESS, __pa(lv->window.eptp_list));
	}
	if (gates != lv->gates)
		lv->gate_rip = 0;
	louver_gates_put(lv->gates);
	lv->gates = gates;
	/* Has KVM put the guest's own LSTAR back. */
	to_vmx(lv->vcpu)->guest_uret_msrs_loaded = false;
}

static void deactivate(struct louver_vcpu *lv)
{
	if (!lv->active)
		return;
	louver_vcpu_release(lv);
	louver_set_text_reader(lv, 0);
	set_gates(lv, NULL);
	set_controls(lv, false);
}

static void attach(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = kmalloc(sizeof(*lv), LOUVER_GFP);

	lv->vcpu = vcpu;
	lv->vm = vm;
	lv->written = LOUVER_NO_GFN;
	louver_root_init(&lv->root);
	for (int i = 0; i < LOUVER_IDT_PAGES; i++)
		lv->idt_frames[i] = LOUVER_NO_GFN;
	louver_window_alloc(&lv->window);
	to_vmx(vcpu)->louver = lv;
	kvm_mmu_reset_context(vcpu);
}

/* The vCPU holds nothing of the VM's by now. */
void louver_vcpu_free(struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	if (!lv)
		return;
	to_vmx(vcpu)->louver = NULL;
	louver_gates_put(lv->gates);
	louver_window_free(&lv->window);
	kfree(lv);
}

static void detach(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;

	deactivate(lv);
	louver_vcpu_free(vcpu);
	kvm_mmu_reset_context(vcpu);
}

void louver_written(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	if (gfn != LOUVER_ANY_GFN && !xa_load(&lv->vm->frames, gfn))
		return;
	lv->written = lv->written == LOUVER_NO_GFN || lv->written == gfn ? gfn : LOUVER_ANY_GFN;
	kvm_make_request(KVM_REQ_LOUVER, vcpu);
}

void louver_take_writes(struct louver_vcpu *lv)
{
	if (lv->written != LOUVER_NO_GFN)
		louver_refresh(lv->vm, lv->written);
	lv->written = LOUVER_NO_GFN;
}

static void catch_up(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv;

	/* This also makes the vCPU wait for whoever has stopped it. */
	guard(mutex)(&vm->lock);

	if (vm->protected && !to_louver_vcpu(vcpu) && !is_guest_mode(vcpu))
		attach(vm, vcpu);
	lv = to_louver_vcpu(vcpu);
	if (!lv)
		return;
	if (!vm->protected) {
		detach(lv);
		return;
	}

	louver_take_writes(lv);
	if (louver_has_views(vcpu)) {
		lv->ran_kernel = true;
		return;
	}
	deactivate(lv);
	/* A reboot: what we know of the kernel is about to be overwritten unseen. */
	if (lv->ran_kernel && louver_is_boot_vcpu(vcpu) && !is_smm(vcpu)) {
		lv->ran_kernel = false;
		louver_forget(vm);
	}
}

void louver_sync(struct kvm_vcpu *vcpu)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);

	louver_serve(vm, vcpu);
	catch_up(vm, vcpu);
}

/* Brings a vCPU to where it would be on entering the guest. */
int louver_settle(struct kvm_vcpu *vcpu)
{
	int r;

	catch_up(to_louver_vm(vcpu->kvm), vcpu);
	if (!louver_has_views(vcpu))
		return 0;
	r = louver_load_views(vcpu);
	if (r)
		return r;

	guard(rcu)();
	louver_window_mirror(to_louver_vcpu(vcpu));
	return 0;
}

/* The root that the vCPU itself must track, if any. */
static gfn_t root_to_track(struct louver_vcpu *lv, gfn_t root)
{
	bool covered = READ_ONCE(lv->vm->reference.gfn) != LOUVER_NO_GFN &&
		       !READ_ONCE(lv->own_grants);

	return covered ? LOUVER_NO_GFN : root;
}

/* Whenever user mode is seen on a new root, the trust in the reference is put to the test. */
static bool must_check_root(struct louver_vcpu *lv, gfn_t root)
{
	return root != lv->checked_root && vmx_get_cpl(lv->vcpu) == 3 &&
	       READ_ONCE(lv->vm->reference.gfn) != LOUVER_NO_GFN;
}

static void follow_root(struct louver_vcpu *lv, gfn_t root)
{
	struct louver_vm *vm = lv->vm;

	if (lv->root.gfn != LOUVER_NO_GFN && lv->root.gfn != root)
		louver_revoke_own(lv);
	if (must_check_root(lv, root)) {
		if (!louver_root_is_hidden(vm, root)) {
			louver_stop_vcpus(vm);
			louver_root_track(vm, &vm->reference, LOUVER_NO_GFN);
		}
		lv->checked_root = root;
	}
	if (lv->root.gfn != root_to_track(lv, root))
		louver_root_track(vm, &lv->root, root_to_track(lv, root));
}

/*
 * The first tests need no lock. Whoever changes their answer stops the vCPUs,
 * and that sends this one through louver_sync() and back here.
 */
void louver_prepare(struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);
	gfn_t root = louver_current_root(vcpu);
	struct louver_vm *vm = lv->vm;
	struct louver_layout layout;
	bool rebuild;

	louver_read_layout(vcpu, &layout);
	rebuild = !lv->active || lv->generation != READ_ONCE(vm->generation) ||
		  memcmp(&layout, &lv->layout, sizeof(layout));

	if (rebuild || READ_ONCE(lv->root.gfn) != root_to_track(lv, root) ||
	    must_check_root(lv, root)) {
		guard(mutex)(&vm->lock);

		/* Then a request is pending, and this entry will be called off. */
		if (!vm->protected)
			return;
		/* A new kernel may keep a root in the same frame. */
		if (rebuild)
			lv->checked_root = LOUVER_NO_GFN;
		follow_root(lv, root);
		if (rebuild) {
			lv->generation = vm->generation;
			lv->layout = layout;
			set_gates(lv, louver_gates_of(vm));
			louver_skeleton_build(lv);
		}
	}
	set_controls(lv, true);
}

void __louver_flush_tlb(struct louver_vcpu *lv)
{
	lv->window.stale = true;
}

static void redirect_syscall(struct louver_vcpu *lv)
{
	/* The guest reads its MSR from KVM, and KVM restores the host's. */
	kvm_set_user_return_msr(kvm_find_user_return_msr(MSR_LSTAR),
				lv->gates->plan.base + LOUVER_SYSCALL_GATE, -1ULL);
}

/*
 * The view follows from the state alone, so a trap needs no handling: user
 * code runs in the user view, and all else, events too, in the kernel view.
 */
void __louver_enter(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	enum louver_view view;
	bool injecting;

	/* After an exit that KVM's fast path took, the vCPU goes on where it was. */
	if (!lv->active || lv->in_guest)
		return;
	lv->in_guest = true;

	if (lv->window.stale) {
		lv->window.stale = false;
		louver_window_mirror(lv);
		for (view = 0; view < LOUVER_VIEWS; view++)
			ept_sync_context(lv->window.eptp_list[view]);
	}

	injecting = vmcs_read32(VM_ENTRY_INTR_INFO_FIELD) & INTR_INFO_VALID_MASK;
	view = vmx_get_cpl(vcpu) == 3 && !injecting ? LOUVER_USER_VIEW : LOUVER_KERNEL_VIEW;
	vmcs_write64(EPT_POINTER, lv->window.eptp_list[view]);

	if (lv->syscall_gated)
		redirect_syscall(lv);
	/* Otherwise each host interrupt in an exit gate would cost a trap. */
	if (lv->gate_rip && !injecting && !vmx_get_cpl(vcpu) &&
	    kvm_rip_read(vcpu) == lv->origin_rip)
		kvm_rip_write(vcpu, lv->gate_rip);
	lv->gate_rip = 0;
}
