// SPDX-License-Identifier: GPL-2.0-only
/*
 * Places, checks and removes a VM's gates: the stubs that change between its two EPTs (the
 * views) without a VM exit. A plan, from user space, gives the addresses of the kernel's
 * entries and returns.
 *
 * The plan is checked against the guest's memory, and laid over the kernel view as overlays:
 * copies of one page directory, which also maps the gates, and of the text pages that jump to
 * them. RAM stays as it is, and is read with the vCPUs stopped. Each frame that was read is
 * then watched, and a write to it has the plan checked again. Gates that no longer fit become
 * dormant: their plan is kept, to be tried later. Without gates the guest is in trap mode,
 * where each entry and return exits.
 */
#include <linux/vmalloc.h>

#include "gates.h"

/*
 * These allocations may fail: a guest without gates is only slower, and it can make us retry at
 * will.
 */
#define GATES_GFP	(GFP_KERNEL_ACCOUNT | __GFP_NOWARN)

#define MAX_WATCHED		64
#define REVIVAL_INTERVAL	(HZ / 4)

struct overlay {
	gfn_t gfn;
	struct page *page;
};

/* A plan as it is laid over the guest's memory. */
struct louver_placement {
	struct louver_gates *gates;
	/* The table, under every root, through which the gates and the text are mapped. */
	gfn_t top;
	struct overlay directory;
	unsigned int text_count, watched_count;
	struct overlay text[LOUVER_MAX_EXITS];
	/* Every frame that the gates were derived from. */
	gfn_t watched[MAX_WATCHED];
	struct louver_insn path[LOUVER_MAX_STEPS];	/* room to decode one return's path */
};

static void free_gates(struct kref *references)
{
	struct louver_gates *gates = container_of(references, struct louver_gates, references);

	vfree(gates->code);
	kvfree(gates);
}

void louver_gates_put(struct louver_gates *gates)
{
	if (gates)
		kref_put(&gates->references, free_gates);
}

static bool must_check_root(struct louver_vm *vm, const struct louver_plan *plan)
{
	return louver_shadows_roots(vm) && !louver_is_32_bit(plan);
}

static struct louver_gates *new_gates(struct louver_vm *vm, const struct louver_plan *plan)
{
	struct louver_gates *gates = kvzalloc(sizeof(*gates), GATES_GFP);

	if (!gates)
		return NULL;
	kref_init(&gates->references);
	gates->plan = *plan;
	gates->address = plan->base + LOUVER_WINDOW % SZ_2M;
	gates->mitigations = READ_ONCE(vm->mitigations);
	gates->checks_root = must_check_root(vm, plan);
	gates->code = __vmalloc(LOUVER_OPERANDS + PAGE_SIZE, GATES_GFP);
	if (!gates->code) {
		louver_gates_put(gates);
		return NULL;
	}
	memset(gates->code, INT3_INSN_OPCODE, LOUVER_OPERANDS + PAGE_SIZE);
	return gates;
}

struct louver_gates *louver_gates_of(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	return vm->placement ? vm->placement->gates : NULL;
}

static bool depends_on(const struct louver_placement *p, gfn_t gfn)
{
	for (int i = 0; i < p->watched_count; i++)
		if (p->watched[i] == gfn)
			return true;
	return false;
}

static bool depend_on(struct louver_placement *p, gfn_t gfn)
{
	if (gfn == LOUVER_NO_GFN || depends_on(p, gfn))
		return true;
	if (p->watched_count == MAX_WATCHED)
		return false;
	p->watched[p->watched_count++] = gfn;
	return true;
}

static bool depend_on_tables(struct louver_placement *p, const struct louver_walk *walk)
{
	return depend_on(p, walk->tables[PG_LEVEL_1G]) && depend_on(p, walk->tables[PG_LEVEL_2M]) &&
	       depend_on(p, walk->tables[PG_LEVEL_4K]);
}

static int top_level(const struct louver_plan *plan)
{
	return louver_plan_levels(plan) - 1;
}

