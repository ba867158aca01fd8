/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The hooks that KVM's VMX code calls. Each passes a protected vCPU on to run/entry.c or
 * run/exits.c, one that has its owner's views to run/cell.c, and one with forced bits of
 * IA32_SPEC_CTRL to run/forcing.c. Include this after vmx.h.
 */
#ifndef LOUVER_VMX_HOOKS_H
#define LOUVER_VMX_HOOKS_H

/* From louver_handle_exit(): KVM must handle the exit. No handler of KVM's returns this value. */
#define LOUVER_NOT_OURS 2

void louver_note_virtual_nmis(bool are_on);
void louver_init(void);
void louver_exit(void);
void louver_vcpu_free(struct kvm_vcpu *vcpu);
void louver_cell_free(struct kvm_vcpu *vcpu);

void louver_note_msr(struct kvm_vcpu *vcpu, const struct msr_data *msr);
bool louver_refuses_nested_state(struct kvm_vcpu *vcpu, const struct kvm_nested_state *state);

void __louver_enter(struct kvm_vcpu *vcpu);
void __louver_leave(struct kvm_vcpu *vcpu);
void __louver_flush_tlb(struct louver_vcpu *lv);
void __louver_filter_perf_msrs(struct kvm_vcpu *vcpu, struct perf_guest_switch_msr *msrs, int count);
int __louver_handle_exit(struct kvm_vcpu *vcpu, fastpath_t fastpath);

void louver_cell_enter(struct kvm_vcpu *vcpu);
void louver_cell_leave(struct kvm_vcpu *vcpu);
void louver_cell_flush_tlb(struct louver_cell *cell);
int louver_cell_handle_exit(struct kvm_vcpu *vcpu, fastpath_t fastpath);

void louver_forcing_enter(struct kvm_vcpu *vcpu);
void louver_forcing_leave(struct kvm_vcpu *vcpu);

/* Whether the vCPU has forced bits, or either a struct louver_vcpu or a struct louver_cell. */
static inline bool louver_is_hooked(struct kvm_vcpu *vcpu)
{
	return unlikely(to_vmx(vcpu)->louver.is_hooked);
}

static inline void louver_enter(struct kvm_vcpu *vcpu)
{
	if (!louver_is_hooked(vcpu))
		return;
	if (to_vmx(vcpu)->louver.lv)
		__louver_enter(vcpu);
	else if (to_vmx(vcpu)->louver.cell)
		louver_cell_enter(vcpu);
	if (to_vmx(vcpu)->louver.forcing.bits)
		louver_forcing_enter(vcpu);
}

static inline void louver_leave(struct kvm_vcpu *vcpu)
{
	if (!louver_is_hooked(vcpu))
		return;
	if (to_vmx(vcpu)->louver.lv)
		__louver_leave(vcpu);
	else if (to_vmx(vcpu)->louver.cell)
		louver_cell_leave(vcpu);
	if (to_vmx(vcpu)->louver.forcing.is_forced)
		louver_forcing_leave(vcpu);
}

/* Whether KVM is to read IA32_SPEC_CTRL after this run, even if the guest cannot write it. */
static inline bool louver_checks_spec_ctrl(struct vcpu_vmx *vmx)
{
	return unlikely(vmx->louver.forcing.is_forced);
}

static inline void louver_flush_tlb(struct kvm_vcpu *vcpu)
{
	if (!louver_is_hooked(vcpu))
		return;
	if (to_vmx(vcpu)->louver.lv)
		__louver_flush_tlb(to_vmx(vcpu)->louver.lv);
	else if (to_vmx(vcpu)->louver.cell)
		louver_cell_flush_tlb(to_vmx(vcpu)->louver.cell);
}

static inline int louver_handle_exit(struct kvm_vcpu *vcpu, fastpath_t fastpath)
{
	if (!louver_is_hooked(vcpu))
		return LOUVER_NOT_OURS;
	if (to_vmx(vcpu)->louver.lv)
		return __louver_handle_exit(vcpu, fastpath);
	return to_vmx(vcpu)->louver.cell ? louver_cell_handle_exit(vcpu, fastpath) : LOUVER_NOT_OURS;
}

static inline void louver_filter_perf_msrs(struct kvm_vcpu *vcpu,
					   struct perf_guest_switch_msr *msrs, int count)
{
	if (louver_is_hooked(vcpu))
		__louver_filter_perf_msrs(vcpu, msrs, count);
}

/* Writes to these MSRs can be signs of another kernel; see life/succession.c. */
static inline void louver_set_msr(struct kvm_vcpu *vcpu, const struct msr_data *msr)
{
	if (unlikely(msr->index == MSR_LSTAR || msr->index == MSR_IA32_SYSENTER_EIP ||
		     msr->index == MSR_IA32_TSC))
		louver_note_msr(vcpu, msr);
}

/* A nested VM would run outside Louver's EPTs, so a protected guest cannot start one. */
static inline bool louver_forbids_nesting(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->louver.lv;
}

#endif
