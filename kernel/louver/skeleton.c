// SPDX-License-Identifier: GPL-2.0-only
/*
 * The kernel half as one vCPU sees it in the user view: only what the
 * processor needs in order to leave user mode.
 *
 * An entry point without a gate is mapped to an absent frame, so that using it
 * exits. The GDT and LDT are the guest's own, since they change all the time.
 */
#include "gates.h"

#define MAX_DESCRIPTOR_PAGES	17
#define TSS_HEADER		offsetofend(struct x86_hw_tss, io_bitmap_base)
#define TRAP_IST		1

/* Linux's fixmap, where vsyscall, vvar and pvclock pages are open to user mode. */
#define FIXMAP			0xffffffffff000000UL

struct builder {
	struct louver_vcpu *lv;
	struct kvm *kvm;
	gfn_t root;
	/* The next free page of the skeleton, as an offset into the window. */
	unsigned long next;
};

static unsigned int pages_in(struct louver_range range)
{
	return range.size ? DIV_ROUND_UP(offset_in_page(range.base) + range.size, PAGE_SIZE) : 0;
}

static bool share_page(struct louver_range a, struct louver_range b)
{
	u64 first_a = a.base >> PAGE_SHIFT, first_b = b.base >> PAGE_SHIFT;

	return first_a < first_b + pages_in(b) && first_b < first_a + pages_in(a);
}

static void *new_page(struct builder *b, gpa_t *gpa)
{
	void *page = louver_window_page(&b->lv->window, b->next);

	*gpa = b->lv->window.base + b->next;
	b->next += PAGE_SIZE;
	return page;
}

static u64 *directory_entry(struct builder *b, u64 address)
{
	int slot = louver_index(address, LOUVER_ROOT_LEVEL) % LOUVER_KERNEL_SLOTS;
	unsigned long offset = louver_directory_offset(slot, louver_index(address, PG_LEVEL_1G));
	u64 *directory = louver_window_page(&b->lv->window, offset);

	return directory ? &directory[louver_index(address, PG_LEVEL_2M)] : NULL;
}

/*
 * The first mapping of a page stands. The pool has room for all of them unless
 * the guest scatters its tables on purpose, which harms only itself.
 */
static void map_page(struct builder *b, u64 address, u64 leaf)
{
	struct louver_window *window = &b->lv->window;
	u64 *entry, *table;
	gpa_t gpa;

	if (address < LOUVER_UPPER_HALF)
		return;
	entry = directory_entry(b, address);
	if (!entry || (*entry & _PAGE_PSE))
		return;
	if (!*entry) {
		if (!new_page(b, &gpa))
			return;
		*entry = gpa | LOUVER_TABLE_FLAGS;
	}

	table = louver_window_page(window, (*entry & LOUVER_ADDRESS_MASK) - window->base);
	entry = &table[louver_index(address, PG_LEVEL_4K)];
	if (!*entry)
		*entry = leaf | LOUVER_LEAF_FLAGS;
}

static void map_absent(struct builder *b, struct louver_range range)
{
	for (unsigned int i = 0; i < pages_in(range); i++)
		map_page(b, range.base + i * PAGE_SIZE, b->lv->window.base + LOUVER_ABSENT);
}

/* Fresh pages at the addresses of @range, empty but for @data. */
static void map_copy(struct builder *b, struct louver_range range, const void *data)
{
	while (range.size) {
		size_t offset = offset_in_page(range.base);
		size_t piece = min_t(size_t, range.size, PAGE_SIZE - offset);
		gpa_t gpa;
		void *page = new_page(b, &gpa);

		if (!page)
			return;
		memcpy(page + offset, data, piece);
		map_page(b, range.base, gpa);
		data += piece;
		range.base += piece;
		range.size -= piece;
	}
}

static void map_guest_page(struct builder *b, u64 address, const struct louver_walk *walk)
{
	map_page(b, address, gfn_to_gpa(walk->gfn) | (walk->writable ? _PAGE_RW : 0) |
			     (walk->user ? _PAGE_USER : 0) | (walk->executable ? 0 : _PAGE_NX));
}

static void map_descriptors(struct builder *b, struct louver_range range)
{
	struct louver_walk walk;

	for (unsigned int i = 0; i < min(pages_in(range), MAX_DESCRIPTOR_PAGES); i++) {
		u64 address = range.base + i * PAGE_SIZE;

		if (louver_walk(b->kvm, b->root, LOUVER_ROOT_LEVEL, address, &walk))
			map_guest_page(b, address, &walk);
	}
}

static void map_user_pages_in(struct builder *b, u64 start, u64 *entries)
{
	struct louver_walk walk;

	louver_walk(b->kvm, b->root, LOUVER_ROOT_LEVEL, start, &walk);
	if (walk.tables[PG_LEVEL_4K] == LOUVER_NO_GFN ||
	    kvm_read_guest_page(b->kvm, walk.tables[PG_LEVEL_4K], entries, 0, PAGE_SIZE))
		return;

	for (int i = 0; i < PTRS_PER_PTE; i++) {
		u64 address = start + i * PAGE_SIZE;

		if ((entries[i] & _PAGE_USER) &&
		    louver_walk(b->kvm, b->root, LOUVER_ROOT_LEVEL, address, &walk) && walk.user)
			map_guest_page(b, address, &walk);
	}
}

static void map_user_pages(struct builder *b, void *buffer)
{
	/* The loop ends as the address wraps. */
	for (u64 start = FIXMAP; start; start += SZ_2M)
		map_user_pages_in(b, start, buffer);
}

