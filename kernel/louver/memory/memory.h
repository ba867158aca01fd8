/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 3: what each of the two EPTs, the kernel view and the user view, maps. The layers above
 * give the reasons to treat a frame specially, and this one turns them into EPT entries.
 */
#ifndef LOUVER_MEMORY_H
#define LOUVER_MEMORY_H

#include "../guest/guest.h"

/* granted.c */
struct list_head *louver_grants_near(struct louver_vm *vm, gfn_t gfn);
bool louver_is_granted(struct louver_vm *vm, gfn_t gfn);
bool louver_is_partly_granted(struct louver_vm *vm, gfn_t gfn);
int louver_get_code(struct louver_vm *vm, struct louver_code *code);
void louver_mark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			 struct list_head *link);
void louver_unmark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			   struct list_head *link);

/* The bit of vm->split_gibs for @gfn. */
static inline unsigned int louver_gib_of(gfn_t gfn)
{
	return gfn / KVM_PAGES_PER_HPAGE(PG_LEVEL_1G) % LOUVER_GIBS;
}

/* frames.c */
struct louver_mapping louver_frame_mapping(struct kvm *kvm, enum louver_view view, gfn_t gfn);
struct louver_frame *louver_frame_get(struct louver_vm *vm, gfn_t gfn);
void louver_frame_update(struct louver_vm *vm, struct louver_frame *frame);
void louver_watch(struct louver_vm *vm, gfn_t gfn);
void louver_unwatch(struct louver_vm *vm, gfn_t gfn);

/* listing.c */
#define LOUVER_LISTING_WAYS	4
#define LOUVER_SET_SIZE		(LOUVER_LISTING_WAYS * sizeof(struct louver_listed))
/* A root's set lies at (gfn * LOUVER_SET_STRIDE) & LOUVER_SET_MASK. Linux puts roots at even frames. */
#define LOUVER_SET_STRIDE	(LOUVER_SET_SIZE / 2)
#define LOUVER_SET_MASK		(LOUVER_LISTING_PAGES * PAGE_SIZE - LOUVER_SET_SIZE)

void louver_listing_alloc(struct louver_root_views *roots);
void louver_listing_free(struct louver_root_views *roots);
const struct louver_listed *louver_find_listed(struct louver_root_views *roots, gfn_t gfn);
void louver_list(struct louver_root_views *roots, gfn_t gfn, unsigned int view);
void louver_unlist_set(struct louver_root_views *roots, gfn_t gfn);

/* rootviews.c */
static inline bool louver_is_offered(struct louver_vcpu *lv, gfn_t gfn)
{
	return lv->window.roots.offered_shadow && lv->window.roots.offered_root == gfn;
}

void louver_root_views_free(struct louver_root_views *roots);
void louver_drop_root_views(struct louver_window *window);
void louver_leave_shadows(struct louver_vcpu *lv);
void louver_offer_shadow(struct louver_vcpu *lv, gfn_t gfn, struct page *shadow);
u64 louver_user_eptp(struct louver_vcpu *lv);
void louver_root_view_mirror_missed(struct louver_vcpu *lv, gpa_t gpa);

/* shadows.c */
bool louver_fill_shadow(struct louver_vm *vm, struct louver_known_root *known);
void louver_link_stand_in(struct louver_vm *vm, int slot, u64 entry);

/* standins.c */
struct page *louver_stand_in(struct louver_vm *vm, int slot);
void louver_reserve_directories(struct louver_vm *vm);
bool louver_has_directories(struct louver_vm *vm);
u64 *louver_table_under_stand_in(struct louver_vcpu *lv, u64 address);
void louver_stand_ins_free(struct louver_vm *vm);

/* window.c */
bool louver_is_zero_page(hpa_t hpa);
void louver_window_alloc(struct louver_window *window);
void louver_window_free(struct louver_window *window);
void louver_window_reset(struct louver_vcpu *lv, const u8 *gate_code, unsigned int user_offset);
void louver_window_share(struct louver_window *window, gpa_t gpa, struct page *page);
void *louver_window_page(struct louver_window *window, gpa_t gpa);
void louver_window_mirror(struct louver_vcpu *lv);
void louver_window_note_fault(struct louver_vcpu *lv, gpa_t gpa);
void louver_window_mirror_missed(struct louver_vcpu *lv);
hpa_t louver_translate(u64 eptp, gpa_t gpa);

/* copy.c */
void louver_copy_user_half(struct louver_vcpu *lv);
void louver_user_root(struct louver_vcpu *lv, struct louver_root_registers *root);
void louver_load_copy(struct louver_vcpu *lv);
void louver_unload_copy(struct louver_vcpu *lv);

#endif
