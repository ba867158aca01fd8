// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decides which frames are executable in the kernel view, the EPT of the guest's kernel. Such a
 * frame is said to be granted.
 *
 * Any process can enter that view with VMFUNC, and without MBEC the EPT cannot tell it from the
 * kernel. If the process could run its own code there, it could read the kernel by Meltdown. So
 * a frame is granted only when the kernel fetches through a supervisor mapping, and only for as
 * long as that mapping stands. The mapping's tables are watched: write-protected, and checked
 * again after each write.
 *
 * Old kernels free code and leave it mapped, and a process may then get the frame. So granted
 * frames are read-only, and a write takes the frame back. If it was read-only text it becomes a
 * suspect, which is never again granted along with its neighbours, so a page that the kernel
 * has patched costs one more exit. Only DMA goes unseen, so an audit looks for such frames.
 *
 * With MBEC the EPT itself keeps user pages from running, and nothing is granted.
 */
#include "tracking.h"

/* These bound the memory that a guest can make us hold, and the work of one exit. */
#define MAX_GRANTS	8192
#define MAX_FRAMES	65536
#define MAX_RUN		8192
#define MAX_SUSPECTS	4096

/* A run of granted pages, within one huge page of addresses and one of frames. */
struct louver_grant {
	struct list_head link, neighbours;	/* in vm->grants, and in its huge page's list */
	struct hlist_node siblings;	/* under the same top table */
	u64 address;
	gfn_t gfn;
	unsigned int pages;
	bool read_only, is_narrow;
	/*
	 * The tables that map the pages, by level, all watched. The root links the one at @top. That
	 * is zero for a page of 4 MiB, which the root maps itself, and no kernel unmaps.
	 */
	gfn_t tables[PT64_ROOT_MAX_LEVEL + 1];
	int top;
	/*
	 * NULL if a tracked root links that table. Else the grant lasts while this vCPU keeps
	 * its root.
	 */
	struct louver_vcpu *owner;
};

/* A page of kernel code, as a walk from the table at level @top finds it. */
struct cursor {
	u64 address;
	int top;
	struct louver_walk walk;
};

static bool maps_kernel_code(struct kvm *kvm, struct cursor *at, gfn_t gfn)
{
	return (!at->top || louver_walk_again(kvm, at->top, at->address, &at->walk)) &&
	       at->walk.gfn == gfn && at->walk.executable && !at->walk.user;
}

static bool still_mapped(struct kvm *kvm, const struct louver_grant *grant)
{
	/* One walk speaks for all of a huge page. */
	unsigned int walks = grant->tables[PG_LEVEL_4K] == LOUVER_NO_GFN ? 1 : grant->pages;
	struct cursor at = { grant->address, grant->top, .walk.is_narrow = grant->is_narrow };

	if (!grant->top)
		return true;
	at.walk.tables[at.top] = grant->tables[at.top];
	for (unsigned int i = 0; i < walks; i++, at.address += PAGE_SIZE)
		if (!maps_kernel_code(kvm, &at, grant->gfn + i) ||
		    memcmp(at.walk.tables, grant->tables, sizeof(grant->tables)) ||
		    grant->read_only == at.walk.writable)
			return false;
	return true;
}

static void free_grant(struct louver_vm *vm, struct louver_grant *grant)
{
	for (int level = PG_LEVEL_4K; level <= grant->top; level++)
		louver_unwatch(vm, grant->tables[level]);
	kfree(grant);
}

static void revoke(struct louver_vm *vm, struct louver_grant *grant)
{
	louver_unmark_granted(vm, grant->gfn, grant->pages, &grant->neighbours);
	if (grant->owner)
		WRITE_ONCE(grant->owner->own_grants, grant->owner->own_grants - 1);
	list_del(&grant->link);
	hlist_del_init(&grant->siblings);
	vm->grant_count--;
	free_grant(vm, grant);
}

#define revoke_where(vm, grant, condition) do {				\
	struct louver_grant *grant, *next;				\
									\
	list_for_each_entry_safe(grant, next, &(vm)->grants, link) {	\
		if (condition)						\
			revoke(vm, grant);				\
		cond_resched();						\
	}								\
} while (0)

static struct louver_grant *grant_of(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_grant *grant;

	if (!louver_is_granted(vm, gfn))
		return NULL;
	list_for_each_entry(grant, louver_grants_near(vm, gfn), neighbours)
		if (gfn - grant->gfn < grant->pages)
			return grant;
	return NULL;
}

/*
 * Grants @pages from @at on, and returns whether they were still mapped. Only read-only code is
 * granted several pages at a time.
 */
static bool add_grant(struct louver_vm *vm, const struct cursor *at, unsigned int pages,
		      struct louver_vcpu *owner)
{
	struct louver_grant *grant = kmalloc(sizeof(*grant), LOUVER_GFP);