/*
 * The frame of the supervisor page at @address, which must lie under p->top, or LOUVER_NO_GFN.
 * Adds it and its tables to the frames to watch.
 */
static gfn_t find_frame(struct kvm *kvm, struct louver_placement *p, u64 address)
{
	int level = top_level(&p->gates->plan);
	struct louver_walk walk;

	if ((address ^ p->gates->plan.base) >= KVM_HPAGE_SIZE(level + 1) ||
	    !louver_walk(kvm, p->top, level, address, &walk) || walk.user ||
	    !depend_on_tables(p, &walk) || !depend_on(p, walk.gfn))
		return LOUVER_NO_GFN;
	return walk.gfn;
}

/* Reads kernel memory through find_frame(), and returns how many of the bytes are mapped. */
static unsigned int read_bytes(struct kvm *kvm, struct louver_placement *p, u64 address,
			       void *data, unsigned int size)
{
	unsigned int done = 0;

	while (done < size) {
		unsigned int offset = offset_in_page(address + done);
		unsigned int piece = min_t(unsigned int, size - done, PAGE_SIZE - offset);
		gfn_t gfn = find_frame(kvm, p, address + done);

		if (!louver_read_frame(kvm, gfn, data + done, offset, piece))
			break;
		done += piece;
	}
	return done;
}

static bool read_insn(struct kvm *kvm, struct louver_placement *p, u64 address,
		      struct louver_insn *insn)
{
	unsigned int mapped;

	*insn = (struct louver_insn){ .address = address };
	mapped = read_bytes(kvm, p, address, insn->bytes, sizeof(insn->bytes));
	if (!louver_decode(insn, louver_is_32_bit(&p->gates->plan)) || insn->length > mapped)
		return false;
	return insn->kind != LOUVER_INSN_VERW ||
	       read_bytes(kvm, p, insn->target, &insn->selector, sizeof(u16)) == sizeof(u16);
}

static int copy_frame(struct kvm *kvm, gfn_t gfn, struct overlay *overlay)
{
	overlay->gfn = gfn;
	overlay->page = alloc_page(GATES_GFP);
	if (!overlay->page)
		return -ENOMEM;
	return louver_read_frame(kvm, gfn, page_address(overlay->page), 0, PAGE_SIZE) ? 0 : -EFAULT;
}

/*
 * Copies the page directory of plan.base, and maps the gates in the copy. The entry is a huge
 * page, not a table: a guest that walks its own tables could not follow one into Louver's
 * pages.
 */
static int map_gates(struct louver_vm *vm, struct louver_placement *p)
{
	u64 base = p->gates->plan.base, *entry;
	struct louver_walk walk;
	int r;

	if (louver_walk(vm->kvm, p->top, top_level(&p->gates->plan), base, &walk) ||
	    walk.tables[PG_LEVEL_2M] == LOUVER_NO_GFN || !walk.writable || !walk.executable ||
	    !depend_on_tables(p, &walk))
		return -EINVAL;
	r = copy_frame(vm->kvm, walk.tables[PG_LEVEL_2M], &p->directory);
	if (r)
		return r;

	entry = (u64 *)page_address(p->directory.page) + louver_index(base, PG_LEVEL_2M);
	if (*entry)
		return -EINVAL;
	*entry = ALIGN_DOWN(LOUVER_WINDOW, SZ_2M) | LOUVER_LEAF_FLAGS | _PAGE_RW | _PAGE_PSE;
	return 0;
}

