// SPDX-License-Identifier: GPL-2.0-only
/* A log of what has lately happened to a VM, for its operator. Isolation does not rest on it. */
#define pr_fmt(fmt) "louver: " fmt

#include "base.h"

static const char *change_of_state(u32 kind)
{
	switch (kind) {
	case LOUVER_EVENT_CREATED:
	case LOUVER_EVENT_PROTECTED:
		return "protection is on";
	case LOUVER_EVENT_UNPROTECTED:
	case LOUVER_EVENT_STANDING_BY:
		return "protection is off";
	case LOUVER_EVENT_HELD:
		return "held, since it requires protection and cannot have it; see `louver vm status`";
	case LOUVER_EVENT_RELEASED:
		return "no longer held";
	case LOUVER_EVENT_FORCED_CHANGED:
		return "the forced bits of IA32_SPEC_CTRL have changed";
	default:
		return NULL;
	}
}

/* Records a LOUVER_EVENT_*. A change of the VM's state goes to the kernel's log too. */
void louver_note(struct louver_vm *vm, u32 kind)
{
	const char *change = change_of_state(kind);
	u64 now = ktime_get_real_ns();

	lockdep_assert_held(&vm->lock);
	vm->events[vm->event_count % LOUVER_MAX_EVENTS] =
		(struct louver_event){ now, kind, vm->event_count };
	vm->event_count++;
	if (!change)
		return;

	vm->since = now;
	/*
	 * The kernel's log has these even if no daemon runs. A guest cannot flood it: before it
	 * can cause another such message, a privileged ioctl or a reset must have undone the
	 * last change.
	 */
	if (kind != LOUVER_EVENT_CREATED)
		pr_info("%s: %s\n", vm->kvm->stats_id, change);
}
