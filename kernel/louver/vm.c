// SPDX-License-Identifier: GPL-2.0-only
/* The life of a protected VM. Each change of state stops the vCPUs, and is whole. */
#include "gates.h"

struct louver_vm *louver_vm_get(struct kvm *kvm)
{
	struct louver_vm *vm;

	guard(mutex)(&kvm->lock);
	vm = to_louver_vm(kvm);
	if (vm)
		return vm;

	vm = kzalloc(sizeof(*vm), GFP_KERNEL_ACCOUNT);
	if (!vm)
		return NULL;
	vm->kvm = kvm;
	sema_init(&vm->control, 1);
	mutex_init(&vm->lock);
	init_waitqueue_head(&vm->wakeup);
	xa_init_flags(&vm->frames, XA_FLAGS_ACCOUNT);
	louver_root_init(&vm->reference);
	INIT_LIST_HEAD(&vm->grants);
	/* It lives as long as the VM, so readers need only this ordering. */
	smp_store_release(&to_kvm_vmx(kvm)->louver, vm);
	return vm;
}

/* On return no vCPU is in the guest, and none enters until vm->lock is dropped. */
void louver_stop_vcpus(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	kvm_make_all_cpus_request(vm->kvm, KVM_REQ_LOUVER);
}

void louver_rebuild_windows(struct louver_vm *vm)
{
	WRITE_ONCE(vm->generation, vm->generation + 1);
	louver_stop_vcpus(vm);
}

static bool holds_an_idt(struct louver_vm *vm, gfn_t gfn)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	kvm_for_each_vcpu(i, vcpu, vm->kvm) {
		struct louver_vcpu *lv = to_louver_vcpu(vcpu);

		for (int page = 0; lv && page < LOUVER_IDT_PAGES; page++)
			if (lv->idt_frames[page] == gfn)
				return true;
	}
	return false;
}

/* Derives again all that depends on a frame which has been written, or on any frame. */
void louver_refresh(struct louver_vm *vm, gfn_t gfn)
{
	louver_stop_vcpus(vm);
	louver_roots_refresh(vm, gfn);
	louver_grants_refresh(vm, gfn);
	louver_gates_refresh(vm, gfn);
	if (gfn == LOUVER_ANY_GFN || holds_an_idt(vm, gfn))
		louver_rebuild_windows(vm);
}

/* Drops all knowledge of the guest's kernel. If still protected, the vCPUs learn it anew. */
void louver_forget(struct louver_vm *vm)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	louver_rebuild_windows(vm);
	louver_gates_remove(vm);
	louver_revoke_all(vm);
	louver_root_track(vm, &vm->reference, LOUVER_NO_GFN);
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu))
			louver_vcpu_release(to_louver_vcpu(vcpu));
	WARN_ON_ONCE(!xa_empty(&vm->frames));
}

static bool has_memory_in(struct kvm *kvm, gpa_t start, gpa_t size)
{
	int index = srcu_read_lock(&kvm->srcu);
	struct kvm_memslot_iter iter;
	bool found = false;

	kvm_for_each_memslot_in_gfn_range(&iter, kvm_memslots(kvm), gpa_to_gfn(start),
					  gpa_to_gfn(start + size))
		found = true;
	srcu_read_unlock(&kvm->srcu, index);
	return found;
}

/* Firmware puts RAM at the bottom of the address space, and devices in its top eighth. */
static gpa_t find_window(struct kvm *kvm)
{
	gpa_t limit = BIT_ULL(min_t(int, kvm_host.maxphyaddr, 48));

	for (gpa_t base = limit / 4 * 3 - LOUVER_WINDOW_SIZE; base < limit; base += LOUVER_WINDOW_SIZE)
		if (!has_memory_in(kvm, base, LOUVER_WINDOW_SIZE))
			return base;
	return 0;
}

/* Fails at the first vCPU that cannot be isolated. On a protected VM, it settles each. */
static int survey(struct louver_vm *vm, struct louver_protect *result)
{
	for (u32 i = 0; i < atomic_read(&vm->kvm->online_vcpus); i++) {
		struct louver_vcpu_state state = { .vcpu = i };
		int r = louver_get_vcpu(vm, &state);

		if (r)
			return r;
		if (state.condition != LOUVER_VCPU_SUPPORTED &&
		    state.condition != LOUVER_VCPU_OFFLINE) {
			result->vcpu = i;
			result->condition = state.condition;
			return -EOPNOTSUPP;
		}
	}
	return 0;
}

/* A job, so that the root cannot be freed while it is being read. */
static int start(struct kvm_vcpu *vcpu, void *window)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);

	guard(mutex)(&vm->lock);
	if (!vm->protected) {
		vm->window = *(gpa_t *)window;
		vm->protected = true;
	}
	louver_rebuild_windows(vm);
	if (vm->reference.gfn == LOUVER_NO_GFN)
		louver_reference_find(vm, louver_current_root(vcpu));
	return 0;
}

int louver_protect(struct louver_vm *vm, struct louver_protect *result)
{
	bool was_protected = vm->protected;
	gpa_t window = find_window(vm->kvm);
	int r;

	if (!window)
		return -ENOSPC;
	/* The guest runs on after the first survey, so only the second one counts. */
	r = survey(vm, result) ?: louver_on_vcpu(vm, 0, start, &window) ?: survey(vm, result);
	if (r && !was_protected)
		louver_unprotect(vm);
	return r;
}

void louver_unprotect(struct louver_vm *vm)
{
	if (!vm->protected)
		return;

	scoped_guard(srcu, &vm->kvm->srcu) {
		guard(mutex)(&vm->lock);

		vm->protected = false;
		louver_forget(vm);
		louver_stand_ins_free(vm);
	}
	louver_discard_views(vm->kvm);
}

static int place_gates(struct kvm_vcpu *vcpu, void *plan)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	int r = louver_settle(vcpu);

	if (r)
		return r;
	if (!louver_has_views(vcpu))
		return -EAGAIN;

	guard(mutex)(&vm->lock);
	louver_stop_vcpus(vm);
	return louver_gates_place(vm, vm->reference.gfn != LOUVER_NO_GFN ? &vm->reference :
				      &to_louver_vcpu(vcpu)->root, plan);
}

int louver_set_plan(struct louver_vm *vm, struct louver_plan *plan)
{
	if (!vm->protected)
		return -ENOTCONN;
	if (plan->base)
		return louver_on_vcpu(vm, 0, place_gates, plan);

	guard(mutex)(&vm->lock);
	louver_gates_remove(vm);
	return 0;
}

/* Before the vCPUs and the MMU go. Guest memory may be gone already, and is not read. */
void louver_vm_destroy(struct kvm *kvm)
{
	struct louver_vm *vm = to_louver_vm(kvm);

	if (!vm)
		return;
	scoped_guard(mutex, &vm->lock) {
		louver_forget(vm);
		louver_stand_ins_free(vm);
	}
	to_kvm_vmx(kvm)->louver = NULL;
	xa_destroy(&vm->frames);
	kfree(vm);
}
