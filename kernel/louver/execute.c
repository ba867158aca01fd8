// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decides which frames are executable in the kernel view.
 *
 * Any process can enter that view with VMFUNC, and without MBEC the EPT cannot
 * tell it from the kernel. So a frame is granted only when the kernel fetches
 * through a supervisor mapping, and only for as long as that mapping stands.
 *
 * Old kernels free code and leave it mapped, writable and executable. So a
 * grant through a writable mapping also ends when the frame is written.
 */
#include "louver.h"

#define MAX_GRANTS	32768
#define MAX_RUN		8192
#define TOP_LEVEL	(LOUVER_ROOT_LEVEL - 1)

struct louver_grant {
	struct list_head link;
	gfn_t gfn;
	u64 address;
	bool read_only;
	/* By level, and all watched. The root is not among them. */
	gfn_t tables[TOP_LEVEL + 1];
	/* If the top table is not hidden, the grant lasts while this vCPU keeps its root. */
	struct louver_vcpu *owner;
};

static bool maps_kernel_code(struct kvm *kvm, gfn_t top, u64 address, gfn_t gfn,
			     struct louver_walk *walk)
{
	return louver_walk(kvm, top, TOP_LEVEL, address, walk) && walk->gfn == gfn &&
	       walk->executable && !walk->user;
}

static bool still_mapped(struct kvm *kvm, const struct louver_grant *grant)
{
	struct louver_walk walk;

	return maps_kernel_code(kvm, grant->tables[TOP_LEVEL], grant->address, grant->gfn, &walk) &&
	       !memcmp(walk.tables, grant->tables, sizeof(grant->tables)) &&
	       grant->read_only == !walk.writable;
}

static void revoke(struct louver_vm *vm, struct louver_grant *grant)
{
	struct louver_frame *frame = louver_frame_get(vm, grant->gfn);

	frame->grant = NULL;
	louver_frame_update(vm, frame);
	for (int level = PG_LEVEL_4K; level <= TOP_LEVEL; level++)
		louver_unwatch(vm, grant->tables[level]);
	if (!grant->read_only)
		louver_unwatch(vm, grant->gfn);
	if (grant->owner)
		WRITE_ONCE(grant->owner->own_grants, grant->owner->own_grants - 1);
	vm->grant_count--;
	list_del(&grant->link);
	kfree(grant);
	cond_resched();
}

#define revoke_where(vm, grant, condition) do {				\
	struct louver_grant *grant, *next;				\
									\
	list_for_each_entry_safe(grant, next, &(vm)->grants, link)	\
		if (condition)						\
			revoke(vm, grant);				\
} while (0)

static struct louver_grant *grant_of(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_frame *frame = xa_load(&vm->frames, gfn);

	return frame ? frame->grant : NULL;
}

static struct louver_grant *add_grant(struct louver_vm *vm, u64 address,
				      const struct louver_walk *walk, struct louver_vcpu *owner)
{
	struct louver_grant *grant = kmalloc(sizeof(*grant), LOUVER_GFP);
	struct louver_frame *frame;
	bool newly_watched = false;

	grant->gfn = walk->gfn;
	grant->address = address & PAGE_MASK;
	grant->read_only = !walk->writable;
	grant->owner = owner;
	memcpy(grant->tables, walk->tables, sizeof(grant->tables));
	for (int level = PG_LEVEL_4K; level <= TOP_LEVEL; level++)
		newly_watched |= louver_watch(vm, grant->tables[level]);
	if (!grant->read_only)
		louver_watch(vm, grant->gfn);
	if (owner)
		WRITE_ONCE(owner->own_grants, owner->own_grants + 1);
	vm->grant_count++;
	list_add(&grant->link, &vm->grants);

	/* Another vCPU may have changed a table before it was watched. */
	if (newly_watched && !still_mapped(vm->kvm, grant)) {
		revoke(vm, grant);
		return NULL;
	}
	frame = louver_frame_get(vm, grant->gfn);
	frame->grant = grant;
	louver_frame_update(vm, frame);
	return grant;
}

/* A place in a run of read-only text. */
struct cursor {
	u64 address;
	struct louver_walk walk;
};

