// SPDX-License-Identifier: GPL-2.0-only
/*
 * The ioctls that try a plan, and place it. A plan lists the entries and returns of the guest's
 * kernel that are to have gates, the stubs that change EPT without a VM exit. Callers hold
 * vm->control.
 */
#include "control.h"

static int place_gates(struct kvm_vcpu *vcpu, void *plan)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	int r = louver_settle(vcpu);

	if (r)
		return r;
	if (!louver_has_views(vcpu))
		return -EAGAIN;

	guard(mutex)(&vm->lock);
	return louver_gates_place(to_louver_vcpu(vcpu), plan);
}

/*
 * Serves LOUVER_SET_PLAN. -ENOTCONN if the VM is not protected, -EAGAIN if the plan's vCPU is
 * not yet.
 */
int louver_set_plan(struct louver_vm *vm, struct louver_plan *plan)
{
	if (!READ_ONCE(vm->protected))
		return -ENOTCONN;
	if (plan->base)
		return louver_on_vcpu(vm, plan->vcpu, place_gates, plan);

	guard(mutex)(&vm->lock);
	louver_gates_remove(vm);
	return 0;
}

static int try_gates(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_trial *trial = data;

	trial->has_reference = !READ_ONCE(to_louver_vm(vcpu->kvm)->disproved) &&
			       louver_find_reference(vcpu) != LOUVER_NO_GFN;
	louver_report_fit(vcpu, trial);
	return trial->plan.base ? louver_gates_try(vcpu, &trial->plan) : 0;
}

int louver_try_plan(struct louver_vm *vm, struct louver_trial *trial)
{
	return trial->reserved ? -EINVAL : louver_on_vcpu(vm, trial->plan.vcpu, try_gates, trial);
}
