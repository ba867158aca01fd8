// SPDX-License-Identifier: GPL-2.0-only
/*
 * Keeps a protected VM's two EPTs, its views, in the TDP MMU. The guest's kernel runs in the
 * kernel view, and its processes in the user view. This is the only part of Louver in kvm.ko;
 * kvm-intel.ko decides what each view maps, through louver_ops.
 *
 * The kernel view is the vCPU's current root, and the user view its first cached one. So KVM's
 * own code unmaps, ages, write-protects and frees both.
 */
#include "mmu.h"
#include "mmu/mmu_internal.h"
#include "mmu/tdp_mmu.h"
#include "x86.h"

#include "hooks.h"

static_assert(!(FROZEN_SPTE & LOUVER_EPT_USER_EXECUTE));

const struct louver_ops *louver_ops __read_mostly;
LOUVER_EXPORT(louver_ops);

bool louver_views_available(void)
{
	return tdp_mmu_enabled;
}
LOUVER_EXPORT(louver_views_available);

/*
 * Whether every remote TLB flush reaches the vCPUs as a request. On Hyper-V, KVM can flush by
 * root instead, which would miss the copy of the root that each vCPU runs on (memory/window.c).
 */
bool louver_views_flush_by_request(void)
{
#if IS_ENABLED(CONFIG_HYPERV)
	return !kvm_x86_ops.flush_remote_tlbs;
#else
	return true;
#endif
}
LOUVER_EXPORT(louver_views_flush_by_request);

static union kvm_mmu_page_role view_role(union kvm_mmu_page_role role, enum louver_view view)
{
	role.quadrant = view + 1;
	/* With EPT A/D flags, each walk of a write-protected guest table would be a write. */
	role.ad_disabled = true;
	/* This keeps the pieces of a split huge page from becoming executable. */
	role.access = view == LOUVER_KERNEL_VIEW ? ACC_ALL & ~LOUVER_ACC_EXECUTE : ACC_ALL;
	return role;
}

/* Turns @role into the kernel view's, if the vCPU is to have views. */
union kvm_mmu_page_role louver_root_role(struct kvm_vcpu *vcpu, union kvm_mmu_page_role role)
{
	const struct louver_ops *ops = louver_ops_for(vcpu->kvm);

	if (!ops || !ops->wants_views(vcpu) || role.smm || role.guest_mode)
		return role;
	return view_role(role, LOUVER_KERNEL_VIEW);
}

/* The root table of a view, or NULL while it is not loaded. */
u64 *louver_view_root(struct kvm_vcpu *vcpu, enum louver_view view)
{
	struct kvm_mmu *mmu = vcpu->arch.mmu;
	hpa_t root = view == LOUVER_KERNEL_VIEW ? mmu->root.hpa : mmu->prev_roots[0].hpa;

	if (!VALID_PAGE(root) || root_to_sp(root)->role.quadrant != view + 1)
		return NULL;
	return __va(root);
}
LOUVER_EXPORT(louver_view_root);

/*
 * Makes the other view current. The TDP MMU works on the current root, which only this vCPU's
 * thread reads.
 */
static void swap_views(struct kvm_mmu *mmu)
{
	swap(mmu->root, mmu->prev_roots[0]);
}

/* Fills the MMU's caches with enough tables for a fault in both views. */
int __louver_topup_caches(struct kvm_vcpu *vcpu)
{
	const int tables = LOUVER_VIEWS * PT64_ROOT_MAX_LEVEL;

	return kvm_mmu_topup_memory_cache(&vcpu->arch.mmu_shadow_page_cache, tables) ?:
	       kvm_mmu_topup_memory_cache(&vcpu->arch.mmu_page_header_cache, tables);
}