/* Moves a page on. False if the run ends, or does not go on at the next frame. */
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
	return changed < KVM_HPAGE_SIZE(LOUVER_ROOT_LEVEL) &&
	       maps_kernel_code(kvm, at->walk.tables[TOP_LEVEL], next, gfn, &at->walk) &&
	       !at->walk.writable;
}

static bool leads_to_grant(struct louver_vm *vm, struct cursor at, int direction)
{
	for (int pages = 0; pages < MAX_RUN && advance(vm->kvm, &at, direction); pages++) {
		const struct louver_grant *end = grant_of(vm, at.walk.gfn);

		if (end)
			return end->address == at.address;
	}
	return false;
}

/*
 * What lies between two fetches in one unbroken run of read-only text is text
 * too. Granting it spares the guest an exit for each page that it seldom runs.
 * Beyond the last fetch nothing is known: old kernels free the padding after
 * their text, and leave it mapped.
 */
static void grant_run(struct louver_vm *vm, struct cursor at, int direction)
{
	if (!leads_to_grant(vm, at, direction))
		return;
	while (vm->grant_count < MAX_GRANTS && advance(vm->kvm, &at, direction) &&
	       !grant_of(vm, at.walk.gfn) && add_grant(vm, at.address, &at.walk, NULL))
		cond_resched();
}

/* The kernel has fetched from @address, which the processor translated to @gfn. */
enum louver_fetch louver_grant(struct louver_vcpu *lv, u64 address, gfn_t gfn)
{
	struct louver_vm *vm = lv->vm;
	struct louver_grant *grant;
	struct louver_frame *top;
	struct louver_walk walk;
	bool shared;

	if (grant_of(vm, gfn))
		return LOUVER_FETCH_RETRY;
	if (!louver_walk(vm->kvm, louver_current_root(lv->vcpu), LOUVER_ROOT_LEVEL, address, &walk) ||
	    walk.gfn != gfn || !walk.executable)
		return LOUVER_FETCH_STALE;
	/* A process could run what it can map. */
	if (!maps_kernel_code(vm->kvm, walk.tables[TOP_LEVEL], address, gfn, &walk))
		return LOUVER_FETCH_EMULATE;

	if (vm->grant_count >= MAX_GRANTS)
		louver_revoke_all(vm);

	top = xa_load(&vm->frames, walk.tables[TOP_LEVEL]);
	shared = address >= LOUVER_UPPER_HALF && top && top->hides;
	grant = add_grant(vm, address, &walk, shared ? NULL : lv);
	if (grant && shared && grant->read_only) {
		grant_run(vm, (struct cursor){ grant->address, walk }, 1);
		grant_run(vm, (struct cursor){ grant->address, walk }, -1);
	}
	return LOUVER_FETCH_RETRY;
}

/* Returns whether the frame had a grant. */
bool louver_revoke_frame(struct louver_vm *vm, gfn_t gfn)
{
	struct louver_grant *grant = grant_of(vm, gfn);

	if (grant)
		revoke(vm, grant);
	return grant;
}

/* @table is no longer linked from any tracked root. */
void louver_revoke_table(struct louver_vm *vm, gfn_t table)
{
	revoke_where(vm, grant, grant->tables[TOP_LEVEL] == table);
}

void louver_revoke_own(struct louver_vcpu *lv)
{
	if (lv->own_grants)
		revoke_where(lv->vm, grant, grant->owner == lv);
}

void louver_revoke_all(struct louver_vm *vm)
{
	revoke_where(vm, grant, true);
}

static bool depends_on(const struct louver_grant *grant, gfn_t gfn)
{
	for (int level = PG_LEVEL_4K; level <= TOP_LEVEL; level++)
		if (grant->tables[level] == gfn)
			return true;
	return gfn == LOUVER_ANY_GFN;
}

static bool outlives_write(struct kvm *kvm, const struct louver_grant *grant, gfn_t gfn)
{
	if (!grant->read_only && (gfn == grant->gfn || gfn == LOUVER_ANY_GFN))
		return false;
	return !depends_on(grant, gfn) || still_mapped(kvm, grant);
}

void louver_grants_refresh(struct louver_vm *vm, gfn_t gfn)
{
	revoke_where(vm, grant, !outlives_write(vm->kvm, grant, gfn));
}