void louver_unwatch_idt(struct louver_vcpu *lv)
{
	for (int i = 0; i < LOUVER_IDT_PAGES; i++) {
		louver_unwatch(lv->vm, lv->idt_frames[i]);
		lv->idt_frames[i] = LOUVER_NO_GFN;
	}
}

/* Watches the first @pages of the IDT, and no others. */
static void watch_idt(struct builder *b, unsigned int pages)
{
	gfn_t frames[LOUVER_IDT_PAGES];
	struct louver_walk walk;

	for (int i = 0; i < LOUVER_IDT_PAGES; i++) {
		u64 address = b->lv->layout.idt.base + i * PAGE_SIZE;
		bool mapped = i < pages &&
			      louver_walk(b->kvm, b->root, LOUVER_ROOT_LEVEL, address, &walk);

		frames[i] = mapped ? walk.gfn : LOUVER_NO_GFN;
		louver_watch(b->lv->vm, frames[i]);
	}
	louver_unwatch_idt(b->lv);
	memcpy(b->lv->idt_frames, frames, sizeof(frames));
}

/* A gate runs on the ring-0 stack with interrupts off, and knows what was pushed. */
static bool fits_gate(const struct louver_plan *plan, unsigned int vector, const gate_desc *real)
{
	return louver_may_gate(vector) && plan->handlers[vector] &&
	       plan->handlers[vector] == gate_offset(real) &&
	       real->bits.p && real->bits.type == GATE_INTERRUPT && !real->bits.ist &&
	       !(real->bits.dpl && louver_pushes_error_code(vector));
}

/* Keeps each entry's checks, but no address of the guest's. The ungated get an absent stack. */
static void redirect_idt(struct louver_vcpu *lv, gate_desc *idt, unsigned int vectors)
{
	const struct louver_plan *plan = &lv->gates->plan;

	for (unsigned int vector = 0; vector < vectors; vector++) {
		gate_desc *entry = &idt[vector];
		bool gated = fits_gate(plan, vector, entry);
		u64 target = plan->base + (gated ? vector * LOUVER_EVENT_GATE_SIZE : LOUVER_ABSENT);

		entry->offset_low = (u16)target;
		entry->offset_middle = (u16)(target >> 16);
		entry->offset_high = target >> 32;
		entry->bits.ist = gated ? 0 : TRAP_IST;
		lv->event_gates += gated;
	}
}

static void map_event_gates(struct builder *b, struct louver_range idt, struct louver_range tss,
			    gate_desc *buffer)
{
	u64 base = b->lv->gates->plan.base;
	struct x86_hw_tss copy = {
		.sp0 = base + LOUVER_SCRATCH + PAGE_SIZE,
		.ist[TRAP_IST - 1] = base + LOUVER_ABSENT + PAGE_SIZE,
		/* Past the limit: every port raises #GP, which exits. */
		.io_bitmap_base = U16_MAX,
	};

	watch_idt(b, pages_in(idt));
	if (!louver_read_virtual(b->kvm, b->root, idt.base, buffer, idt.size))
		return;
	redirect_idt(b->lv, buffer, idt.size / sizeof(*buffer));
	map_copy(b, idt, buffer);
	map_copy(b, tss, &copy);
	((struct louver_private *)b->lv->window.private)->tss = tss.base;
}

/* The copies need whole pages to themselves. */
static bool can_copy(const struct louver_layout *layout, struct louver_range idt,
		     struct louver_range tss)
{
	return idt.base >= LOUVER_UPPER_HALF && tss.base >= LOUVER_UPPER_HALF &&
	       layout->tss.size >= TSS_HEADER && layout->tss.size <= U16_MAX &&
	       !share_page(idt, tss) && !share_page(idt, layout->gdt) &&
	       !share_page(tss, layout->gdt);
}

static bool can_gate_syscall(const struct louver_vcpu *lv)
{
	const u64 masked = X86_EFLAGS_IF | X86_EFLAGS_TF;

	return lv->gates && lv->layout.lstar && lv->layout.lstar == lv->gates->plan.syscall &&
	       (lv->layout.syscall_mask & masked) == masked;
}

void louver_skeleton_build(struct louver_vcpu *lv)
{
	struct builder b = { lv, lv->vm->kvm, louver_current_root(lv->vcpu), LOUVER_SKELETON };
	const struct louver_layout *layout = &lv->layout;
	struct louver_range tss = { layout->tss.base, TSS_HEADER };
	struct louver_range idt = {
		layout->idt.base,
		min_t(u64, round_down(layout->idt.size, sizeof(gate_desc)), PAGE_SIZE),
	};
	void *buffer = kmalloc(PAGE_SIZE, LOUVER_GFP);

	louver_window_reset(&lv->window, lv->vm->window, lv->gates);
	lv->event_gates = 0;
	lv->syscall_gated = can_gate_syscall(lv);

	/* The pool is still full, so there is a directory. */
	if (lv->gates)
		*directory_entry(&b, lv->gates->plan.base) = lv->window.base | LOUVER_GATE_FLAGS;
	if (lv->gates && can_copy(layout, idt, tss))
		map_event_gates(&b, idt, tss, buffer);
	else
		watch_idt(&b, 0);

	map_absent(&b, idt);
	map_absent(&b, tss);
	if (!lv->syscall_gated)
		map_absent(&b, (struct louver_range){ layout->lstar, 1 });
	map_absent(&b, (struct louver_range){ layout->sysenter_eip, 1 });
	map_descriptors(&b, layout->gdt);
	map_descriptors(&b, layout->ldt);
	map_user_pages(&b, buffer);
	kfree(buffer);
}