static int load_user_view(struct kvm_vcpu *vcpu)
{
	struct kvm_mmu *mmu = vcpu->arch.mmu;
	union kvm_mmu_page_role role = mmu->root_role;
	int r;

	if (likely(louver_view_root(vcpu, LOUVER_USER_VIEW)))
		return 0;

	r = __louver_topup_caches(vcpu);
	if (r)
		return r;

	kvm_mmu_free_roots(vcpu->kvm, mmu, KVM_MMU_ROOT_PREVIOUS(0));
	mmu->root_role = view_role(role, LOUVER_USER_VIEW);
	swap_views(mmu);
	r = louver_alloc_root(vcpu);
	swap_views(mmu);
	mmu->root_role = role;

	kvm_x86_call(flush_tlb_current)(vcpu);
	return r;
}

int __louver_prepare_entry(struct kvm_vcpu *vcpu)
{
	return load_user_view(vcpu) ?: louver_ops->prepare(vcpu);
}

/* Loads and prepares the views as a VM entry would, for a vCPU that is only being inspected. */
int louver_load_views(struct kvm_vcpu *vcpu)
{
	kvm_mmu_free_obsolete_roots(vcpu);
	return kvm_mmu_reload(vcpu) ?: __louver_prepare_entry(vcpu);
}
LOUVER_EXPORT(louver_load_views);

/*
 * Checks the bits of a view's finished SPTE against the rights that map_view() has withheld. What
 * KVM's ACC_* rights stand for is its own affair, and has changed before.
 */
u64 __louver_finish_leaf(union kvm_mmu_page_role role, u64 spte, struct kvm_page_fault *fault)
{
	u64 forbidden = (fault->denied & LOUVER_ACC_READ ? VMX_EPT_READABLE_MASK : 0) |
			(fault->denied & ACC_WRITE_MASK ? VMX_EPT_WRITABLE_MASK : 0) |
			(fault->denied & ACC_EXEC_MASK ? VMX_EPT_EXECUTABLE_MASK : 0);

	if (!fault->slot)
		return spte;
	if (WARN_ON_ONCE(spte & forbidden))
		spte &= ~forbidden;
	return louver_adjust_spte(role, spte);
}

static int map_view(struct kvm_vcpu *vcpu, enum louver_view view, struct kvm_page_fault fault)
{
	struct louver_mapping mapping = louver_ops->mapping(vcpu->kvm, view, fault.gfn);

	if (mapping.is_absent)
		return RET_PF_SPURIOUS;
	/* If KVM split a huge page against iTLB multihit, the pieces would become executable. */
	if (view == LOUVER_USER_VIEW && mapping.no_execute && is_nx_huge_page_enabled(vcpu->kvm))
		mapping.no_huge_page = true;
	if (mapping.no_huge_page)
		fault.max_level = PG_LEVEL_4K;
	else if (mapping.no_giant_page)
		fault.max_level = min_t(u8, fault.max_level, PG_LEVEL_2M);
	fault.denied = (mapping.no_read ? LOUVER_ACC_READ : 0) |
		       (mapping.no_write ? ACC_WRITE_MASK : 0) |
		       (mapping.no_execute ? LOUVER_ACC_EXECUTE : 0);
	if (mapping.overlay && fault.slot) {
		fault.pfn = page_to_pfn(mapping.overlay);
		fault.map_writable = false;
	}
	return kvm_tdp_mmu_map(vcpu, &fault);
}

/* Maps the faulting page in both views, and returns the kernel view's RET_PF_* result. */
int louver_map_views(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault)
{
	int r = map_view(vcpu, LOUVER_KERNEL_VIEW, *fault);

	/* KVM takes a retry to mean that nothing maps the page, and so does not mark it dirty. */
	if (r == RET_PF_RETRY)
		return r;
	/* KVM looks for an MMIO entry in the current root, so only that gets one. */
	if (!fault->slot || !louver_view_root(vcpu, LOUVER_USER_VIEW))
		return r;
	/* KVM has checked only the current root for being obsolete. */
	if (root_to_sp(vcpu->arch.mmu->prev_roots[0].hpa)->role.invalid)
		return r;

	/* If this loses a race, the access just faults again. */
	swap_views(vcpu->arch.mmu);
	map_view(vcpu, LOUVER_USER_VIEW, *fault);
	swap_views(vcpu->arch.mmu);
	return r;
}

