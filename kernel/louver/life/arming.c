// SPDX-License-Identifier: GPL-2.0-only
/*
 * Turns protection on with no ioctl, at the moments when no daemon could be in time: as a VM is
 * created, and when a new kernel ends a standby. Standby means that protection is off, since
 * the kernel has its own KPTI.
 */
#include "life.h"

static bool arm;
module_param(arm, bool, 0644);
MODULE_PARM_DESC(arm, "Create each VM with Louver's protection on");

static unsigned int force;
module_param(force, uint, 0644);
MODULE_PARM_DESC(force, "Create each VM with these bits of IA32_SPEC_CTRL forced, if the processor has them");

/* Turns protection on, and logs @event. Each vCPU joins before its next entry. */
void louver_turn_on(struct louver_vm *vm, u32 event)
{
	lockdep_assert_held(&vm->lock);
	louver_check_room(vm);
	/*
	 * The next kernel may have KPTI too, so its first process waits for the daemon's
	 * verdict.
	 */
	vm->first_process_waits |= vm->standing_by;
	vm->protected = true;
	vm->standing_by = false;
	WRITE_ONCE(vm->tracker, LOUVER_TRACK_ROOTS);
	louver_note(vm, event);
	louver_rebuild_windows(vm);
}

/* Gives a new VM what the parameters ask for. If this fails, so does KVM_CREATE_VM. */
int louver_vm_created(struct kvm *kvm)
{
	u32 forced = READ_ONCE(force) & louver_host_can_force();
	bool is_armed = READ_ONCE(arm);
	struct louver_vm *vm;

	if ((!is_armed && !forced) || !louver_host_can_protect())
		return 0;
	vm = louver_vm_get(kvm);
	if (!vm)
		return -ENOMEM;

	guard(mutex)(&vm->lock);
	vm->forced = forced;
	if (!is_armed)
		return 0;
	/* Only the daemon knows which VMs require protection. Until it has said, each does. */
	vm->required = true;
	louver_turn_on(vm, LOUVER_EVENT_CREATED);
	louver_hold_if_untested(vm);
	return 0;
}

/*
 * Whether to refuse KVM_SET_NESTED_STATE, since a protected guest has a VMCS of its own. Its
 * VMs could not go on, and it is better that its migration fails.
 */
bool louver_refuses_nested_state(struct kvm_vcpu *vcpu, const struct kvm_nested_state *state)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);

	if (!vm || !READ_ONCE(vm->protected) || state->hdr.vmx.vmcs12_pa == INVALID_GPA)
		return false;
	pr_warn_ratelimited("louver: %s: cannot protect a guest that runs VMs\n", vcpu->kvm->stats_id);
	return true;
}
