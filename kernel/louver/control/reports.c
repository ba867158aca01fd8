// SPDX-License-Identifier: GPL-2.0-only
/*
 * The ioctls that copy out a VM's recent events, the recent exits that Louver caused on a vCPU,
 * and the plan of the gates in force.
 */
#include "control.h"

/* Unrolls a ring that has had @count entries, oldest first. Returns how many it holds. */
static u32 unroll(void *to, const void *ring, size_t size, u32 room, u64 count)
{
	u32 held = min_t(u64, count, room);

	for (u32 i = 0; i < held; i++)
		memcpy(to + i * size, ring + (count - held + i) % room * size, size);
	return held;
}

int louver_get_events(struct louver_vm *vm, struct louver_events *out)
{
	if (mutex_lock_killable(&vm->lock))
		return -EINTR;
	out->count = unroll(out->events, vm->events, sizeof(*vm->events), LOUVER_MAX_EVENTS,
			    vm->event_count);
	mutex_unlock(&vm->lock);
	return 0;
}

static int copy_traps(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);
	struct louver_traps *out = data;

	out->count = !lv ? 0 : unroll(out->traps, lv->traps, sizeof(*lv->traps), LOUVER_MAX_TRAPS,
				      lv->trap_count);
	return 0;
}

int louver_get_traps(struct louver_vm *vm, struct louver_traps *out)
{
	return louver_on_vcpu(vm, out->vcpu, copy_traps, out);
}

int louver_get_plan(struct louver_vm *vm, struct louver_placed *out)
{
	struct louver_gates *gates;

	if (mutex_lock_killable(&vm->lock))
		return -EINTR;
	gates = louver_gates_of(vm);
	if (gates) {
		out->plan = gates->plan;
		for (int i = 0; i < gates->plan.exit_count; i++)
			out->exit_gates[i] = gates->exits[i].placed;
	}
	mutex_unlock(&vm->lock);
	return 0;
}
