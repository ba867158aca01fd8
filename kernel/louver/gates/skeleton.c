// SPDX-License-Identifier: GPL-2.0-only
/*
 * Builds a vCPU's skeleton: the page tables of the kernel half as it sees them in the user
 * view, the EPT of user mode. They map only what the processor needs in order to leave user
 * mode, and the few pages that the kernel opens to processes. They lie in the window, the
 * guest-physical range that is each vCPU's own.
 *
 * An entry to the kernel either has a gate, a stub that switches to the kernel's EPT, or is
 * mapped to an absent frame, so that using it exits. For gates, the IDT and TSS are replaced by
 * copies that lead to them. The GDT and LDT are the guest's own, since they change all the
 * time.
 */
#include "gates.h"

#define MAX_DESCRIPTOR_PAGES	17
/* The size of a TSS with a whole I/O bitmap. */
#define MAX_TSS			(3ULL * PAGE_SIZE)
#define TRAP_IST		1	/* the IST stack of vectors without a gate */

/* Linux's fixmap, where vsyscall, vvar and pvclock pages are open to user mode. */
#define FIXMAP_SIZE		SZ_16M

struct builder {
	struct louver_vcpu *lv;
	/* The next free page of the skeleton. */
	gpa_t next;
};

static void *new_page(struct builder *b, gpa_t *gpa)
{
	void *page = louver_window_page(&b->lv->window, b->next);

	/* The pool must run out before the skeleton's addresses do. */
	BUILD_BUG_ON(LOUVER_SKELETON + LOUVER_POOL_PAGES * PAGE_SIZE >= LOUVER_DIRECTORIES);

	*gpa = b->next;
	if (page)
		b->next += PAGE_SIZE;
	return page;
}

/* The table that @entry links, made if need be. */
static u64 *descend(struct builder *b, u64 *entry)
{
	gpa_t gpa;

	if (!entry)
		return NULL;
	if (!*entry) {
		if (!new_page(b, &gpa))
			return NULL;
		*entry = gpa | LOUVER_TABLE_FLAGS;
	}
	return louver_window_page(&b->lv->window, *entry & LOUVER_ADDRESS_MASK);
}

static u64 *entry_in(u64 *table, u64 address, int level)
{
	return table ? &table[louver_index(address, level)] : NULL;
}

static u64 *directory_entry(struct builder *b, u64 address)
{
	u64 *table = b->lv->root_copy;

	if (table) {
		for (int level = b->lv->layout.levels; level > PG_LEVEL_2M; level--)
			table = descend(b, entry_in(table, address, level));
	} else {
		table = louver_window_page(&b->lv->window, louver_directory_for(b->lv->vm, address));
	}
	return entry_in(table, address, PG_LEVEL_2M);
}

/*
 * Maps @address, unless it is mapped already: the first mapping of a page stands. The pool has
 * room for all mappings unless the guest scatters its tables on purpose, which harms only
 * itself.
 */
static void map_page(struct builder *b, u64 address, u64 leaf)
{
	u64 *entry;

	if (address < b->lv->kernel_base)
		return;
	entry = entry_in(descend(b, directory_entry(b, address)), address, PG_LEVEL_4K);
	if (!entry || *entry)
		return;
	leaf |= LOUVER_LEAF_FLAGS;
	/* Under CET, a read-only page that is dirty is a shadow stack, which a process can write. */
	*entry = (leaf & (_PAGE_USER | _PAGE_RW)) == _PAGE_USER ? leaf & ~_PAGE_DIRTY : leaf;
}

static void map_absent(struct builder *b, struct louver_range range)
{
	for (unsigned int i = 0; i < louver_pages_in(range); i++)
		map_page(b, range.base + i * PAGE_SIZE, LOUVER_WINDOW + LOUVER_ABSENT);
}

/* Maps the gates page by page: the huge page that maps them for the kernel also holds the APIC. */
static void map_gates(struct builder *b)
{
	for (unsigned long offset = 0; offset <= LOUVER_SCRATCH; offset += PAGE_SIZE)
		map_page(b, b->lv->gates->address + offset, (LOUVER_WINDOW + offset) | _PAGE_RW);
}

/* Maps fresh pages at the addresses of @range, empty but for @data. */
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

	for (unsigned int i = 0; i < min(louver_pages_in(range), MAX_DESCRIPTOR_PAGES); i++) {
		u64 address = range.base + i * PAGE_SIZE;

		if (louver_walk_current(b->lv->vcpu, address, &walk))
			map_guest_page(b, address, &walk);
	}
}

/*
 * Walks @address as a process's root maps it, by Linux's reference root if that is trusted. The
 * kernel may be on a root of its own, which keeps the fixmap's pages from user mode.
 */
static bool walk_as_process(struct louver_vcpu *lv, u64 address, struct louver_walk *walk)
{
	struct louver_vm *vm = lv->vm;

	if (vm->trusted && lv->layout.levels == PT64_ROOT_4LEVEL)
		return louver_walk(vm->kvm, vm->reference.gfn, PT64_ROOT_4LEVEL, address, walk);
	return louver_walk_current(lv->vcpu, address, walk);
}

static void map_user_pages_in(struct builder *b, u64 start, u64 *entries)
{
	struct louver_walk walk;

	walk_as_process(b->lv, start, &walk);
	if (!louver_read_frame(b->lv->vm->kvm, walk.tables[PG_LEVEL_4K], entries, 0, PAGE_SIZE))
		return;

	for (int i = 0; i < PTRS_PER_PTE; i++) {
		u64 address = start + i * PAGE_SIZE;

		if ((entries[i] & _PAGE_USER) && walk_as_process(b->lv, address, &walk) && walk.user)
			map_guest_page(b, address, &walk);
	}
}

