/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 4: follows the guest's page tables, to decide which frames to hide from user mode
 * and which the kernel may run.
 */
#ifndef LOUVER_TRACKING_H
#define LOUVER_TRACKING_H

#include "../memory/memory.h"

#define LOUVER_MAX_LAST_ENTRY_CHANGES 64

/* Whether the VM's roots of four levels get shadows, which exit gates must then check for; see known.c. */
static inline bool louver_shadows_roots(struct louver_vm *vm)
{
	u32 tracker = READ_ONCE(vm->tracker);

	return !READ_ONCE(vm->trusted) && (tracker == LOUVER_TRACK_ROOTS || tracker == LOUVER_TRACK_REFERENCE) &&
	       READ_ONCE(vm->last_entry_changes) < LOUVER_MAX_LAST_ENTRY_CHANGES;
}

static inline struct louver_known_root *louver_find_known(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame = xa_load(&vm->frames, gfn);

	return frame ? frame->known : NULL;
}

static inline bool louver_has_shadow_root(struct louver_vcpu *lv)
{
	return louver_shadows_roots(lv->vm) && lv->layout.levels == PT64_ROOT_4LEVEL;
}

/*
 * The last entry of the root whose kernel half supplies the pages that stay open to user mode,
 * such as vsyscall. When it changes, gates/skeleton.c must map those again.
 */
static inline u64 louver_last_entry(struct louver_vcpu *lv)
{
	if (READ_ONCE(lv->vm->trusted))
		return READ_ONCE(lv->vm->reference.last_entry);
	return louver_has_shadow_root(lv) ? READ_ONCE(lv->vm->last_entry) : READ_ONCE(lv->roots[0]->last_entry);
}

/* execute.c */
/*
 * What to do after a fetch by the kernel. RETRY: just resume. STALE: the guest's tables
 * disagree with its TLB, so flush that. STEP: the page may not be made executable, so
 * single-step it.
 */
enum louver_fetch { LOUVER_FETCH_RETRY, LOUVER_FETCH_STALE, LOUVER_FETCH_STEP, LOUVER_FETCH_NEW_ROOT };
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
void louver_root_hide_directory(struct louver_vm *vm, struct louver_root *root, gfn_t directory);
bool louver_root_is_borrowed(struct kvm *kvm, gfn_t gfn);
bool louver_root_covers(struct kvm *kvm, const struct louver_root *root, gfn_t gfn);
bool louver_root_needs_copy(struct kvm *kvm, gfn_t gfn, unsigned int levels);

/* known.c */
void louver_know_root(struct louver_vm *vm, gfn_t gfn);
struct page *louver_shadow_root(struct louver_vm *vm, gfn_t gfn);
bool louver_keeps_root(struct louver_vm *vm, gfn_t gfn);
void louver_forget_roots(struct louver_vm *vm);
void louver_known_refresh(struct louver_vm *vm, gfn_t gfn);

/* trackers.c */
bool louver_must_follow(struct louver_vcpu *lv);
bool louver_search_is_due(struct louver_vcpu *lv);
void louver_set_cr3_controls(struct louver_vcpu *lv, bool ours);
void louver_follow(struct louver_vcpu *lv, bool afresh);
void louver_unfollow(struct louver_vcpu *lv);
void louver_tracker_start(struct louver_vcpu *lv);
void louver_tracker_stop(struct louver_vm *vm);
void louver_tracker_refresh(struct louver_vm *vm, gfn_t gfn);
u32 louver_tracker_at_work(struct louver_vm *vm);

#endif