/* Writes @jump over the instruction @site, in the overlay of its page. */
static int patch_text(struct kvm *kvm, struct louver_placement *p, const struct louver_insn *site,
		      const u8 *jump)
{
	gfn_t gfn = find_frame(kvm, p, site->address);
	struct overlay *text = p->text;
	u8 *bytes;
	int r;

	if (offset_in_page(site->address) + site->length > PAGE_SIZE || gfn == p->directory.gfn)
		return -EINVAL;
	while (text < p->text + p->text_count && text->gfn != gfn)
		text++;
	if (text == p->text + p->text_count) {
		p->text_count++;
		r = copy_frame(kvm, gfn, text);
		if (r)
			return r;
	}

	bytes = page_address(text->page) + offset_in_page(site->address);
	/* Sites may not overlap. */
	if (memcmp(bytes, site->bytes, site->length))
		return -EINVAL;
	memcpy(bytes, jump, LOUVER_JUMP_SIZE);
	return 0;
}

static int build_exit(struct kvm *kvm, struct louver_placement *p, int index)
{
	const struct louver_exit_path *exit = &p->gates->plan.exits[index];
	u8 jump[LOUVER_JUMP_SIZE];
	int r;

	if (exit->count < 2 || exit->count > LOUVER_MAX_STEPS || exit->reserved)
		return -EINVAL;
	for (int i = 0; i < exit->count; i++)
		if (!read_insn(kvm, p, exit->steps[i], &p->path[i]))
			return -EINVAL;
	r = louver_emit_exit(p->gates, index, p->path, jump);
	/* Nothing jumps to such a gate, but its code stays: an interrupt may yet return there. */
	if (r || p->gates->exits[index].probe == LOUVER_INTERRUPTS_ON)
		return r;

	r = patch_text(kvm, p, p->path, jump);
	p->gates->exits[index].placed = !r;
	p->gates->placed_exits += !r;
	return r;
}

/* What the probe of the same return showed in the @earlier gates, if any; see emit_probe(). */
static enum louver_probe earlier_probe(const struct louver_gates *earlier,
				       const struct louver_exit_path *exit)
{
	for (int i = 0; earlier && i < earlier->plan.exit_count; i++)
		if (!memcmp(&earlier->plan.exits[i], exit, sizeof(*exit)))
			return earlier->exits[i].probe;
	return LOUVER_UNPROBED;
}

/*
 * Fills @p with the gates and overlays of @plan, without showing them. If @lenient, a return
 * that no longer fits is left to trap. Its text stays watched.
 */
static int build(struct louver_vm *vm, struct louver_placement *p, const struct louver_plan *plan,
		 const struct louver_gates *earlier, bool lenient)
{
	int r;

	if (!louver_is_kernel_address(plan, plan->base) || !IS_ALIGNED(plan->base, SZ_2M) ||
	    plan->exit_count > LOUVER_MAX_EXITS)
		return -EINVAL;
	p->gates = new_gates(vm, plan);
	if (!p->gates)
		return -ENOMEM;

	r = map_gates(vm, p) ?: louver_emit_entries(p->gates);
	for (int i = 0; i < plan->exit_count && !r; i++) {
		p->gates->exits[i].probe = earlier_probe(earlier, &plan->exits[i]);
		r = build_exit(vm->kvm, p, i);
		if (lenient && r == -EINVAL)
			r = 0;
	}
	return r;
}

static void free_placement(struct louver_placement *p)
{
	if (p->directory.page)
		put_page(p->directory.page);
	for (int i = 0; i < p->text_count; i++)
		if (p->text[i].page)
			put_page(p->text[i].page);
	louver_gates_put(p->gates);
	kfree(p);
}

static void show_overlays(struct louver_vm *vm, struct louver_placement *p, bool shown)
{
	struct louver_frame *frame = louver_frame_get(vm, p->directory.gfn);

	frame->table_overlay = shown ? p->directory.page : NULL;
	louver_frame_update(vm, frame);
	for (int i = 0; i < p->text_count; i++) {
		frame = louver_frame_get(vm, p->text[i].gfn);
		frame->text_overlay = shown ? p->text[i].page : NULL;
		louver_frame_update(vm, frame);
	}
}

