// SPDX-License-Identifier: GPL-2.0-only
/*
 * Notices when a guest's kernel may have given way to another, by a boot, kexec, a resume from
 * disk or a snapshot. An event that suggests so is called a sign. All that is known of the old
 * kernel is then dropped. If the VM was on standby, with protection off since that kernel had
 * its own KPTI, protection comes back on.
 *
 * A false sign is costly: it makes each system call of such a guest exit, and fails its nested
 * VMs. So what a running kernel or its VMM does as a matter of course is no sign: starting a
 * processor, running VMs, or writing registers back.
 */
#include "life.h"

/* Bits of anchor->signs, which the vCPU takes before its next entry. */
#define SIGN_OF_BOOT	BIT(0)	/* the guest did what a kernel does as it starts */
#define SIGN_OF_LOAD	BIT(1)	/* user space replaced the vCPU's state, and perhaps memory */
#define SIGN_OF_REWRITE	BIT(2)	/* the guest wrote the system-call entry that it had */

/* anchor->start: how far a vCPU has come since it last ran without paging. */
enum start {
	STARTED,
	/* It left a kernel, or is the one that boots the others. That was a sign. */
	BOOTING,
	/* Another vCPU is starting it, so it will run the kernel which that one runs. */
	JOINING,
	JOINING_WITH_PAGING,
};

/*
 * Leaves a sign for louver_take_signs(). Takes no lock: the emulator can write an MSR under
 * vm->lock.
 */
static void note_sign(struct kvm_vcpu *vcpu, u8 sign)
{
	if (!to_louver_vm(vcpu->kvm))
		return;
	louver_anchor(vcpu)->signs |= sign;
	kvm_make_request(KVM_REQ_LOUVER, vcpu);
}

/*
 * Looks for a sign in a write to LSTAR, SYSENTER_EIP or the TSC, and keeps own_lstar.
 *
 * A kernel sets its system-call entry before its first process, even after kexec or
 * hibernation. One that runs VMs sets LSTAR for them too, and may put its own back only after
 * it has left VMX. A VMM sets the TSC only along with a whole state.
 */
void louver_note_msr(struct kvm_vcpu *vcpu, const struct msr_data *msr)
{
	u32 entry_msr = is_long_mode(vcpu) ? MSR_LSTAR : MSR_IA32_SYSENTER_EIP;
	struct louver_anchor *anchor = louver_anchor(vcpu);
	bool changes_lstar = msr->index == MSR_LSTAR &&
			     msr->data != louver_lstar(vcpu);

	if (changes_lstar && !msr->host_initiated && msr->data == anchor->own_lstar)
		return;
	if (msr->index == MSR_LSTAR && (!louver_is_in_vmx(vcpu) || (msr->host_initiated && changes_lstar)))
		anchor->own_lstar = msr->data;

	if (msr->host_initiated) {
		if (msr->index == MSR_IA32_TSC)
			note_sign(vcpu, SIGN_OF_LOAD);
	} else if (msr->index == entry_msr && !louver_is_in_vmx(vcpu)) {
		if (anchor->start != JOINING && anchor->start != JOINING_WITH_PAGING)
			note_sign(vcpu, msr->index == MSR_LSTAR && !changes_lstar ? SIGN_OF_REWRITE : SIGN_OF_BOOT);
		anchor->start = STARTED;
	}
}

/*
 * User space is setting the registers, and a new RIP is a sign. QEMU writes the registers back
 * after each look at them, but then RIP stays as it was.
 */
void louver_setting_rip(struct kvm_vcpu *vcpu, unsigned long rip)
{
	if (!to_louver_vm(vcpu->kvm))
		return;
	vcpu_load(vcpu);
	if (rip != kvm_rip_read(vcpu))
		note_sign(vcpu, SIGN_OF_LOAD);
	vcpu_put(vcpu);
}

