// SPDX-License-Identifier: GPL-2.0-only
/*
 * Keeps one vCPU up with its VM. It gets a struct louver_vcpu when protection comes on, has the
 * two EPTs (the views) for as long as it runs a kernel that they can isolate, and loses both
 * when protection goes off. KVM_REQ_LOUVER brings it here.
 */
#include "run.h"

/* Whether the root role that KVM is choosing should be that of the views. */
bool louver_wants_views(struct kvm_vcpu *vcpu)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);

	/* The vCPU is new, or its mode is changing, so have it catch up. */
	if (vm)
		kvm_make_request(KVM_REQ_LOUVER, vcpu);
	return to_louver_vcpu(vcpu) && to_louver_vcpu(vcpu)->in_kernel && louver_levels(vcpu);
}

static void deactivate(struct louver_vcpu *lv)
{
	louver_end_step(lv);
	louver_vcpu_release(lv);
	WRITE_ONCE(lv->running_root, LOUVER_NO_GFN);
	louver_set_text_reader(lv, 0);
	louver_clear_controls(lv);
}

static void attach(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = kmalloc(sizeof(*lv), LOUVER_GFP);

	/* The most that an allocation which cannot fail may take. */
	BUILD_BUG_ON(sizeof(*lv) > 2 * PAGE_SIZE);
	louver_cell_disable(vcpu);
	lv->vcpu = vcpu;
	lv->vm = vm;
	lv->probed_gate = -1;
	lv->followed_cr3 = INVALID_GPA;
	for (int i = 0; i < LOUVER_TARGETS; i++) {
		lv->roots[i] = kmalloc(sizeof(*lv->roots[i]), LOUVER_GFP);
		louver_root_init(lv->roots[i]);
	}
	for (int i = 0; i < LOUVER_IDT_PAGES; i++)
		lv->idt_frames[i] = LOUVER_NO_GFN;
	louver_window_alloc(&lv->window);
	louver_anchor(vcpu)->lv = lv;
	louver_update_hooks(vcpu);
}

/* Frees the vCPU's state. It has given up its roots and its watches on frames by now. */
void louver_vcpu_free(struct kvm_vcpu *vcpu)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	if (!lv)
		return;
	louver_anchor(vcpu)->lv = NULL;
	louver_update_hooks(vcpu);
	louver_gates_put(lv->gates);
	louver_window_free(&lv->window);
	for (int i = 0; i < LOUVER_TARGETS; i++)
		kfree(lv->roots[i]);
	kfree(lv);
}

static void detach(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;

	/* Even a vCPU that only waited for a kernel has had loads of the IDT exit. */
	deactivate(lv);
	louver_vcpu_free(vcpu);
	kvm_mmu_reset_context(vcpu);
}

/*
 * Whether a vCPU's leaving the kernel means that the kernel has handed over to firmware or to
 * another kernel, which will overwrite what we know of it unseen. A processor that INIT has
 * reset says nothing of the others, unless it is the one that boots them.
 */
static bool ends_kernel(struct kvm_vcpu *vcpu)
{
	return is_protmode(vcpu) || louver_is_boot_vcpu(vcpu);
}

/*
 * Gives the vCPU views, or takes them away, if it has entered or left a kernel that can have
 * them.
 */
static void follow_mode(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	struct louver_vm *vm = lv->vm;

	if (!vm->has_room)
		louver_check_room(vm);
	if (is_smm(vcpu) || lv->in_kernel == (vm->has_room && louver_runs_high_kernel(vcpu)))
		return;

	lv->in_kernel = !lv->in_kernel;
	lv->ran_user = false;
	lv->boot_updates = 0;
	kvm_mmu_reset_context(vcpu);
	if (!lv->in_kernel && vm->has_room && ends_kernel(vcpu))
		louver_expect_kernel(vm, true);
}

/*
 * Acts on all that the vCPU has yet to notice: signs of a new kernel, protection coming on or
 * going off, other forced bits, a change of mode, and KVM's writes to guest memory. Holds a
 * guest that requires protection and is about to run a process without. Called under SRCU, with
 * the vCPU loaded. Takes vm->lock.
 */
void louver_catch_up(struct kvm_vcpu *vcpu)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	struct louver_vcpu *lv;

	/* This also makes the vCPU wait for whoever has stopped it. */
	guard(mutex)(&vm->lock);

	louver_request_l1_flush(vcpu);
	louver_respect_loan(vm, vcpu);
	louver_take_signs(vcpu);
	louver_follow_forcing(vm, vcpu);

	if (vm->protected && !to_louver_vcpu(vcpu) && !is_guest_mode(vcpu))
		attach(vm, vcpu);
	lv = to_louver_vcpu(vcpu);
	if (!lv)
		return;
	if (!vm->protected) {
		detach(lv);
		return;
	}

	follow_mode(lv);
	louver_take_writes(lv);
	if (lv->active && !louver_has_views(vcpu))
		deactivate(lv);
	if (louver_is_watched_for_processes(lv) && vmx_get_cpl(vcpu) == 3)
		louver_hold_guest(vm, LOUVER_HELD_EXPOSED);
}

/* Serves KVM_REQ_LOUVER: runs an ioctl's job, waits while the VM is held, and catches up. */
void louver_sync(struct kvm_vcpu *vcpu)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);

	lockdep_assert_held(&vcpu->mutex);
	/* A reset must be seen while the guest is held, since it may end the hold. */
	if (READ_ONCE(vm->held))
		louver_catch_up(vcpu);
	louver_serve(vm, vcpu);
	louver_catch_up(vcpu);
}

/* Brings a vCPU's views to where they would be on entering the guest, for an ioctl to use. */
int louver_settle(struct kvm_vcpu *vcpu)
{
	int r;

	lockdep_assert_held(&vcpu->mutex);
	louver_catch_up(vcpu);
	if (!louver_has_views(vcpu))
		return 0;
	r = louver_load_views(vcpu);
	if (r)
		return r;

	guard(rcu)();
	louver_window_mirror(to_louver_vcpu(vcpu));
	return 0;
}
