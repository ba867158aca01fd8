// SPDX-License-Identifier: GPL-2.0-only
/*
 * What a VM and its attendant say to each other. The attendant is the daemon, which polls
 * /dev/louver for the VM's calls, and answers with LOUVER_ATTEND.
 *
 * The attendant says whether the guest is required, which means that none of its processes may
 * run unprotected. If one would, the whole guest is held: no vCPU enters it.
 *
 * The VM calls at each new kernel's first process. By then the kernel has patched its text, so
 * that is the moment to plan its gates (the stubs that spare system calls and interrupts a VM
 * exit), or to find that it has its own KPTI. The process waits a little for the answer.
 * Without one it runs in trap mode, where each entry to the kernel and each return exits. So
 * isolation never rests on the attendant.
 */
#include "base.h"

static bool untested;
module_param(untested, bool, 0644);
MODULE_PARM_DESC(untested, "Hold each new guest kernel that requires protection, for the host's self-test");

/* Whether the VM has a call that no attendant has answered. */
bool louver_has_called(struct louver_vm *vm)
{
	return READ_ONCE(vm->calls) != READ_ONCE(vm->answered);
}

/* For how many jiffies the vCPUs still wait for the attendant. Zero or less if they need not. */
long louver_answer_remaining(struct louver_vm *vm)
{
	if (!louver_has_called(vm) || !atomic_read(&vm->attendants))
		return 0;
	return READ_ONCE(vm->answer_due) - jiffies;
}

/* Calls the attendant, and has the vCPUs wait up to @patience jiffies for its answer. */
static void call(struct louver_vm *vm, unsigned long patience)
{
	WRITE_ONCE(vm->answer_due, jiffies + patience);
	WRITE_ONCE(vm->calls, vm->calls + 1);
	louver_stop_vcpus(vm);
	wake_up_all(&vm->wakeup);
}

/*
 * A vCPU is about to run a process. If that is the first of a new kernel, calls the attendant.
 * A guest that has migrated in does not wait for the answer, since that would add to its
 * downtime.
 */
void louver_note_first_process(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (vm->ran_process)
		return;
	vm->ran_process = true;
	if (vm->kernel_changes || vm->first_process_waits)
		call(vm, vm->first_process_waits ? msecs_to_jiffies(LOUVER_ANSWER_MS) : 0);
	vm->first_process_waits = false;
}

/*
 * Keeps every vCPU out of the guest until louver_release_guest(), and calls the attendant.
 * @cause is a LOUVER_HELD_*. A guest that is held already keeps its first.
 */
void louver_hold_guest(struct louver_vm *vm, u8 cause)
{
	lockdep_assert_held(&vm->lock);
	if (vm->held)
		return;
	WRITE_ONCE(vm->held, cause);
	louver_note(vm, LOUVER_EVENT_HELD);
	call(vm, 0);
}

void louver_release_guest(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (!vm->held)
		return;
	WRITE_ONCE(vm->held, 0);
	louver_note(vm, LOUVER_EVENT_RELEASED);
	wake_up_all(&vm->wakeup);
}

/*
 * Holds a required guest that is about to run a new kernel, if user space has said that the
 * host has not passed its self-test. Protection may not work there, so it must not be relied on
 * even until the daemon has seen the VM.
 */
void louver_hold_if_untested(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (vm->required && READ_ONCE(untested))
		louver_hold_guest(vm, LOUVER_HELD_UNTESTED);
}

/*
 * Ends such a hold once the host has passed, if no attendant is there to do that. The guest goes
 * on in trap mode, as any new one would. Takes vm->lock.
 */
void louver_release_if_tested(struct louver_vm *vm)
{
	if (READ_ONCE(vm->held) != LOUVER_HELD_UNTESTED || READ_ONCE(untested) ||
	    atomic_read(&vm->attendants))
		return;

	guard(mutex)(&vm->lock);
	if (vm->held == LOUVER_HELD_UNTESTED && vm->protected)
		louver_release_guest(vm);
}