/*
 * Undoes dirty logging's write protection in the current view, without mmu_lock. Returns whether the
 * page is writable there now. An entry from which Louver withholds that right is not MMU-writable.
 */
static bool allow_write(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault, bool *has_changed)
{
	u64 spte = 0, *sptep = kvm_tdp_mmu_fast_pf_get_last_sptep(vcpu, fault->gfn, &spte);

	if (!sptep || !is_shadow_present_pte(spte) || sptep_to_sp(sptep)->role.level != PG_LEVEL_4K ||
	    is_access_track_spte(spte) || !is_mmu_writable_spte(spte))
		return false;
	if (is_writable_pte(spte))
		return true;
	if (!try_cmpxchg64(sptep, &spte, spte | PT_WRITABLE_MASK))
		return false;
	*has_changed = true;
	return true;
}

/*
 * Takes the place of KVM's fast_page_fault(), which sees one root, and would make an aged entry
 * writable but not readable. Returns RET_PF_INVALID if the slow path must go on.
 */
int louver_fast_fault(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault)
{
	bool is_fixed, has_changed = false;

	if (!fault->write || !fault->present || fault->rsvd || !fault->slot ||
	    !louver_view_root(vcpu, LOUVER_USER_VIEW))
		return RET_PF_INVALID;

	kvm_tdp_mmu_walk_lockless_begin();
	is_fixed = allow_write(vcpu, fault, &has_changed);
	swap_views(vcpu->arch.mmu);
	is_fixed = is_fixed && allow_write(vcpu, fault, &has_changed);
	swap_views(vcpu->arch.mmu);
	if (has_changed)
		mark_page_dirty_in_slot(vcpu->kvm, fault->slot, fault->gfn);
	kvm_tdp_mmu_walk_lockless_end();

	vcpu->stat.pf_fast += is_fixed;
	return is_fixed ? RET_PF_FIXED : RET_PF_INVALID;
}

/*
 * Maps @gpa as an EPT violation would, but never emulates an instruction. Returns 0 if the
 * access should be tried again, -ENXIO if it needs emulation, or another error.
 */
int louver_fault_in(struct kvm_vcpu *vcpu, gpa_t gpa, u64 error_code)
{
	int r = louver_do_page_fault(vcpu, gpa, error_code);

	if (r == RET_PF_EMULATE || r == RET_PF_WRITE_PROTECTED)
		return -ENXIO;
	return min(r, 0);
}
LOUVER_EXPORT(louver_fault_in);

/*
 * Unmaps @count frames from both views, and flushes the TLBs. Call it in the same hold of
 * mmu_lock as the change to how they are to be mapped: a fault must never replace a present
 * entry by one for another page.
 */
void louver_unmap_frames(struct kvm *kvm, gfn_t gfn, unsigned int count)
{
	lockdep_assert_held_write(&kvm->mmu_lock);
	if (louver_zap_in_views(kvm, gfn, gfn + count))
		kvm_flush_remote_tlbs(kvm);
}
LOUVER_EXPORT(louver_unmap_frames);

/*
 * Frees the views' tables, as a memslot deletion does, but spares the ordinary root. Takes
 * slots_lock.
 */
void louver_discard_views(struct kvm *kvm)
{
	struct kvm_mmu_page *root;

	guard(mutex)(&kvm->slots_lock);

	write_lock(&kvm->mmu_lock);
	list_for_each_entry(root, &kvm->arch.tdp_mmu_roots, link) {
		if (louver_is_view(root->role) && !root->role.invalid) {
			root->tdp_mmu_scheduled_root_to_zap = true;
			root->role.invalid = true;
		}
	}
	kvm_make_all_cpus_request(kvm, KVM_REQ_MMU_FREE_OBSOLETE_ROOTS);
	write_unlock(&kvm->mmu_lock);

	louver_zap_invalid_roots(kvm);
}
LOUVER_EXPORT(louver_discard_views);
