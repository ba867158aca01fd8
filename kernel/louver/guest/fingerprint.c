// SPDX-License-Identifier: GPL-2.0-only
/*
 * Recognises the kernel that a VM is on standby for. Standby means that protection is off,
 * since user space found that the kernel has its own KPTI. The fingerprint is the first bytes
 * of the kernel's system-call entries, which is the code that KPTI was found in. If a snapshot
 * brings back the same bytes, the standby goes on.
 */
#include "guest.h"

static void read_entry_code(struct kvm_vcpu *vcpu, const struct louver_own_kernel *kernel,
			    u64 address, struct louver_entry_code *code)
{
	gfn_t root = gpa_to_gfn(kernel->cr3 & LOUVER_ADDRESS_MASK);
	size_t size = min(sizeof(code->bytes), PAGE_SIZE - offset_in_page(address));
	struct louver_walk walk;
	bool is_mapped;

	*code = (struct louver_entry_code){};
	if (!address || !kernel->levels)
		return;
	if (kernel->levels <= PT32E_ROOT_LEVEL)
		is_mapped = !is_guest_mode(vcpu) && louver_walk_current(vcpu, address, &walk);
	else
		is_mapped = louver_walk(vcpu->kvm, root, kernel->levels, address, &walk);
	code->is_known = is_mapped &&
			 louver_read_frame(vcpu->kvm, walk.gfn, code->bytes, offset_in_page(address), size);
}

static int read_fingerprint(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_own_kernel kernel = louver_own_kernel(vcpu);
	struct louver_fingerprint *fingerprint = data;

	read_entry_code(vcpu, &kernel, kernel.lstar, &fingerprint->syscall);
	read_entry_code(vcpu, &kernel, kernel.sysenter_eip, &fingerprint->sysenter);
	return 0;
}

static bool is_known(const struct louver_fingerprint *fingerprint)
{
	return fingerprint->syscall.is_known || fingerprint->sysenter.is_known;
}

/*
 * Takes the fingerprint from the first vCPU that can read one. If none can, it stays unknown,
 * and any state that user space loads will end the standby. The caller holds vm->control.
 */
int louver_take_fingerprint(struct louver_vm *vm, struct louver_fingerprint *fingerprint)
{
	int r = 0;

	*fingerprint = (struct louver_fingerprint){};
	for (u32 i = 0; i < atomic_read(&vm->kvm->online_vcpus) && !r && !is_known(fingerprint); i++)
		r = louver_on_vcpu(vm, i, read_fingerprint, fingerprint);
	return r;
}

/* Whether the vCPU's kernel has the @known fingerprint. An unknown one matches nothing. */
bool louver_has_fingerprint(struct kvm_vcpu *vcpu, const struct louver_fingerprint *known)
{
	struct louver_fingerprint now;

	read_fingerprint(vcpu, &now);
	return is_known(known) && !memcmp(&now, known, sizeof(now));
}