	*grant = (struct louver_grant){
		.address = at->address,
		.gfn = at->walk.gfn,
		.pages = pages,
		.read_only = !at->walk.writable,
		.is_narrow = at->walk.is_narrow,
		.top = at->top,
		.owner = owner,
	};
	memcpy(grant->tables, at->walk.tables, sizeof(grant->tables));
	for (int level = PG_LEVEL_4K; level <= grant->top; level++)
		louver_watch(vm, grant->tables[level]);

	/* Another vCPU may have changed a table before it was watched. */
	if (!still_mapped(vm->kvm, grant)) {
		free_grant(vm, grant);
		return false;
	}
	if (owner)
		WRITE_ONCE(owner->own_grants, owner->own_grants + 1);
	list_add(&grant->link, &vm->grants);
	if (grant->top)
		hlist_add_head(&grant->siblings, &louver_frame_get(vm, grant->tables[grant->top])->grants);
	vm->grant_count++;
	louver_mark_granted(vm, grant->gfn, pages, &grant->neighbours);
	return true;
}

/* Moves @at by a page. False if the read-only text ends, or does not go on at the next frame. */
static bool advance(struct kvm *kvm, struct cursor *at, int direction)
{
	u64 next = at->address + direction * PAGE_SIZE, changed = next ^ at->address;
	gfn_t gfn = at->walk.gfn + direction;

	at->address = next;
	/* Within a huge page there is nothing new to read. */
	if (at->walk.tables[PG_LEVEL_4K] == LOUVER_NO_GFN && changed < SZ_2M) {
		at->walk.gfn = gfn;
		return true;
	}
	cond_resched();
	return changed < KVM_HPAGE_SIZE(at->top + 1) && maps_kernel_code(kvm, at, gfn) &&
	       !at->walk.writable;
}

/* Moves @at to the next grant in the same run of text. Returns the pages between, or zero. */
static unsigned int cross_gap(struct louver_vm *vm, struct cursor *at, int direction)
{
	for (unsigned int pages = 0; pages < MAX_RUN && advance(vm->kvm, at, direction); pages++) {
		const struct louver_grant *end = grant_of(vm, at->walk.gfn);

		if (end)
			return end->address + gfn_to_gpa(at->walk.gfn - end->gfn) == at->address ?
			       pages : 0;
	}
	return 0;
}

/* How many of the @pages from @gfn on come before the first suspect. */
static unsigned int before_suspect(struct louver_vm *vm, gfn_t gfn, unsigned int pages)
{
	unsigned long suspect = gfn;

	return xa_find(&vm->suspects, &suspect, gfn + pages - 1, XA_PRESENT) ? suspect - gfn : pages;
}

/*
 * Grants the pages between @at and the next grant in @direction. What lies between two fetches
 * in one unbroken run of the kernel's image is text too, but for the suspects. Granting it
 * spares the guest an exit for each page that it seldom runs. Beyond the last fetch nothing is
 * known: old kernels free the padding after their text, and leave it mapped.
 */
static void grant_gap(struct louver_vm *vm, struct cursor at, int direction)
{
	struct cursor end = at;
	unsigned int gap = cross_gap(vm, &end, direction);

	if (direction < 0)
		at = end;
	while (gap && vm->granted_frames < MAX_FRAMES && vm->grant_count < MAX_GRANTS &&
	       advance(vm->kvm, &at, 1)) {
		unsigned int before = max_t(unsigned int, louver_index(at.address, PG_LEVEL_4K),
					    at.walk.gfn % PTRS_PER_PTE);
		unsigned int pages = before_suspect(vm, at.walk.gfn, min(gap, PTRS_PER_PTE - before));

		if (!pages)
			pages = 1;
		else if (!add_grant(vm, &at, pages, NULL))
			return;
		at.address += (pages - 1) * PAGE_SIZE;
		at.walk.gfn += pages - 1;
		gap -= pages;
	}
}

/*
 * Whether @at lies in the kernel's image, which is mapped in one piece and holds its
 * page-fault handler. A kernel frees no page among that text, as it may among modules'.
 */
static bool is_in_image(struct louver_vcpu *lv, const struct cursor *at)
{
	u64 handler = louver_fault_handler(lv->vcpu, &lv->layout) & PAGE_MASK;
	struct louver_walk walk;

	return louver_walk_current(lv->vcpu, handler, &walk) &&
	       handler - gfn_to_gpa(walk.gfn) == at->address - gfn_to_gpa(at->walk.gfn);
}

/*
 * Whether a tracked root links the top table of @at. Without PAE none is followed, so a grant rests
 * on the watch of its page table, and on that of its frames.
 */
static bool is_linked(struct louver_vm *vm, const struct cursor *at)
{
	struct louver_frame *top;

	if (at->walk.is_narrow)
		return true;
	top = xa_load(&vm->frames, at->walk.tables[at->top]);
	return top && top->links;
}

