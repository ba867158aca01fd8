/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 4: follows the guest's page tables, to decide which frames to hide from user mode
 * and which the kernel may run.
 */
#ifndef LOUVER_TRACKING_H
#define LOUVER_TRACKING_H

#include "../memory/memory.h"

/*
 * The last entry of the root whose kernel half supplies the pages that stay open to user mode,
 * such as vsyscall. When it changes, gates/skeleton.c must map those again.
 */
static inline u64 louver_last_entry(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->vm->trusted) ? READ_ONCE(lv->vm->reference.last_entry) :
					    READ_ONCE(lv->roots[0]->last_entry);
}

/* execute.c */
/*
 * What to do after a fetch by the kernel. RETRY: just resume. STALE: the guest's tables
 * disagree with its TLB, so flush that. STEP: the page may not be made executable, so
 * single-step it.
 */
enum louver_fetch { LOUVER_FETCH_RETRY, LOUVER_FETCH_STALE, LOUVER_FETCH_STEP };
enum louver_fetch louver_grant(struct louver_vcpu *lv, u64 address, gfn_t gfn);
bool louver_revoke_frame(struct louver_vm *vm, gfn_t gfn);
void louver_suspect_all(struct louver_vm *vm);
void louver_forget_suspects(struct louver_vm *vm);
void louver_revoke_table(struct louver_vm *vm, gfn_t table);
void louver_revoke_own(struct louver_vcpu *lv);
void louver_revoke_all(struct louver_vm *vm);
void louver_grants_refresh(struct louver_vm *vm, gfn_t gfn);

/* roots.c */
void louver_root_init(struct louver_root *root);
void louver_root_track(struct louver_vm *vm, struct louver_root *root, gfn_t gfn);
void louver_root_track_pae(struct louver_vcpu *lv);
bool louver_root_covers(struct kvm *kvm, const struct louver_root *root, gfn_t gfn);
bool louver_root_needs_copy(struct kvm *kvm, gfn_t gfn, unsigned int levels);

/* trackers.c */
bool louver_must_follow(struct louver_vcpu *lv);
bool louver_search_is_due(struct louver_vcpu *lv);
void louver_set_cr3_controls(struct louver_vcpu *lv, bool ours);
void louver_follow(struct louver_vcpu *lv, bool afresh);
void louver_unfollow(struct louver_vcpu *lv);
void louver_tracker_start(struct louver_vcpu *lv);
void louver_tracker_stop(struct louver_vm *vm);
void louver_tracker_refresh(struct louver_vm *vm, gfn_t gfn);

#endif
