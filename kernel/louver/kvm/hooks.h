/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The hooks that kvm.ko calls. Those of the VMX code are in vmx_hooks.h.
 *
 * A view is one of a protected VM's two EPTs: the guest's kernel runs in the kernel view, and
 * its processes in the user view, which hides the kernel. To kvm.ko they are two more roots in
 * the TDP MMU, whose rights kvm-intel.ko decides. A vCPU without views pays one test for each
 * hook.
 */
#ifndef LOUVER_HOOKS_H
#define LOUVER_HOOKS_H

#include <linux/kvm_host.h>
#include <asm/vmx.h>

#include "../uapi.h"
#include "series.h"

struct kvm_page_fault;

/* These are also the indexes that VMFUNC takes. */
enum louver_view {
	LOUVER_KERNEL_VIEW,
	LOUVER_USER_VIEW,
	LOUVER_VIEWS,
};

/* The vCPU must catch up with its VM before it enters the guest again. */
#define KVM_REQ_LOUVER		KVM_ARCH_REQ_FLAGS(54, KVM_REQUEST_WAIT | KVM_REQUEST_NO_WAKEUP)

#define LOUVER_ANY_GFN		((gfn_t)-1)

/* With MBEC this bit lets user pages run. Without, the processor ignores it. */
#define LOUVER_EPT_USER_EXECUTE	BIT_ULL(10)

/* How a view maps a frame. All zeroes is as stock KVM does. */
struct louver_mapping {
	struct page *overlay;	/* mapped in place of guest memory */
	bool is_absent;		/* not mapped at all; only the user view has such frames */
	bool no_read, no_write, no_execute;
	bool no_huge_page;
	bool no_giant_page;	/* of 1 GiB */
};

/* What kvm.ko calls in kvm-intel.ko. module.c names the function behind each. */
struct louver_ops {
	/* Whether the vCPU is to run in the views. Called as KVM chooses a root role. */
	bool (*wants_views)(struct kvm_vcpu *vcpu);
	/* How @view is to map @gfn. Called under mmu_lock. */
	struct louver_mapping (*mapping)(struct kvm *kvm, enum louver_view view, gfn_t gfn);
	/*
	 * sync() serves KVM_REQ_LOUVER, and prepare() runs before each entry with views. Both
	 * are called under SRCU, and may sleep.
	 */
	void (*sync)(struct kvm_vcpu *vcpu);
	int (*prepare)(struct kvm_vcpu *vcpu);
	/* KVM has written to @gfn for the guest, without passing through the EPT. */
	void (*written)(struct kvm_vcpu *vcpu, gfn_t gfn);
	/* User space is about to set the registers. The vCPU is not loaded. */
	void (*setting_rip)(struct kvm_vcpu *vcpu, unsigned long rip);
	int (*created)(struct kvm *kvm);
	void (*destroy)(struct kvm *kvm);
	/* The check and the enabling of LOUVER_CAP_CELL_VIEWS. */
	int (*cell_views)(void);
	int (*enable_cell)(struct kvm_vcpu *vcpu, const struct kvm_enable_cap *request);
};

/* Set by kvm-intel.ko, which every VM that can reach it keeps loaded. */
extern const struct louver_ops *louver_ops;

/* The operations for @kvm, or NULL if it is none of Louver's business. */
static inline const struct louver_ops *louver_ops_for(struct kvm *kvm)
{
	return louver_is_tdx(kvm) ? NULL : smp_load_acquire(&louver_ops); /* see louver_init() */
}

/* Whether @role is a view's. The TDP MMU has no use for the quadrant, so it holds view + 1. */
static inline bool louver_is_view(union kvm_mmu_page_role role)
{
	return role.quadrant;
}

/* Gives an executable SPTE of the user view MBEC's right to run user pages, and no other of a view. */
static inline u64 louver_adjust_spte(union kvm_mmu_page_role role, u64 spte)
{
	if (!louver_is_view(role))
		return spte;
	if (role.quadrant == LOUVER_USER_VIEW + 1 && (spte & VMX_EPT_EXECUTABLE_MASK))
		return spte | LOUVER_EPT_USER_EXECUTE;
	return spte & ~LOUVER_EPT_USER_EXECUTE;
}