/*
 * Handles the kernel's fetch from @address, which the processor translated to @gfn, by granting
 * the frame if that is safe. Returns what the caller must do next. A grant lasts longer under a
 * known root, so for a new one the caller must call louver_know_root(), and then ask again.
 */
enum louver_fetch louver_grant(struct louver_vcpu *lv, u64 address, gfn_t gfn)
{
	struct cursor at = { address & PAGE_MASK, lv->layout.levels - 1 };
	struct louver_vm *vm = lv->vm;
	bool shared;

	lockdep_assert_held(&vm->lock);
	if (louver_is_granted(vm, gfn))
		return LOUVER_FETCH_RETRY;
	if (!louver_walk_current(lv->vcpu, address, &at.walk) || at.walk.gfn != gfn ||
	    !at.walk.executable)
		return LOUVER_FETCH_STALE;
	if (at.walk.is_narrow && at.walk.tables[PG_LEVEL_4K] == LOUVER_NO_GFN)
		at.top = 0;
	/* A process could run what it can map, so such a page is never granted. */
	if (!maps_kernel_code(vm->kvm, &at, gfn))
		return LOUVER_FETCH_STEP;
	if (louver_mbec)
		return LOUVER_FETCH_RETRY;

	if (vm->grant_count >= MAX_GRANTS || vm->granted_frames >= MAX_FRAMES)
		louver_revoke_all(vm);

	shared = address >= lv->kernel_base && is_linked(vm, &at);
	if (!shared && address >= lv->kernel_base && louver_has_shadow_root(lv) &&
	    !louver_find_known(vm, louver_current_root(lv->vcpu)))
		return LOUVER_FETCH_NEW_ROOT;
	if (add_grant(vm, &at, 1, shared ? NULL : lv) && shared && !at.walk.writable &&
	    vm->suspect_count < MAX_SUSPECTS && is_in_image(lv, &at)) {
		grant_gap(vm, at, 1);
		grant_gap(vm, at, -1);
	}
	return LOUVER_FETCH_RETRY;
}

static void suspect(struct louver_vm *vm, gfn_t gfn)
{
	if (vm->suspect_count < MAX_SUSPECTS &&
	    !xa_store(&vm->suspects, gfn, xa_mk_value(0), GFP_KERNEL | __GFP_NOFAIL))
		vm->suspect_count++;
}

/*
 * Takes back a frame that may no longer be the kernel's code, since it is being written
 * or a process runs it. From then on only the kernel's own fetch grants it. Returns
 * whether it was granted.
 */
bool louver_revoke_frame(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_grant *grant = grant_of(vm, gfn);

	lockdep_assert_held(&vm->lock);
	if (!grant)
		return false;
	if (grant->read_only)
		suspect(vm, gfn);
	if (grant->pages == 1)
		revoke(vm, grant);
	else
		louver_unmark_granted(vm, gfn, 1, NULL);
	return true;
}

/* For when any frame may have been written: revokes all, and from then on grants no gaps. */
void louver_suspect_all(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	louver_revoke_all(vm);
	vm->suspect_count = MAX_SUSPECTS;
}

void louver_forget_suspects(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	xa_destroy(&vm->suspects);
	vm->suspect_count = 0;
}

/* Revokes the grants under @table, which is no longer linked from any tracked root. */
void louver_revoke_table(struct louver_vm *vm, gfn_t table)
{
	struct louver_frame *frame;

	lockdep_assert_held(&vm->lock);
	/* The frame may go with its last grant. */
	while ((frame = xa_load(&vm->frames, table)) && !hlist_empty(&frame->grants)) {
		revoke(vm, hlist_entry(frame->grants.first, struct louver_grant, siblings));
		cond_resched();
	}
}

/* Revokes the grants that were good only for the vCPU's root. */
void louver_revoke_own(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	if (lv->own_grants)
		revoke_where(lv->vm, grant, grant->owner == lv);
}

void louver_revoke_all(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	revoke_where(vm, grant, true);
}

static bool depends_on(const struct louver_grant *grant, gfn_t gfn)
{
	for (int level = PG_LEVEL_4K; level <= grant->top; level++)
		if (grant->tables[level] == gfn)
			return true;
	return gfn == LOUVER_ANY_GFN;
}

static bool outlives_write(struct kvm *kvm, const struct louver_grant *grant, gfn_t gfn)
{
	if (!grant->read_only && gfn == LOUVER_ANY_GFN)
		return false;
	return !depends_on(grant, gfn) || still_mapped(kvm, grant);
}

/* Revokes the grants that a write to @gfn, or to LOUVER_ANY_GFN, has made unsound. */
void louver_grants_refresh(struct louver_vm *vm, gfn_t gfn)
{
	lockdep_assert_held(&vm->lock);
	if (gfn != LOUVER_ANY_GFN)
		louver_revoke_frame(vm, gfn);
	revoke_where(vm, grant, !outlives_write(vm->kvm, grant, gfn));
}
