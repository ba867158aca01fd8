/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * All in which the KVMs of Linux's series differ for Louver, apart from the hooks. The build
 * writes features.h, by the tests in kernel/features. These are macros, so that both kvm.ko and
 * kvm-intel.ko can include them, whichever of KVM's headers each has.
 */
#ifndef LOUVER_SERIES_H
#define LOUVER_SERIES_H

#include <linux/kvm_host.h>

#include "features.h"

/* Newer KVMs fail their build at the name of the usual export, even in dead code. */
#ifdef EXPORT_SYMBOL_FOR_KVM_INTERNAL
#define LOUVER_EXPORT			EXPORT_SYMBOL_FOR_KVM_INTERNAL
#else
#define LOUVER_EXPORT			__PASTE(EXPORT_, SYMBOL_GPL)
#endif

/*
 * The ACC_* rights behind an EPT entry's bits for reading and for running user pages. Both have
 * been ACC_USER_MASK, so a wrong choice compiles. __louver_finish_leaf() would find it.
 */
#if LOUVER_KVM_HAS_USER_EXECUTE_RIGHT
#define LOUVER_ACC_READ			ACC_READ_MASK
#define LOUVER_ACC_EXECUTE		(ACC_EXEC_MASK | ACC_USER_EXEC_MASK)
#else
#define LOUVER_ACC_READ			ACC_USER_MASK
#define LOUVER_ACC_EXECUTE		ACC_EXEC_MASK
#endif

/* Whether KVM turns MBEC on for each guest, and so sets bit 10 in its own EPT entries. */
#if LOUVER_KVM_HAS_OWN_MBEC
#define louver_kvm_uses_mbec()		enable_mbec
#else
#define louver_kvm_uses_mbec()		false
#endif

/* The VM of a TDX guest is no struct kvm_vmx, and its vCPUs no struct vcpu_vmx. */
#ifdef KVM_X86_TDX_VM
#define louver_is_tdx(kvm)		((kvm)->arch.vm_type == KVM_X86_TDX_VM)
#else
#define louver_is_tdx(kvm)		false
#endif

#if LOUVER_KVM_HAS_MIRROR_ROOTS
#define louver_alloc_root(vcpu)		(kvm_tdp_mmu_alloc_root(vcpu, false), 0)
#define louver_zap_invalid_roots(kvm)	kvm_tdp_mmu_zap_invalidated_roots(kvm, true)
#else
#define louver_alloc_root(vcpu)		kvm_tdp_mmu_alloc_root(vcpu)
#define louver_zap_invalid_roots(kvm)	kvm_tdp_mmu_zap_invalidated_roots(kvm)
#endif

#if LOUVER_KVM_HAS_FAULTIN_PFN
#define __louver_get_pfn(kvm, gfn, page) \
	__kvm_faultin_pfn(gfn_to_memslot(kvm, gfn), gfn, 0, &(bool){ false }, page)
#define __louver_put_pfn(pfn, page)	kvm_release_page_clean(page)
#else
#define __louver_get_pfn(kvm, gfn, page) gfn_to_pfn_prot(kvm, gfn, false, NULL)
#define __louver_put_pfn(pfn, page)	kvm_release_pfn_clean(pfn)
#endif

#if LOUVER_KVM_HAS_VCPU_VT
#define louver_last_exit(vcpu)		(to_vmx(vcpu)->vt.exit_reason)
#else
#define louver_last_exit(vcpu)		(to_vmx(vcpu)->exit_reason)
#endif

#if LOUVER_KVM_HAS_PER_CPU_L1_FLUSH
#define __louver_request_l1_flush(vcpu)	kvm_request_l1tf_flush_l1d()
#else
#define __louver_request_l1_flush(vcpu)	((vcpu)->arch.l1tf_flush_l1d = true)
#endif

#endif