/* Whether the vCPU has just begun to run without paging, as a 32-bit kernel does at its start. */
static bool begins_without_paging(struct kvm_vcpu *vcpu)
{
	bool is_running = is_protmode(vcpu) && louver_mp_state(vcpu) == KVM_MP_STATE_RUNNABLE;
	u8 *start = &louver_anchor(vcpu)->start;

	if (is_paging(vcpu)) {
		if (*start == JOINING)
			*start = JOINING_WITH_PAGING;
		else if (*start == BOOTING)
			*start = STARTED;
		return false;
	}
	if (!is_running && !louver_is_boot_vcpu(vcpu))
		*start = JOINING;
	if (!is_running || *start == JOINING || *start == BOOTING)
		return false;
	*start = BOOTING;
	return true;
}

/*
 * Acts on a sign: forgets the old kernel, or turns protection on if the VM was on standby or
 * requires it. If @is_booting, the new kernel's first process will wait for the daemon.
 */
void louver_expect_kernel(struct louver_vm *vm, bool is_booting)
{
	lockdep_assert_held(&vm->lock);
	if (vm->ran_process || vm->standing_by)
		louver_note(vm, LOUVER_EVENT_KERNEL_ENDED);
	WRITE_ONCE(vm->kernel_changes, vm->kernel_changes + 1);
	vm->ran_process = false;
	vm->first_process_waits |= is_booting;
	/* Stopping the vCPUs ends their leases on IA32_SPEC_CTRL, which were the old kernel's. */
	if (READ_ONCE(vm->sets_forced)) {
		louver_stop_vcpus(vm);
		WRITE_ONCE(vm->sets_forced, false);
	}
	/* Whoever chose the reference has vouched for one kernel only. */
	if (vm->tracker == LOUVER_TRACK_REFERENCE)
		WRITE_ONCE(vm->tracker, LOUVER_TRACK_ROOTS);

	if (vm->protected)
		louver_forget(vm);
	else if (vm->standing_by || vm->required)
		louver_turn_on(vm, LOUVER_EVENT_PROTECTED);
	louver_hold_if_untested(vm);
}

static bool stands_by_for_this_kernel(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	return vm->standing_by && louver_has_fingerprint(vcpu, &vm->fingerprint);
}

static void take_loaded_state(struct louver_vm *vm, struct kvm_vcpu *vcpu)
{
	struct louver_layout layout;

	/* A processor that has just been plugged in has a new state too. */
	louver_read_layout(vcpu, &layout);
	if (!louver_is_boot_vcpu(vcpu) && louver_condition(vcpu, &layout) == LOUVER_VCPU_OFFLINE)
		return;
	if (stands_by_for_this_kernel(vm, vcpu))
		return;
	if (vm->held == LOUVER_HELD_EXPOSED)
		louver_release_guest(vm);
	louver_expect_kernel(vm, false);
}

/* Acts on the vCPU's signs. The state of SMM says nothing of the kernel, so signs wait for RSM. */
void louver_take_signs(struct kvm_vcpu *vcpu)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	struct louver_anchor *anchor = louver_anchor(vcpu);

	lockdep_assert_held(&vm->lock);
	if (is_smm(vcpu))
		return;
	if (!louver_is_in_vmx(vcpu) && begins_without_paging(vcpu))
		anchor->signs |= SIGN_OF_BOOT;
	if (anchor->signs & SIGN_OF_LOAD)
		take_loaded_state(vm, vcpu);
	/*
	 * Linux rewrites LSTAR as it loads KVM, so that is no sign if the entry code is still
	 * the standby's. A new kernel at the same address differs, since it has not patched its
	 * KPTI in yet.
	 */
	if ((anchor->signs & SIGN_OF_REWRITE) && !stands_by_for_this_kernel(vm, vcpu))
		anchor->signs |= SIGN_OF_BOOT;
	if (anchor->signs & SIGN_OF_BOOT)
		louver_expect_kernel(vm, true);
	anchor->signs = 0;
}
