/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 0: all that the rest of Louver knows of KVM's insides. A port to another series of
 * Linux changes series.h and the hooks, and should touch little else.
 *
 * Outside this folder, code includes none of KVM's private headers, and reads no field of
 * struct vcpu_vmx or of a vCPU's or VM's arch. It uses <linux/kvm_host.h>, the accessors
 * below, and these functions of KVM's under their own names. `make lint` holds it to that.
 *
 * The VMCS	vmcs_read32 vmcs_read64 vmcs_readl vmcs_write32 vmcs_write64 vmcs_writel
 *		__vmcs_readl __vmcs_writel vmcs_set_bits vmcs_clear_bits ept_sync_context
 *		vmx_set_intercept_for_msr vmx_update_exception_bitmap
 * Registers	kvm_rip_read kvm_rip_write kvm_rsp_write kvm_register_read kvm_get_linear_rip
 *		kvm_read_cr3 kvm_set_cr3 kvm_pdptr_read kvm_is_cr0_bit_set kvm_is_cr4_bit_set
 *		vmx_get_cpl vmx_get_rflags vmx_set_rflags vmx_get_interrupt_shadow vmx_set_segment
 *		vmx_get_segment vmx_set_interrupt_shadow kvm_rsp_read
 * Modes	is_protmode is_paging is_long_mode is_smm is_guest_mode
 * Exits	vmx_get_exit_qual vmx_get_intr_info is_exception_n is_gp_fault is_icebp
 *		is_invalid_opcode is_page_fault kvm_complete_insn_gp kvm_skip_emulated_instruction
 * Exceptions	kvm_queue_exception kvm_queue_exception_e kvm_queue_exception_p
 *		kvm_clear_exception_queue kvm_inject_emulated_page_fault
 * Memory	kvm_mmu_reset_context kvm_mmu_gva_to_gpa_read kvm_read_guest_virt
 *		kvm_write_guest_virt_system kvm_mmu_invlpg
 */
#ifndef LOUVER_KVM_H
#define LOUVER_KVM_H

#include <linux/kvm_host.h>

#include "kvm_emulate.h"
#include "mmu.h"
#include "pmu.h"
#include "smm.h"
#include "vmx/nested.h"
#include "vmx/vmx.h"
#include "vmx/x86_ops.h"
#include "x86.h"

#include "hooks.h"
#include "vmx_hooks.h"

/* Louver knows neither FRED nor LASS, which KVM must therefore keep from guests. */
static_assert(CR4_RESERVED_BITS & X86_CR4_FRED);
#ifdef X86_CR4_LASS
static_assert(CR4_RESERVED_BITS & X86_CR4_LASS);
#endif

/* What an exit handler returns to resume the guest. */
#define LOUVER_RESUME		1

/* host.c */
extern bool louver_mbec, louver_has_virtual_spec_ctrl;
extern int louver_lstar_slot, louver_syscall_mask_slot;
void louver_host_init(void);
u32 louver_host_features(void);
bool louver_host_can_protect(void);
bool louver_host_can_have_gates(void);
bool louver_host_can_have_cells(void);
u32 louver_host_can_force(void);

/* emulate.c */
struct louver_far_call {
	u16 selector;
	u32 next;	/* the address of the instruction after it */
};

bool louver_decode_far_call(struct kvm_vcpu *vcpu, struct louver_far_call *call);
int louver_emulate(struct kvm_vcpu *vcpu);
bool louver_try_emulating(struct kvm_vcpu *vcpu, int *result);

/* spec_ctrl.c */
u8 louver_passed_spec_ctrl(struct kvm_vcpu *vcpu);
void louver_intercept_spec_ctrl(struct kvm_vcpu *vcpu, u8 types, bool exits);
bool louver_can_virtualise_spec_ctrl(void);
void louver_virtualise_spec_ctrl(struct kvm_vcpu *vcpu, u64 mask, u64 shadow);
u64 louver_end_virtual_spec_ctrl(struct kvm_vcpu *vcpu);

/* ports.c */
bool louver_decode_port_access(struct kvm_vcpu *vcpu);
int louver_emulate_port_access(struct kvm_vcpu *vcpu);

/* The way from KVM's structures to Louver's. The vCPU's and the VM's state may be NULL. */

static inline struct louver_anchor *louver_anchor(struct kvm_vcpu *vcpu)
{
	return &to_vmx(vcpu)->louver;
}

