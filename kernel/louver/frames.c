// SPDX-License-Identifier: GPL-2.0-only
/* Turns the reasons for treating a frame specially into its mapping in each view. */
#include "louver.h"

static const struct louver_mapping ordinary[LOUVER_VIEWS] = {
	[LOUVER_KERNEL_VIEW] = { .no_execute = true },
};

struct louver_mapping louver_mapping(struct kvm *kvm, enum louver_view view, gfn_t gfn)
{
	const gfn_t huge_mask = KVM_PAGES_PER_HPAGE(PG_LEVEL_2M) - 1;
	struct louver_vm *vm = to_louver_vm(kvm);
	struct louver_frame *frame = xa_load(&vm->frames, gfn);
	struct louver_mapping mapping = frame ? frame->views[view] : ordinary[view];
	unsigned long neighbour = gfn & ~huge_mask;

	lockdep_assert_held(&kvm->mmu_lock);
	mapping.no_huge_page = xa_find(&vm->frames, &neighbour, gfn | huge_mask, XA_PRESENT);
	return mapping;
}

/* Change the reasons, then call louver_frame_update(). */
struct louver_frame *louver_frame_get(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame = xa_load(&vm->frames, gfn);

	lockdep_assert_held(&vm->lock);
	if (frame)
		return frame;

	frame = kmalloc(sizeof(*frame), LOUVER_GFP);
	frame->gfn = gfn;
	memcpy(frame->views, ordinary, sizeof(ordinary));
	xa_store(&vm->frames, gfn, frame, GFP_KERNEL | __GFP_NOFAIL);
	return frame;
}

static struct louver_mapping kernel_mapping(struct louver_vm *vm, struct louver_frame *frame)
{
	struct louver_mapping mapping = { .no_write = frame->watches, .no_execute = !frame->grant };

	if (frame->table_overlay) {
		mapping.overlay = frame->table_overlay;
	} else if (frame->text_overlay && frame->grant && !vm->text_readers) {
		/* The guest must never read a patch. */
		mapping.overlay = frame->text_overlay;
		mapping.no_read = true;
	}
	mapping.no_write |= !!mapping.overlay;
	return mapping;
}

/* No frame is executable in both views. */
static struct louver_mapping user_mapping(struct louver_frame *frame)
{
	return (struct louver_mapping){
		.overlay = frame->hides ? frame->stand_in : NULL,
		.no_write = frame->watches || frame->hides,
		.no_execute = frame->grant || frame->hides,
	};
}

static bool same_mapping(const struct louver_mapping *a, const struct louver_mapping *b)
{
	return a->overlay == b->overlay && a->no_read == b->no_read &&
	       a->no_write == b->no_write && a->no_execute == b->no_execute;
}

/* On return no EPT or TLB holds the old mapping. A frame with no reason left is freed. */
void louver_frame_update(struct louver_vm *vm, struct louver_frame *frame)
{
	struct louver_mapping kernel = kernel_mapping(vm, frame), user = user_mapping(frame);
	bool unused = !frame->watches && !frame->hides && !frame->grant &&
		      !frame->table_overlay && !frame->text_overlay;

	lockdep_assert_held(&vm->lock);
	if (!unused && same_mapping(&kernel, &frame->views[LOUVER_KERNEL_VIEW]) &&
	    same_mapping(&user, &frame->views[LOUVER_USER_VIEW]))
		return;

	write_lock(&vm->kvm->mmu_lock);
	frame->views[LOUVER_KERNEL_VIEW] = kernel;
	frame->views[LOUVER_USER_VIEW] = user;
	if (unused)
		xa_erase(&vm->frames, frame->gfn);
	louver_unmap_frame(vm->kvm, frame->gfn);
	write_unlock(&vm->kvm->mmu_lock);

	if (unused)
		kfree(frame);
}

/*
 * Every write to a watched frame ends in louver_refresh(). Returns whether the
 * watch is new, in which case what was read before may be out of date.
 */
bool louver_watch(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame;

	if (gfn == LOUVER_NO_GFN)
		return false;
	frame = louver_frame_get(vm, gfn);
	if (frame->watches++)
		return false;
	louver_frame_update(vm, frame);
	return true;
}

void louver_unwatch(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame;

	if (gfn == LOUVER_NO_GFN)
		return;
	frame = louver_frame_get(vm, gfn);
	if (!--frame->watches)
		louver_frame_update(vm, frame);
}