u64 __louver_finish_leaf(union kvm_mmu_page_role role, u64 spte, struct kvm_page_fault *fault);

/* The same for the SPTE that KVM has made for @fault. */
static inline u64 louver_finish_leaf(union kvm_mmu_page_role role, u64 spte,
				     struct kvm_page_fault *fault)
{
	return unlikely(louver_is_view(role)) ? __louver_finish_leaf(role, spte, fault) : spte;
}

static inline bool louver_has_views(struct kvm_vcpu *vcpu)
{
	return unlikely(louver_is_view(vcpu->arch.mmu->root_role));
}

union kvm_mmu_page_role louver_root_role(struct kvm_vcpu *vcpu, union kvm_mmu_page_role role);
int louver_map_views(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault);
int louver_fast_fault(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault);
int __louver_topup_caches(struct kvm_vcpu *vcpu);
int __louver_prepare_entry(struct kvm_vcpu *vcpu);

static inline int louver_topup_caches(struct kvm_vcpu *vcpu)
{
	return louver_has_views(vcpu) ? __louver_topup_caches(vcpu) : 0;
}

/*
 * Gets a vCPU with views ready to enter the guest. The first test follows from the second, but
 * spares every other VM a load at each entry.
 */
static inline int louver_prepare_entry(struct kvm_vcpu *vcpu)
{
	if (likely(!louver_is_view(vcpu->arch.root_mmu.root_role)) || !louver_has_views(vcpu))
		return 0;
	return __louver_prepare_entry(vcpu);
}

static inline void louver_check_request(struct kvm_vcpu *vcpu)
{
	if (unlikely(kvm_check_request(KVM_REQ_LOUVER, vcpu)))
		louver_ops->sync(vcpu);
}

static inline void louver_track_write(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	if (louver_has_views(vcpu))
		louver_ops->written(vcpu, gfn);
}

static inline void louver_set_regs(struct kvm_vcpu *vcpu, const struct kvm_regs *regs)
{
	if (louver_ops_for(vcpu->kvm))
		louver_ops->setting_rip(vcpu, regs->rip);
}

static inline int louver_post_create_vm(struct kvm *kvm)
{
	const struct louver_ops *ops = louver_ops_for(kvm);

	return ops ? ops->created(kvm) : 0;
}

static inline void louver_pre_destroy_vm(struct kvm *kvm)
{
	if (louver_ops_for(kvm))
		louver_ops->destroy(kvm);
}

/* KVM passes these two each capability that it does not know. */
static inline int louver_check_extension(long capability)
{
	const struct louver_ops *ops = smp_load_acquire(&louver_ops); /* see louver_init() */

	return ops && capability == LOUVER_CAP_CELL_VIEWS ? ops->cell_views() : 0;
}

static inline int louver_enable_cap(struct kvm_vcpu *vcpu, const struct kvm_enable_cap *request)
{
	if (!louver_ops_for(vcpu->kvm) || !louver_check_extension(request->cap))
		return -EINVAL;
	return louver_ops->enable_cell(vcpu, request);
}

/*
 * Zaps a range of frames in all views, invalid roots too, and returns whether a TLB flush is
 * due. A hook adds it to tdp_mmu.c.
 */
bool louver_zap_in_views(struct kvm *kvm, gfn_t start, gfn_t end);
/* Handles a fault as far as the EPT goes, and returns a RET_PF_* value. A hook adds it to mmu.c. */
int louver_do_page_fault(struct kvm_vcpu *vcpu, gpa_t gpa, u64 error_code);

/* Exported by views.c for kvm-intel.ko. */
bool louver_views_available(void);
bool louver_views_flush_by_request(void);
u64 *louver_view_root(struct kvm_vcpu *vcpu, enum louver_view view);
int louver_load_views(struct kvm_vcpu *vcpu);
int louver_fault_in(struct kvm_vcpu *vcpu, gpa_t gpa, u64 error_code);
void louver_unmap_frames(struct kvm *kvm, gfn_t gfn, unsigned int count);
void louver_discard_views(struct kvm *kvm);

#endif