/* Has the hooks call Louver for the vCPU, or no longer, after a change of its anchor. */
static inline void louver_update_hooks(struct kvm_vcpu *vcpu)
{
	struct louver_anchor *anchor = louver_anchor(vcpu);

	anchor->is_hooked = anchor->lv || anchor->cell || anchor->forcing.bits;
}

static inline struct louver_vcpu *to_louver_vcpu(struct kvm_vcpu *vcpu)
{
	return louver_anchor(vcpu)->lv;
}

static inline struct louver_vm *to_louver_vm(struct kvm *kvm)
{
	return smp_load_acquire(&to_kvm_vmx(kvm)->louver); /* see louver_set_vm() */
}

static inline void louver_set_vm(struct kvm *kvm, struct louver_vm *vm)
{
	/* The state lives as long as the VM, so readers need only this ordering. */
	smp_store_release(&to_kvm_vmx(kvm)->louver, vm);
}

/* The guest's registers and mode. */

/* These take all 64 bits in any mode, which KVM's accessors of these names do not everywhere. */
#define louver_rax(vcpu)		((vcpu)->arch.regs[VCPU_REGS_RAX])
#define louver_rcx(vcpu)		((vcpu)->arch.regs[VCPU_REGS_RCX])

static inline bool louver_is_boot_vcpu(struct kvm_vcpu *vcpu)
{
	return vcpu->vcpu_id == vcpu->kvm->arch.bsp_vcpu_id;
}

/*
 * Whether the CPL is 3. Far cheaper than vmx_get_cpl(), but only for a vCPU that is not in real
 * mode, as one on Louver's EPTs never is.
 */
static inline bool louver_in_user_mode(void)
{
	return VMX_AR_DPL(vmcs_read32(GUEST_SS_AR_BYTES)) == 3;
}

/* The levels of the guest's paging: 5, 4, 3 for PAE, whose PDPTEs count as one, 2, or 0 for none. */
static inline unsigned int louver_levels(struct kvm_vcpu *vcpu)
{
	if (is_long_mode(vcpu))
		return kvm_is_cr4_bit_set(vcpu, X86_CR4_LA57) ? PT64_ROOT_5LEVEL : PT64_ROOT_4LEVEL;
	if (!is_paging(vcpu))
		return 0;
	return is_pae_paging(vcpu) ? PT32E_ROOT_LEVEL : PT32_ROOT_LEVEL;
}

/* A KVM_MP_STATE_* value. */
static inline int louver_mp_state(struct kvm_vcpu *vcpu)
{
	return vcpu->arch.mp_state;
}

static inline bool louver_has_dirty_ring(struct kvm_vcpu *vcpu)
{
	return vcpu->kvm->dirty_ring_size;
}

static inline u64 louver_efer(struct kvm_vcpu *vcpu)
{
	return vcpu->arch.efer;
}

static inline u64 louver_host_efer(void)
{
	return kvm_host.efer;
}

/* KVM's copy of IA32_SPEC_CTRL. It loads that for each run, and gives it to the guest and the VMM. */
static inline u64 louver_spec_ctrl(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->spec_ctrl;
}

static inline void louver_set_spec_ctrl(struct kvm_vcpu *vcpu, u64 value)
{
	to_vmx(vcpu)->spec_ctrl = value;
}

static inline bool louver_uses_pebs(struct kvm_vcpu *vcpu)
{
	return vcpu_to_pmu(vcpu)->pebs_enable;
}

static inline u64 louver_syscall_mask(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->guest_uret_msrs[louver_syscall_mask_slot].data;
}

/* The value that the guest has written to LSTAR, and reads back. */
static inline u64 louver_lstar(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->guest_uret_msrs[louver_lstar_slot].data;
}

/* Loads the processor's LSTAR behind the guest's back. KVM restores the host's as usual. */
static inline void louver_override_lstar(u64 address)
{
	kvm_set_user_return_msr(louver_lstar_slot, address, -1ULL);
}

/* Has KVM load the guest's own LSTAR before the next entry. */
static inline void louver_restore_lstar(struct kvm_vcpu *vcpu)
{
	to_vmx(vcpu)->guest_uret_msrs_loaded = false;
}

/* Brings KVM's copy of CR3 up to date. */
static inline void louver_reread_cr3(struct kvm_vcpu *vcpu)
{
	vcpu->arch.cr3 = vmcs_readl(GUEST_CR3);
}

/* The guest's own VMs. */

/* Whether the guest has run VMXON. */
static inline bool louver_is_in_vmx(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->nested.vmxon;
}