/* Takes the overlays and watches away, and has each vCPU drop the gates before its next entry. */
static void lift(struct louver_vm *vm)
{
	struct louver_placement *p = vm->placement;
	struct kvm_vcpu *vcpu;
	unsigned long index;

	if (!p)
		return;
	louver_rebuild_windows(vm);
	/* A halted vCPU would keep its watch on the IDT until it woke. */
	kvm_for_each_vcpu(index, vcpu, vm->kvm)
		if (to_louver_vcpu(vcpu))
			louver_unwatch_idt(to_louver_vcpu(vcpu));
	vm->placement = NULL;
	show_overlays(vm, p, false);
	for (int i = 0; i < p->watched_count; i++)
		louver_unwatch(vm, p->watched[i]);
	free_placement(p);
}

static void set_dormant(struct louver_vm *vm, struct louver_gates *gates)
{
	if (gates)
		kref_get(&gates->references);
	louver_gates_put(vm->dormant);
	WRITE_ONCE(vm->dormant, gates);
	WRITE_ONCE(vm->next_revival, jiffies);
}

/* Removes the gates for good: no dormant plan is kept. */
void louver_gates_remove(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (vm->placement)
		louver_note(vm, LOUVER_EVENT_GATES_LIFTED);
	set_dormant(vm, NULL);
	lift(vm);
}

/* Removes the gates but keeps their plan, and so falls back on trap mode until it fits again. */
void louver_gates_suspend(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	if (!vm->placement)
		return;
	louver_note(vm, LOUVER_EVENT_GATES_LIFTED);
	set_dormant(vm, vm->placement->gates);
	lift(vm);
}

/* Either the whole plan replaces the gates, or nothing changes. The vCPUs are stopped. */
static int place(struct louver_vm *vm, gfn_t top, const struct louver_plan *plan, bool lenient)
{
	struct louver_placement *p = kzalloc(sizeof(*p), GATES_GFP);
	int r;

	if (!p)
		return -ENOMEM;
	p->top = top;
	r = build(vm, p, plan, louver_gates_of(vm) ?: vm->dormant, lenient);
	if (r) {
		free_placement(p);
		return r;
	}

	set_dormant(vm, NULL);
	lift(vm);
	louver_rebuild_windows(vm);
	vm->placement = p;
	for (int i = 0; i < p->watched_count; i++)
		louver_watch(vm, p->watched[i]);
	show_overlays(vm, p, true);
	return 0;
}

/* The table that the vCPU's root links for plan->base, or LOUVER_NO_GFN if it can have no gates. */
static gfn_t top_table(struct kvm_vcpu *vcpu, const struct louver_plan *plan)
{
	struct louver_vm *vm = to_louver_vm(vcpu->kvm);
	gfn_t root = louver_current_root(vcpu);
	struct louver_walk walk;

	if (louver_levels(vcpu) != louver_plan_levels(plan))
		return LOUVER_NO_GFN;
	/* A guest that is not protected yet is taken to get shadows, if it needs them. */
	if (!louver_is_32_bit(plan) &&
	    (!READ_ONCE(vm->protected) || louver_shadows_roots(vm) ? louver_root_is_borrowed(vm->kvm, root) :
	     louver_root_needs_copy(vm->kvm, root, PT64_ROOT_4LEVEL)))
		return LOUVER_NO_GFN;
	louver_walk_current(vcpu, plan->base, &walk);
	return walk.tables[top_level(plan)];
}

/* Builds the gates of @plan and drops them, to return the error that placing them would give. */
int louver_gates_try(struct kvm_vcpu *vcpu, const struct louver_plan *plan)
{
	struct louver_placement *p = kzalloc(sizeof(*p), GATES_GFP);
	int r;

	if (!p)
		return -ENOMEM;
	p->top = top_table(vcpu, plan);
	r = build(to_louver_vm(vcpu->kvm), p, plan, NULL, false);
	free_placement(p);
	return r;
}

