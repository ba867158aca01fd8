// SPDX-License-Identifier: GPL-2.0-only
/*
 * The ioctls that turn a VM's protection on and off. Each change of state stops the vCPUs, and
 * is made in one hold of vm->lock. Callers hold vm->control.
 */
#include "control.h"

static bool is_refused(u32 condition)
{
	return condition != LOUVER_VCPU_SUPPORTED && condition != LOUVER_VCPU_OFFLINE &&
	       condition != LOUVER_VCPU_IN_SMM;
}

static int check_vcpu(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_protect *result = data;
	struct louver_layout layout;

	louver_read_layout(vcpu, &layout);
	result->vcpu = vcpu->vcpu_idx;
	result->condition = louver_condition(vcpu, &layout);
	return is_refused(result->condition) ? -EOPNOTSUPP : 0;
}

/*
 * Checks the vCPU again, and gives it its EPTs. This runs as a job on the vCPU (base/remote.c),
 * so that the guest cannot free the vCPU's root table while it is being read.
 */
static int start_vcpu(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_protect *result = data;
	int r = check_vcpu(vcpu, result);

	if (r)
		return r;
	louver_catch_up(vcpu);
	if (result->condition != LOUVER_VCPU_SUPPORTED)
		return 0;

	scoped_guard(mutex, &to_louver_vm(vcpu->kvm)->lock)
		louver_tracker_start(to_louver_vcpu(vcpu));
	return louver_settle(vcpu);
}

static int on_each_vcpu(struct louver_vm *vm, louver_job_fn fn, void *data)
{
	int r = 0;

	for (u32 i = 0; i < atomic_read(&vm->kvm->online_vcpus) && !r; i++)
		r = louver_on_vcpu(vm, i, fn, data);
	return r;
}

/*
 * Writes the gates again with @mitigations. If that fails they are suspended, so that none
 * keeps the old set.
 */
static void set_mitigations(struct louver_vm *vm, u32 mitigations)
{
	if (mitigations == vm->mitigations)
		return;
	louver_stop_vcpus(vm);
	WRITE_ONCE(vm->mitigations, mitigations);
	louver_gates_refresh(vm, LOUVER_ANY_GFN, true);
}

/* Turns protection on, or changes its settings. Returns whether it was off, and not on standby. */
static bool start(struct louver_vm *vm, const struct louver_protect *request)
{
	int index = srcu_read_lock(&vm->kvm->srcu);
	bool was_off;

	scoped_guard(mutex, &vm->lock) {
		was_off = !vm->protected && !vm->standing_by;
		if (!vm->protected)
			louver_turn_on(vm, LOUVER_EVENT_PROTECTED);
		else if (request->tracker != vm->tracker)
			louver_forget(vm);
		WRITE_ONCE(vm->tracker, request->tracker);
		set_mitigations(vm, request->mitigations);
		louver_rebuild_windows(vm);
	}
	srcu_read_unlock(&vm->kvm->srcu, index);
	return was_off;
}

/* Serves LOUVER_PROTECT. With -EOPNOTSUPP, @request says what cannot be isolated. */
int louver_protect(struct louver_vm *vm, struct louver_protect *request)
{
	bool was_off;
	int r;

	if (!louver_has_room(vm->kvm)) {
		request->condition = LOUVER_VCPU_NO_ROOM;
		return -EOPNOTSUPP;
	}
	r = on_each_vcpu(vm, check_vcpu, request);
	if (r)
		return r;

	/* The guest has run on, so each vCPU is checked again as it joins. */
	was_off = start(vm, request);
	r = on_each_vcpu(vm, start_vcpu, request);
	/* A guest that requires protection keeps it on, since that is what holds its processes. */
	if (r && was_off && !READ_ONCE(vm->required))
		louver_unprotect(vm);
	return r;
}

static void stop(struct louver_vm *vm, u32 event)
{
	vm->protected = false;
	vm->standing_by = event == LOUVER_EVENT_STANDING_BY;
	vm->ran_process = false;
	vm->first_process_waits = false;
	louver_gates_remove(vm);
	louver_forget(vm);
	louver_release_guest(vm);
	set_mitigations(vm, 0);
	louver_stand_ins_free(vm);
	louver_note(vm, event);
}

/*
 * Turns protection off, and also ends a standby, the guest's need for protection, and a hold
 * for that. Forced bits stay.
 */
void louver_unprotect(struct louver_vm *vm)
{
	scoped_guard(srcu, &vm->kvm->srcu) {
		guard(mutex)(&vm->lock);

		WRITE_ONCE(vm->required, false);
		if (!vm->protected && !vm->standing_by && !vm->held)
			return;
		stop(vm, LOUVER_EVENT_UNPROTECTED);
	}
	louver_discard_views(vm->kvm);
}

/*
 * Turns protection off for as long as the guest runs this kernel, which has its own KPTI.
 * life/succession.c turns it on again.
 */
int louver_stand_by(struct louver_vm *vm, const struct louver_standby *request)
{
	struct louver_fingerprint fingerprint;
	int r = request->reserved ? -EINVAL : louver_take_fingerprint(vm, &fingerprint);

	if (r)
		return r;

	scoped_guard(srcu, &vm->kvm->srcu) {
		guard(mutex)(&vm->lock);

		if (request->kernel_changes != vm->kernel_changes)
			return -ESTALE;
		stop(vm, LOUVER_EVENT_STANDING_BY);
		vm->fingerprint = fingerprint;
	}
	louver_discard_views(vm->kvm);
	return 0;
}

/* Each vCPU has these LOUVER_FORCE_* @bits from its next entry on. */
static void set_forced(struct louver_vm *vm, u32 bits)
{
	guard(mutex)(&vm->lock);
	if (bits == vm->forced)
		return;
	louver_stop_vcpus(vm);
	vm->forced = bits;
	WRITE_ONCE(vm->sets_forced, false);
	louver_note(vm, LOUVER_EVENT_FORCED_CHANGED);
}

/* Serves LOUVER_FORCE. The bits change first, so that a guest which is released has them at once. */
int louver_force(struct louver_vm *vm, const struct louver_force *request)
{
	if (request->drops_views > 1 || (request->bits & ~louver_host_can_force()))
		return -EINVAL;
	if (request->bits && !louver_host_can_protect())
		return -ENODEV;

	set_forced(vm, request->bits);
	if (request->drops_views)
		louver_unprotect(vm);
	return 0;
}

/* Takes the daemon's answer to the VM's calls; see base/attend.c. */
int louver_attend(struct louver_vm *vm, const struct louver_attend *request)
{
	if (request->required > 1 || request->action > LOUVER_ATTEND_UNTESTED ||
	    (request->action && !request->required))
		return -EINVAL;

	guard(mutex)(&vm->lock);
	if (request->required != vm->required) {
		WRITE_ONCE(vm->required, request->required);
		louver_stop_vcpus(vm);
	}
	if (!vm->required)
		louver_release_guest(vm);

	if (request->kernel_changes == vm->kernel_changes) {
		if (request->action == LOUVER_ATTEND_HOLD)
			louver_hold_guest(vm, LOUVER_HELD_EXPOSED);
		else if (request->action == LOUVER_ATTEND_UNTESTED)
			louver_hold_guest(vm, LOUVER_HELD_UNTESTED);
		else if (request->action == LOUVER_ATTEND_ENFORCE && !vm->protected)
			louver_turn_on(vm, LOUVER_EVENT_PROTECTED);
	}
	WRITE_ONCE(vm->answered, request->answered);
	wake_up_all(&vm->wakeup);
	return 0;
}
