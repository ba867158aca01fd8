// SPDX-License-Identifier: GPL-2.0-only
/*
 * Reads from a vCPU's registers where its kernel lies, and whether that can be isolated. A
 * layout is the registers by which the processor enters the kernel: those of the descriptor
 * tables, the system-call MSRs, the paging mode, and whether CET is on.
 */
#include "guest.h"

#define MAX_SEGMENTS	64

#define read_range(name) \
	((struct louver_range){ vmcs_readl(name##_BASE), vmcs_read32(name##_LIMIT) + 1ULL })

/*
 * Each VM entry pays for this, so it reads the VMCS directly. That is up to date, since KVM's
 * cache of segments writes through.
 */
static __always_inline struct louver_layout layout_of(struct kvm_vcpu *vcpu)
{
	bool has_ldt = !(vmcs_read32(GUEST_LDTR_AR_BYTES) & VMX_AR_UNUSABLE_MASK);

	return (struct louver_layout){
		.idt = read_range(GUEST_IDTR),
		.gdt = read_range(GUEST_GDTR),
		.ldt = has_ldt ? read_range(GUEST_LDTR) : (struct louver_range){},
		.tss = read_range(GUEST_TR),
		.lstar = louver_lstar(vcpu),
		.syscall_mask = louver_syscall_mask(vcpu),
		.sysenter_eip = vmcs_readl(GUEST_SYSENTER_EIP),
		.levels = louver_levels(vcpu),
		.has_cet = kvm_is_cr4_bit_set(vcpu, X86_CR4_CET),
	};
}

void louver_read_layout(struct kvm_vcpu *vcpu, struct louver_layout *layout)
{
	*layout = layout_of(vcpu);
}

static bool same_range(struct louver_range a, struct louver_range b)
{
	return a.base == b.base && a.size == b.size;
}

/* Whether the vCPU's layout is still @known. */
bool louver_has_layout(struct kvm_vcpu *vcpu, const struct louver_layout *known)
{
	struct louver_layout now = layout_of(vcpu);

	return same_range(now.idt, known->idt) && same_range(now.gdt, known->gdt) &&
	       same_range(now.ldt, known->ldt) && same_range(now.tss, known->tss) &&
	       now.lstar == known->lstar && now.syscall_mask == known->syscall_mask &&
	       now.sysenter_eip == known->sysenter_eip && now.levels == known->levels &&
	       now.has_cet == known->has_cet;
}

/*
 * Whether the vCPU runs a kernel in the upper half, with paging, to judge by its IDT. Only such
 * a vCPU gets Louver's EPTs. Firmware and loaders keep their IDT low, and run no process.
 * The kexec of old kernels leaves the IDT high, but empty.
 */
bool louver_runs_high_kernel(struct kvm_vcpu *vcpu)
{
	unsigned int levels = louver_levels(vcpu);

	return levels && vmcs_readl(GUEST_IDTR_BASE) >= louver_upper_half(levels) &&
	       vmcs_read32(GUEST_IDTR_LIMIT);
}

/*
 * Reads the registers of the guest's own kernel. A kernel that runs VMs loads their LSTAR into
 * the processor, and a process can choose that value. So the LSTAR that counts is the one that
 * the kernel set outside VMX operation.
 */
struct louver_own_kernel louver_own_kernel(struct kvm_vcpu *vcpu)
{
	struct louver_own_kernel kernel = { .lstar = louver_anchor(vcpu)->own_lstar };
	struct louver_nested_host host;

	if (!is_guest_mode(vcpu)) {
		kernel.levels = louver_levels(vcpu);
		kernel.cr3 = kvm_read_cr3(vcpu);
		kernel.sysenter_eip = vmcs_readl(GUEST_SYSENTER_EIP);
		kernel.has_smep = kvm_is_cr4_bit_set(vcpu, X86_CR4_SMEP);
		return kernel;
	}
	host = louver_nested_host(vcpu);
	if (host.is_long_mode)
		kernel.levels = host.cr4 & X86_CR4_LA57 ? PT64_ROOT_5LEVEL : PT64_ROOT_4LEVEL;
	kernel.cr3 = host.cr3;
	kernel.sysenter_eip = host.sysenter_eip;
	kernel.has_smep = host.cr4 & X86_CR4_SMEP;
	return kernel;
}

/* The lowest address among the IDT, the GDT, the TSS and the system-call entry. */
static u64 lowest_entry(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	u64 entry = layout->levels <= PT32E_ROOT_LEVEL ? layout->sysenter_eip :
							 louver_anchor(vcpu)->own_lstar;

	return min3(layout->idt.base, layout->gdt.base, min(layout->tss.base ?: U64_MAX, entry ?: U64_MAX));
}

/* The address of the guest's page-fault handler, or zero if the IDT cannot be read. */
u64 louver_fault_handler(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	size_t size = louver_idt_stride(layout);
	gate_desc gate = {};

	louver_read_virtual(vcpu, layout->idt.base + PF_VECTOR * size, &gate, size);
	return gate_offset(&gate);
}

/*
 * The lowest address to hide from user mode. A 32-bit kernel takes the last GiB, or the last
 * two.
 */
u64 louver_kernel_base(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	if (layout->levels > PT32E_ROOT_LEVEL)
		return louver_upper_half(layout->levels);
	return min(lowest_entry(vcpu, layout), louver_fault_handler(vcpu, layout)) >= LOUVER_PAE_BASE ?
	       LOUVER_PAE_BASE : SZ_2G;
}

/* Whether the vCPU is waiting to be started, or is halted with interrupts off. */
static bool is_parked(struct kvm_vcpu *vcpu)
{
	if (louver_mp_state(vcpu) == KVM_MP_STATE_HALTED)
		return !(vmx_get_rflags(vcpu) & X86_EFLAGS_IF);
	return louver_mp_state(vcpu) != KVM_MP_STATE_RUNNABLE;
}

/*
 * Whether the vCPU may run processes. User mode needs a ring-3 segment, and a TSS to leave by.
 * Without paging it does not count, since nothing is kept from it then.
 */
static bool has_user_mode(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	unsigned int segments = min_t(u64, layout->gdt.size / 8, MAX_SEGMENTS);
	struct x86_exception fault;
	struct desc_struct segment;
	gpa_t gpa;

	if (!is_paging(vcpu))
		return false;
	if (vmx_get_cpl(vcpu) == 3)
		return true;
	if (!layout->tss.base)
		return false;
	for (unsigned int i = 0; i < segments; i++) {
		gpa = kvm_mmu_gva_to_gpa_read(vcpu, layout->gdt.base + i * 8, &fault);
		if (gpa != INVALID_GPA && !kvm_read_guest(vcpu->kvm, gpa, &segment, sizeof(segment)) &&
		    segment.p && segment.s && segment.dpl == 3)
			return true;
	}
	return false;
}

/* Returns the LOUVER_VCPU_* condition that says whether the vCPU can be isolated, or why not. */
u32 louver_condition(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	if (is_guest_mode(vcpu) ||
	    (!louver_forbids_nesting(vcpu) && louver_has_nested_vmcs(vcpu)))
		return LOUVER_VCPU_NESTED;
	if (louver_anchor(vcpu)->cell)
		return LOUVER_VCPU_CELL;
	if (is_smm(vcpu))
		return LOUVER_VCPU_IN_SMM;
	if (is_parked(vcpu))
		return LOUVER_VCPU_OFFLINE;
	if (louver_runs_high_kernel(vcpu) && layout->tss.base &&
	    lowest_entry(vcpu, layout) >= louver_upper_half(layout->levels))
		return LOUVER_VCPU_SUPPORTED;
	return has_user_mode(vcpu, layout) ? LOUVER_VCPU_LOW_KERNEL : LOUVER_VCPU_OFFLINE;
}