static inline bool louver_has_nested_vmcs(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->nested.current_vmptr != INVALID_GPA;
}

/* The registers that the guest's kernel gets back when the VM that it is running exits. */
struct louver_nested_host {
	bool is_long_mode;
	u64 cr3, cr4, sysenter_eip;
};

static inline struct louver_nested_host louver_nested_host(struct kvm_vcpu *vcpu)
{
	const struct vmcs12 *vmcs12 = get_vmcs12(vcpu);

	return (struct louver_nested_host){
		vmcs12->vm_exit_controls & VM_EXIT_HOST_ADDR_SPACE_SIZE,
		vmcs12->host_cr3, vmcs12->host_cr4, vmcs12->host_ia32_sysenter_eip,
	};
}

/* The VMX controls, which KVM caches, and other settings for the next entry. */

static inline u32 louver_primary_controls(struct kvm_vcpu *vcpu)
{
	return exec_controls_get(to_vmx(vcpu));
}

static inline void louver_set_primary_control(struct kvm_vcpu *vcpu, u32 control)
{
	exec_controls_setbit(to_vmx(vcpu), control);
}

static inline void louver_clear_primary_control(struct kvm_vcpu *vcpu, u32 control)
{
	exec_controls_clearbit(to_vmx(vcpu), control);
}

static inline u32 louver_secondary_controls(struct kvm_vcpu *vcpu)
{
	return secondary_exec_controls_get(to_vmx(vcpu));
}

static inline void louver_set_secondary_controls(struct kvm_vcpu *vcpu, u32 controls)
{
	secondary_exec_controls_set(to_vmx(vcpu), controls);
}

/* The VM-entry and VM-exit controls, which say what the processor switches. */
struct louver_switch_controls {
	u32 entry, exit;
};

static inline struct louver_switch_controls louver_switch_controls(struct kvm_vcpu *vcpu)
{
	return (struct louver_switch_controls){
		vm_entry_controls_get(to_vmx(vcpu)), vm_exit_controls_get(to_vmx(vcpu)),
	};
}

static inline void louver_set_switch_controls(struct kvm_vcpu *vcpu,
					      struct louver_switch_controls controls)
{
	vm_entry_controls_set(to_vmx(vcpu), controls.entry);
	vm_exit_controls_set(to_vmx(vcpu), controls.exit);
}

/* Whether RDMSR and WRMSR of SYSENTER_EIP exit. KVM keeps to this when it works its intercepts out anew. */
static inline void louver_intercept_sysenter_eip(struct kvm_vcpu *vcpu, bool exits)
{
	louver_anchor(vcpu)->intercepts_sysenter_eip = exits;
	vmx_set_intercept_for_msr(vcpu, MSR_IA32_SYSENTER_EIP, MSR_TYPE_RW, exits);
}

/* Has a change of CR4.CET exit, until louver_release_cr4(). KVM may leave that bit to the guest. */
static inline void louver_watch_cet(struct kvm_vcpu *vcpu)
{
	if (likely(!(vcpu->arch.cr4_guest_owned_bits & X86_CR4_CET)))
		return;
	vmcs_writel(CR4_READ_SHADOW, kvm_read_cr4(vcpu));
	vcpu->arch.cr4_guest_owned_bits &= ~X86_CR4_CET;
	vmcs_writel(CR4_GUEST_HOST_MASK, ~vcpu->arch.cr4_guest_owned_bits);
}

static inline void louver_release_cr4(struct kvm_vcpu *vcpu)
{
	set_cr4_guest_host_mask(to_vmx(vcpu));
}

/* How many CR3-target values a VMCS holds. */
static inline int louver_host_cr3_targets(void)
{
	return vmx_misc_cr3_count(vmcs_config.misc);
}

static inline bool louver_is_injecting(void)
{
	return vmcs_read32(VM_ENTRY_INTR_INFO_FIELD) & INTR_INFO_VALID_MASK;
}

/* KVM then has descriptor-table instructions exit for its own ends. */
static inline bool louver_kvm_emulates_umip(struct kvm_vcpu *vcpu)
{
	return vmx_umip_emulated() && kvm_is_cr4_bit_set(vcpu, X86_CR4_UMIP);
}

/* Against L1TF, KVM flushes the L1 cache after any exit that may have left host data there. */
static inline void louver_request_l1_flush(struct kvm_vcpu *vcpu)
{
	__louver_request_l1_flush(vcpu);
}

