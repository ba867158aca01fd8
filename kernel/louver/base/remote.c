// SPDX-License-Identifier: GPL-2.0-only
/*
 * Lets an ioctl run a job on a vCPU, and keeps vCPUs waiting while the VM is held.
 *
 * A job is a function that needs a vCPU's registers or VMCS. The thread in KVM_RUN keeps
 * vcpu->mutex, so the ioctl posts the job and kicks the vCPU, whose own thread runs it. A VM
 * has one job at a time.
 */
#include "base.h"

#define JOB_TIMEOUT (10 * HZ)

struct louver_job {
	louver_job_fn fn;
	void *data;
	int result;
	struct completion done;
};

/* Claims the job posted for @vcpu. Only one succeeds: to run the job, or to withdraw it. */
static bool take_job(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	return cmpxchg(&vm->job_vcpu, vcpu, NULL) == vcpu;
}

static void run_job(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct louver_job *job;

	if (!take_job(vm, vcpu))
		return;
	job = vm->job;
	job->result = job->fn(vcpu, job->data);
	complete(&job->done);
}

/* A vCPU outside KVM_RUN cannot answer, so the caller loads it and runs the job itself. */
static void try_running_job_here(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	if (!mutex_trylock(&vcpu->mutex))
		return;
	vcpu_load(vcpu);
	kvm_vcpu_srcu_read_lock(vcpu);
	run_job(vm, vcpu);
	kvm_vcpu_srcu_read_unlock(vcpu);
	vcpu_put(vcpu);
	mutex_unlock(&vcpu->mutex);
}

/*
 * Runs @fn on vCPU @index: with the vCPU loaded, between two instructions, under SRCU. Returns
 * what @fn does, -ENOENT without such a vCPU, or -ETIMEDOUT if the job did not start in time.
 * The caller holds vm->control.
 */
int louver_on_vcpu(struct louver_vm *vm, u32 index, louver_job_fn fn, void *data)
{
	struct kvm_vcpu *vcpu = index < KVM_MAX_VCPUS ? kvm_get_vcpu(vm->kvm, index) : NULL;
	unsigned long deadline = jiffies + JOB_TIMEOUT;
	struct louver_job job = { fn, data };

	if (!vcpu)
		return -ENOENT;

	init_completion(&job.done);
	vm->job = &job;
	smp_store_release(&vm->job_vcpu, vcpu); /* pairs with take_job() */

	kvm_make_request(KVM_REQ_LOUVER, vcpu);
	kvm_make_request(KVM_REQ_UNBLOCK, vcpu);
	kvm_vcpu_kick(vcpu);
	wake_up_all(&vm->wakeup);
	do {
		try_running_job_here(vm, vcpu);
		if (time_after(jiffies, deadline) && take_job(vm, vcpu))
			return -ETIMEDOUT;
	} while (!wait_for_completion_timeout(&job.done, 1));
	return job.result;
}

/* For how many jiffies the vCPU must stay out of the guest, for whichever reason lasts longest. */
static long hold_remaining(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct kvm_vcpu *borrower = READ_ONCE(vm->borrower);
	long remaining = louver_answer_remaining(vm);

	/* Nothing wakes the vCPU when the host passes its self-test, so it looks each second. */
	if (READ_ONCE(vm->held))
		return READ_ONCE(vm->held) == LOUVER_HELD_UNTESTED ? HZ : MAX_SCHEDULE_TIMEOUT;
	if (READ_ONCE(vm->holds))
		remaining = max_t(long, remaining, READ_ONCE(vm->held_until) - jiffies);
	if (borrower && borrower != vcpu)
		remaining = max_t(long, remaining, READ_ONCE(vm->loan_due) - jiffies);
	return remaining;
}

/*
 * Runs the job posted for the vCPU, if any. Then waits, running further jobs, for as long as
 * the vCPU must stay out of the guest. Drops SRCU while it sleeps.
 */
void louver_serve(struct louver_vm *vm, struct kvm_vcpu *vcpu)
	__must_hold(&vcpu->kvm->srcu)
{
	for (;;) {
		long remaining;

		run_job(vm, vcpu);
		louver_release_if_tested(vm);
		remaining = hold_remaining(vm, vcpu);
		if (remaining <= 0)
			return;
		/* The signal is for user space. The request keeps the vCPU out of the guest. */
		if (signal_pending(current)) {
			kvm_make_request(KVM_REQ_LOUVER, vcpu);
			return;
		}

		kvm_vcpu_srcu_read_unlock(vcpu);
		wait_event_interruptible_timeout(vm->wakeup, READ_ONCE(vm->job_vcpu) == vcpu ||
						 hold_remaining(vm, vcpu) <= 0, remaining);
		kvm_vcpu_srcu_read_lock(vcpu);
	}
}

/* Keeps all vCPUs out of the guest until louver_release(), or until jiffies reaches @until. */
void louver_hold(struct louver_vm *vm, unsigned long until)
{
	scoped_guard(spinlock_irq, &vm->wakeup.lock) {
		if (!vm->holds || time_after(until, vm->held_until))
			WRITE_ONCE(vm->held_until, until);
		WRITE_ONCE(vm->holds, vm->holds + 1);
	}
	kvm_make_all_cpus_request(vm->kvm, KVM_REQ_LOUVER);
}

/* Undoes one louver_hold(), even if its time is up. */
void louver_release(struct louver_vm *vm)
{
	scoped_guard(spinlock_irq, &vm->wakeup.lock)
		WRITE_ONCE(vm->holds, vm->holds - 1);
	wake_up_all(&vm->wakeup);
}