/* Maps the pages of the last 16 MiB that the guest opens to user mode. */
static void map_user_pages(struct builder *b, void *buffer)
{
	u64 end = b->lv->layout.levels == PT32E_ROOT_LEVEL ? SZ_4G : 0;

	b->lv->last_entry = louver_last_entry(b->lv);
	for (u64 start = end - FIXMAP_SIZE; start != end; start += SZ_2M)
		map_user_pages_in(b, start, buffer);
}

/* Ends the write protection of the IDT that the vCPU's skeleton was copied from. */
void louver_unwatch_idt(struct louver_vcpu *lv)
{
	lockdep_assert_held(&lv->vm->lock);
	for (int i = 0; i < LOUVER_IDT_PAGES; i++) {
		louver_unwatch(lv->vm, lv->idt_frames[i]);
		lv->idt_frames[i] = LOUVER_NO_GFN;
	}
}

/* Watches the first @pages of the IDT for writes, and no others. */
static void watch_idt(struct builder *b, unsigned int pages)
{
	gfn_t frames[LOUVER_IDT_PAGES];
	struct louver_walk walk;

	for (int i = 0; i < LOUVER_IDT_PAGES; i++) {
		u64 address = b->lv->layout.idt.base + i * PAGE_SIZE;
		bool mapped = i < pages &&
			      louver_walk_current(b->lv->vcpu, address, &walk);

		frames[i] = mapped ? walk.gfn : LOUVER_NO_GFN;
		louver_watch(b->lv->vm, frames[i]);
	}
	louver_unwatch_idt(b->lv);
	memcpy(b->lv->idt_frames, frames, sizeof(frames));
}

/*
 * Points a copy of the IDT at the gates. It keeps each entry's checks, but no address of the
 * guest's. A vector without a gate gets an absent stack, so that its delivery exits.
 */
static void redirect_idt(struct louver_vcpu *lv, gate_desc *idt, unsigned int vectors)
{
	const struct louver_plan *plan = &lv->gates->plan;

	for (unsigned int vector = 0; vector < vectors; vector++) {
		gate_desc *entry = &idt[vector];
		bool gated = louver_fits_event_gate(plan, vector, entry);
		u64 target = gated ? louver_entry_gate(lv->gates, vector) : lv->gates->address + LOUVER_ABSENT;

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
	u64 base = b->lv->gates->address;
	struct x86_hw_tss copy = {
		.sp0 = base + LOUVER_SCRATCH + PAGE_SIZE,
		.ist[TRAP_IST - 1] = base + LOUVER_ABSENT + PAGE_SIZE,
		/* Past the limit: every port raises #GP, which exits. */
		.io_bitmap_base = U16_MAX,
	};

	watch_idt(b, louver_pages_in(idt));
	if (!louver_read_virtual(b->lv->vcpu, idt.base, buffer, idt.size))
		return;
	redirect_idt(b->lv, buffer, idt.size / sizeof(*buffer));
	map_copy(b, idt, buffer);
	map_copy(b, tss, &copy);
	((struct louver_private *)b->lv->window.private)->tss = tss.base;
}

/*
 * Builds the vCPU's window anew, from lv->layout and lv->gates. The order matters, since the
 * first mapping of a page stands.
 */
void louver_skeleton_build(struct louver_vcpu *lv)
{
	const struct louver_plan *plan = lv->gates ? &lv->gates->plan : NULL;
	const struct louver_layout *layout = &lv->layout;
	struct louver_range idt = louver_used_idt(layout), tss = louver_tss_header(layout);
	void *buffer = kmalloc(PAGE_SIZE, LOUVER_GFP);
	struct builder b = { lv, LOUVER_WINDOW + LOUVER_SKELETON };
	gpa_t gpa;

	lockdep_assert_held(&lv->vm->lock);
	louver_window_reset(&lv->window, lv->gates ? lv->gates->code : NULL);
	/* A copy of the root takes the first page, where louver_user_root() expects it. */
	lv->root_copy = lv->roots[0]->copied ? new_page(&b, &gpa) : NULL;
	lv->event_gates = 0;
	lv->syscall_gated = plan && louver_fits_syscall_gate(plan, layout);
	lv->sysenter_gated = plan && louver_fits_sysenter_gate(plan, layout);

	if (plan)
		map_gates(&b);
	if (plan && louver_fits_event_gates(layout))
		map_event_gates(&b, idt, tss, buffer);
	else
		watch_idt(&b, 0);

	/*
	 * The delivery of an event needs both the IDT and the TSS. So it still exits if the
	 * GDT's pages show one of them, but they must not show both.
	 */
	if (!louver_share_page(layout->gdt, idt) || !louver_share_page(layout->gdt, tss))
		map_descriptors(&b, layout->gdt);
	map_absent(&b, idt);
	map_absent(&b, tss);
	if (!lv->syscall_gated && layout->levels != PT32E_ROOT_LEVEL)
		map_absent(&b, (struct louver_range){ layout->lstar, 1 });
	if (!lv->sysenter_gated)
		map_absent(&b, (struct louver_range){ layout->sysenter_eip, 1 });
	map_descriptors(&b, layout->ldt);
	map_absent(&b, (struct louver_range){ tss.base, min(layout->tss.size, MAX_TSS) });
	map_user_pages(&b, buffer);
	kfree(buffer);
}