/* KVM may have VERW clear nothing in a guest, to speed up one that does not need it. */
static inline void louver_let_verw_clear(struct kvm_vcpu *vcpu)
{
	to_vmx(vcpu)->disable_fb_clear = false;
}

/* The last exit. */

/* An EXIT_REASON_* value. */
static inline u16 louver_exit_reason(struct kvm_vcpu *vcpu)
{
	return louver_last_exit(vcpu).basic;
}

/* Whether KVM has dealt with the exit already, or the entry has failed. */
static inline bool louver_needs_no_handler(struct kvm_vcpu *vcpu, fastpath_t fastpath)
{
	return to_vmx(vcpu)->fail || louver_last_exit(vcpu).failed_vmentry || fastpath != EXIT_FASTPATH_NONE;
}

/* Whether the exit came while the processor was delivering an interrupt or exception. */
static inline bool louver_exited_in_event(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->idt_vectoring_info & VECTORING_INFO_VALID_MASK;
}

/* Whether that event was a #GP with error code zero, which KVM means to deliver again. */
static inline bool louver_will_reinject_gp0(struct kvm_vcpu *vcpu)
{
	const struct kvm_queued_exception *exception = &vcpu->arch.exception;

	return exception->injected && exception->vector == GP_VECTOR && !exception->error_code;
}

/* Whether that event was a #PF for an access that the processor has made as the supervisor. */
static inline bool louver_will_reinject_supervisor_fault(struct kvm_vcpu *vcpu)
{
	const struct kvm_queued_exception *exception = &vcpu->arch.exception;

	return exception->injected && exception->vector == PF_VECTOR && !(exception->error_code & PFERR_USER_MASK);
}

/* Has KVM forget an interrupt or NMI whose delivery has faulted. An exception it merges with the fault. */
static inline void louver_drop_interrupt(struct kvm_vcpu *vcpu)
{
	kvm_clear_interrupt_queue(vcpu);
	vcpu->arch.nmi_injected = false;
}

/* Whether KVM has #GP exit for its own ends. */
static inline bool louver_kvm_wants_gp(void)
{
	return enable_vmware_backdoor;
}

/* Whether a #PF exit was an asynchronous fault from the hypervisor under this host. */
static inline bool louver_is_async_fault(struct kvm_vcpu *vcpu)
{
	return vcpu->arch.apf.host_apf_flags;
}

/* Blocks NMIs again if the EPT violation came in an IRET that unblocked them. The IRET reruns. */
static inline void louver_keep_nmis_blocked(struct kvm_vcpu *vcpu)
{
	if (!louver_exited_in_event(vcpu) && (vmx_get_exit_qual(vcpu) & INTR_INFO_UNBLOCK_NMI))
		vmcs_set_bits(GUEST_INTERRUPTIBILITY_INFO, GUEST_INTR_STATE_NMI);
}

/* KVM's EPT, and the host's pages behind it. */

static inline hpa_t louver_ept_root(struct kvm_vcpu *vcpu)
{
	return vcpu->arch.mmu->root.hpa;
}

static inline int louver_ept_levels(struct kvm_vcpu *vcpu)
{
	return vcpu->arch.mmu->root_role.level;
}

/* The most that louver_ept_levels() can give on this host. */
static inline int louver_most_ept_levels(void)
{
	return cpu_has_vmx_ept_5levels() ? PT64_ROOT_5LEVEL : PT64_ROOT_4LEVEL;
}

/* The EPT pointer for a four-level @root of ours, with the flags that KVM gives its own. */
static inline u64 louver_eptp(struct kvm_vcpu *vcpu, const u64 *root)
{
	return __pa(root) | VMX_EPTP_MT_WB | VMX_EPTP_PWL_4 |
	       (vcpu->arch.mmu->root_role.ad_disabled ? 0 : VMX_EPTP_AD_ENABLE_BIT);
}

/* A host page that is held in place. */
struct louver_pfn {
	kvm_pfn_t pfn;
	struct page *page;
};

/* Faults @gfn in for reading, and holds its page until louver_put_pfn(). */
static inline struct louver_pfn louver_get_pfn(struct kvm *kvm, gfn_t gfn)
{
	struct louver_pfn held = {};

	held.pfn = __louver_get_pfn(kvm, gfn, &held.page);
	return held;
}

static inline void louver_put_pfn(struct louver_pfn held)
{
	__louver_put_pfn(held.pfn, held.page);
}

#endif
