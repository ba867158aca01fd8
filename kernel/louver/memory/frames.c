// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decides how each of the two EPTs, the kernel view and the user view, maps a guest frame.
 *
 * The layers above record their reasons in a struct louver_frame. A watched frame is read-only,
 * since something was derived from it. A hidden one is a kernel page table, for which the user
 * view shows a nearly empty stand-in. A root with a shadow is absent there (rootviews.c). An
 * overlay is a patched copy that the kernel view shows. A lent frame has a right restored while
 * one vCPU is single-stepped. Apart from those, a granted frame (granted.c) is kernel code.
 */
#include "memory.h"

/*
 * Marks the frames whose huge page the kernel view must split. One that is only hidden is not
 * marked.
 */
#define SPLITS_KERNEL_VIEW XA_MARK_0

static struct louver_mapping kernel_mapping(const struct louver_treatment *treatment, bool granted)
{
	struct louver_mapping mapping = {
		.no_execute = !granted && !louver_mbec && !(treatment->lent & LOUVER_LEND_FETCH),
	};

	/* A write must reach the guest's own memory, not a copy. */
	if (treatment->lent & LOUVER_LEND_WRITE)
		return mapping;
	if (treatment->table_overlay) {
		mapping.overlay = treatment->table_overlay;
	} else if (treatment->text_overlay && !mapping.no_execute) {
		/* The guest must never read a patch. */
		mapping.overlay = treatment->text_overlay;
		mapping.no_read = true;
	}
	return mapping;
}

/* A granted frame cannot run here, so that no frame is executable for user mode in both views. */
static struct louver_mapping user_mapping(const struct louver_treatment *treatment, bool granted)
{
	if (treatment->shadow && !(treatment->lent & LOUVER_LEND_READ))
		return (struct louver_mapping){ .is_absent = true, .overlay = treatment->shadow, .no_execute = true };
	return (struct louver_mapping){
		.overlay = treatment->stand_in,
		.no_execute = granted || treatment->stand_in,
	};
}

/* How @view is to map @gfn. KVM's fault path asks this, by way of louver_ops. */
struct louver_mapping louver_frame_mapping(struct kvm *kvm, enum louver_view view, gfn_t gfn)
{
	static const struct louver_treatment ordinary;
	const gfn_t huge_mask = KVM_PAGES_PER_HPAGE(PG_LEVEL_2M) - 1;
	struct louver_vm *vm = to_louver_vm(kvm);
	struct louver_frame *frame = xa_load(&vm->frames, gfn);
	const struct louver_treatment *treatment = frame ? &frame->treatment : &ordinary;
	bool granted = louver_is_granted(vm, gfn);
	unsigned long neighbour = gfn & ~huge_mask;
	struct louver_mapping mapping;

	lockdep_assert_held(&kvm->mmu_lock);
	mapping = view == LOUVER_KERNEL_VIEW ? kernel_mapping(treatment, granted) :
					       user_mapping(treatment, granted);
	mapping.no_write = mapping.overlay ||
			   ((treatment->watched || granted) && !(treatment->lent & LOUVER_LEND_WRITE));
	mapping.no_huge_page = louver_is_partly_granted(vm, gfn) ||
			       xa_find(&vm->frames, &neighbour, gfn | huge_mask,
				       view == LOUVER_KERNEL_VIEW ? SPLITS_KERNEL_VIEW : XA_PRESENT);
	mapping.no_giant_page = test_bit(louver_gib_of(gfn), vm->split_gibs);
	return mapping;
}

/* Finds or makes the record of @gfn. Change its reasons, then call louver_frame_update(). */
struct louver_frame *louver_frame_get(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame = xa_load(&vm->frames, gfn);

	lockdep_assert_held(&vm->lock);
	if (frame)
		return frame;

	frame = kmalloc(sizeof(*frame), LOUVER_GFP);
	frame->gfn = gfn;
	xa_store(&vm->frames, gfn, frame, GFP_KERNEL | __GFP_NOFAIL);
	return frame;
}

static bool same_treatment(const struct louver_treatment *a, const struct louver_treatment *b)
{
	return a->watched == b->watched && a->lent == b->lent && a->shadow == b->shadow &&
	       a->stand_in == b->stand_in && a->table_overlay == b->table_overlay &&
	       a->text_overlay == b->text_overlay;
}

/*
 * Puts a frame's changed reasons into effect. On return no EPT or TLB holds the old mapping.
 * Frees @frame if it has no reason left.
 */
void louver_frame_update(struct louver_vm *vm, struct louver_frame *frame)
{
	bool unused = !frame->watches && !frame->links && !frame->lent && !frame->table_overlay &&
		      !frame->text_overlay;
	struct louver_treatment treatment = {
		.watched = frame->watches,
		.lent = frame->lent,
		.shadow = frame->known ? frame->known->shadow : NULL,
		.stand_in = frame->hides ? frame->stand_in : NULL,
		.table_overlay = frame->table_overlay,
		.text_overlay = vm->text_readers ? NULL : frame->text_overlay,
	};
	bool changed = !same_treatment(&treatment, &frame->treatment);

	lockdep_assert_held(&vm->lock);
	if (!unused && !changed)
		return;

	write_lock(&vm->kvm->mmu_lock);
	frame->treatment = treatment;
	__set_bit(louver_gib_of(frame->gfn), vm->split_gibs);
	if (unused)
		xa_erase(&vm->frames, frame->gfn);
	else if (treatment.watched || treatment.lent || treatment.table_overlay || treatment.text_overlay)
		xa_set_mark(&vm->frames, frame->gfn, SPLITS_KERNEL_VIEW);
	else
		xa_clear_mark(&vm->frames, frame->gfn, SPLITS_KERNEL_VIEW);
	if (changed)
		louver_unmap_frames(vm->kvm, frame->gfn, 1);
	write_unlock(&vm->kvm->mmu_lock);

	if (unused)
		kfree(frame);
}

/*
 * Write-protects @gfn, so that every write to it, but for DMA, ends in louver_refresh(). Watch
 * a frame first and then read it, or another vCPU could write in between. Watches are counted,
 * and LOUVER_NO_GFN is ignored.
 */
void louver_watch(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame;

	lockdep_assert_held(&vm->lock);
	if (gfn == LOUVER_NO_GFN)
		return;
	frame = louver_frame_get(vm, gfn);
	if (!frame->watches++)
		louver_frame_update(vm, frame);
}

void louver_unwatch(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame;

	lockdep_assert_held(&vm->lock);
	if (gfn == LOUVER_NO_GFN)
		return;
	frame = louver_frame_get(vm, gfn);
	if (!--frame->watches)
		louver_frame_update(vm, frame);
}
