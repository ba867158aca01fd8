// SPDX-License-Identifier: GPL-2.0-only
/* Reads from a vCPU's registers where its kernel lies, and whether that can be isolated. */
#include "louver.h"
#include "smm.h"

#define PAE_USUAL_BASE	(3UL * SZ_1G)
#define MAX_SEGMENTS	64

static struct louver_range segment_range(struct kvm_vcpu *vcpu, int index)
{
	struct kvm_segment segment;

	vmx_get_segment(vcpu, &segment, index);
	if (segment.unusable)
		return (struct louver_range){};
	return (struct louver_range){ segment.base, segment.limit + 1ULL };
}

static u64 guest_msr(struct kvm_vcpu *vcpu, u32 index)
{
	struct vmx_uret_msr *msr = vmx_find_uret_msr(to_vmx(vcpu), index);

	return msr ? msr->data : 0;
}

void louver_read_layout(struct kvm_vcpu *vcpu, struct louver_layout *layout)
{
	*layout = (struct louver_layout){
		.idt = { vmcs_readl(GUEST_IDTR_BASE), vmcs_read32(GUEST_IDTR_LIMIT) + 1 },
		.gdt = { vmcs_readl(GUEST_GDTR_BASE), vmcs_read32(GUEST_GDTR_LIMIT) + 1 },
		.ldt = segment_range(vcpu, VCPU_SREG_LDTR),
		.tss = segment_range(vcpu, VCPU_SREG_TR),
		.lstar = guest_msr(vcpu, MSR_LSTAR),
		.syscall_mask = guest_msr(vcpu, MSR_SYSCALL_MASK),
		.sysenter_eip = vmcs_readl(GUEST_SYSENTER_EIP),
		.levels = louver_levels(vcpu),
	};
}

/*
 * Firmware and loaders keep their IDT low, and run no process. They get no
 * views. The kexec of old kernels leaves it high, but empty.
 */
bool louver_runs_high_kernel(struct kvm_vcpu *vcpu)
{
	unsigned int levels = louver_levels(vcpu);

	return levels && vmcs_readl(GUEST_IDTR_BASE) >= louver_upper_half(levels) &&
	       vmcs_read32(GUEST_IDTR_LIMIT);
}

static u64 lowest_entry(const struct louver_layout *layout)
{
	u64 entry = layout->levels == PT32E_ROOT_LEVEL ? layout->sysenter_eip : layout->lstar;

	return min3(layout->idt.base, layout->gdt.base, min(layout->tss.base ?: U64_MAX, entry ?: U64_MAX));
}

/* A 32-bit kernel takes one GiB or two. */
u64 louver_kernel_base(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	u16 gate[4] = {};

	if (layout->levels != PT32E_ROOT_LEVEL)
		return louver_upper_half(layout->levels);
	louver_read_virtual(vcpu, layout->idt.base + PF_VECTOR * sizeof(gate), gate, sizeof(gate));
	return min_t(u64, lowest_entry(layout), (u32)gate[3] << 16) >= PAE_USUAL_BASE ?
	       PAE_USUAL_BASE : SZ_2G;
}

/* Waiting to be started, or left halted for good. */
static bool is_parked(struct kvm_vcpu *vcpu)
{
	if (vcpu->arch.mp_state == KVM_MP_STATE_HALTED)
		return !(vmx_get_rflags(vcpu) & X86_EFLAGS_IF);
	return vcpu->arch.mp_state != KVM_MP_STATE_RUNNABLE;
}

/* User mode needs a code segment, and a TSS to leave by. */
static bool has_user_mode(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	unsigned int segments = min_t(u64, layout->gdt.size / 8, MAX_SEGMENTS);
	struct x86_exception fault;
	struct desc_struct segment;
	gpa_t gpa;

	if (!is_protmode(vcpu) || !layout->tss.base)
		return false;
	if (vmx_get_cpl(vcpu) == 3)
		return true;
	for (unsigned int i = 0; i < segments; i++) {
		gpa = kvm_mmu_gva_to_gpa_read(vcpu, layout->gdt.base + i * 8, &fault);
		if (gpa != INVALID_GPA && !kvm_read_guest(vcpu->kvm, gpa, &segment, sizeof(segment)) &&
		    segment.p && segment.s && segment.dpl == 3)
			return true;
	}
	return false;
}

u32 louver_condition(struct kvm_vcpu *vcpu, const struct louver_layout *layout)
{
	if (is_guest_mode(vcpu) ||
	    (!louver_forbids_nesting(vcpu) && to_vmx(vcpu)->nested.current_vmptr != INVALID_GPA))
		return LOUVER_VCPU_NESTED;
	if (is_smm(vcpu) || is_parked(vcpu))
		return LOUVER_VCPU_OFFLINE;
	if (louver_runs_high_kernel(vcpu) && layout->tss.base &&
	    lowest_entry(layout) >= louver_upper_half(layout->levels))
		return LOUVER_VCPU_SUPPORTED;
	if (!has_user_mode(vcpu, layout))
		return LOUVER_VCPU_OFFLINE;
	return layout->levels ? LOUVER_VCPU_LOW_KERNEL : LOUVER_VCPU_NO_PAE;
}