/* Stops the vCPUs, and replaces the gates by those of @plan, as this vCPU's root maps it. */
int louver_gates_place(struct louver_vcpu *lv, const struct louver_plan *plan)
{
	int r;

	lockdep_assert_held(&lv->vm->lock);
	louver_stop_vcpus(lv->vm);
	r = place(lv->vm, top_table(lv->vcpu, plan), plan, false);
	if (!r)
		louver_note(lv->vm, LOUVER_EVENT_GATES_PLACED);
	return r;
}

/*
 * Tries the dormant plan again, if the system-call entry is as planned. The same kernel may be back from sleep,
 * or have booted again at the same address.
 */
void louver_gates_revive(struct louver_vcpu *lv)
{
	const struct louver_plan *plan = &lv->vm->dormant->plan;

	lockdep_assert_held(&lv->vm->lock);
	WRITE_ONCE(lv->vm->next_revival, jiffies + REVIVAL_INTERVAL);
	if (louver_is_32_bit(plan) ? plan->sysenter == lv->layout.sysenter_eip : plan->syscall == lv->layout.lstar)
		louver_gates_place(lv, plan);
}

/*
 * Builds the gates again if they rest on @gfn, which has been written, or for LOUVER_ANY_GFN.
 * If the plan no longer fits, suspends them. With @same_kernel, a return that no longer fits
 * loses only its own gate. The vCPUs are stopped.
 */
void louver_gates_refresh(struct louver_vm *vm, gfn_t gfn, bool same_kernel)
{
	struct louver_placement *p = vm->placement;

	lockdep_assert_held(&vm->lock);
	if (p && (gfn == LOUVER_ANY_GFN || depends_on(p, gfn)) &&
	    place(vm, p->top, &p->gates->plan, same_kernel))
		louver_gates_suspend(vm);
}

/* Builds the gates again if the tracker has begun to rest on their check of the root, or has ceased to. */
void louver_gates_follow_tracker(struct louver_vm *vm)
{
	struct louver_gates *gates = louver_gates_of(vm);

	lockdep_assert_held(&vm->lock);
	if (!gates || gates->checks_root == must_check_root(vm, &gates->plan))
		return;
	louver_stop_vcpus(vm);
	louver_gates_refresh(vm, LOUVER_ANY_GFN, true);
}

/*
 * Acts on a VM exit in exit gate @index, at its probe (see emit_probe()) or with interrupts on.
 * With interrupts on, the return loses its gate. Otherwise the probe is replaced, and exits no
 * more.
 */
void louver_gates_probed(struct louver_vcpu *lv, int index, bool interrupts_on)
{
	struct louver_exit_gate *exit = &lv->gates->exits[index];
	struct louver_vm *vm = lv->vm;

	lockdep_assert_held(&vm->lock);
	if (lv->gates != louver_gates_of(vm))
		return;
	if (interrupts_on && exit->probe != LOUVER_INTERRUPTS_ON) {
		exit->probe = LOUVER_INTERRUPTS_ON;
		louver_note(vm, LOUVER_EVENT_RETURN_UNFIT);
		louver_stop_vcpus(vm);
		louver_gates_refresh(vm, LOUVER_ANY_GFN, true);
	} else if (exit->probe == LOUVER_UNPROBED) {
		/* The next entry serializes each vCPU, so none runs a mix of old and new code. */
		louver_stop_vcpus(vm);
		exit->probe = LOUVER_INTERRUPTS_OFF;
		lv->gates->code[exit->probe_offset] = exit->after_probe;
	}
}

/*
 * Notes that the vCPU's instruction at @rip needs the unpatched text, or with zero that it no
 * longer does. While any vCPU does, all see the guest's own text. That is always safe, since an
 * unpatched return takes a VM exit.
 */
void louver_set_text_reader(struct louver_vcpu *lv, unsigned long rip)
{
	struct louver_vm *vm = lv->vm;

	lockdep_assert_held(&vm->lock);
	vm->text_readers += !!rip - !!lv->reader_rip;
	lv->reader_rip = rip;
	if (vm->placement)
		show_overlays(vm, vm->placement, true);
}
