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

/* The size of a TSS with a whole I/O bitmap. */
#define MAX_TSS			(3ULL * PAGE_SIZE)
#define TRAP_IST		1	/* the IST stack of vectors without a gate */

/* Linux's fixmap, where vsyscall, vvar and pvclock pages are open to user mode. */
#define FIXMAP_SIZE		SZ_16M

/* The pool runs out before the skeleton's addresses do, since each page that is taken comes from it. */
static void *new_page(struct louver_vcpu *lv, gpa_t *gpa)
{
	*gpa = LOUVER_WINDOW + LOUVER_SKELETON + lv->window.pool_used * PAGE_SIZE;
	return louver_window_page(&lv->window, *gpa);
}

/* The table that @entry links, made if need be. */
static u64 *descend(struct louver_vcpu *lv, u64 *entry)
{
	gpa_t gpa;

	if (!entry)
		return NULL;
	if (!*entry) {
		if (!new_page(lv, &gpa))
			return NULL;
		*entry = gpa | LOUVER_TABLE_FLAGS;
	}
	return louver_window_page(&lv->window, *entry & LOUVER_ADDRESS_MASK);
}

static u64 *entry_in(u64 *table, u64 address, int level)
{
	return table ? &table[louver_index(address, level)] : NULL;
}

/* The last entry on the way to @address, or NULL if the pool has run out. */
static u64 *leaf_entry(struct louver_vcpu *lv, u64 address)
{
	u64 *table = lv->root_copy ?: louver_table_under_stand_in(lv, address);
	int level = lv->root_copy ? lv->layout.levels : lv->layout.levels - 2;

	for (; level > PG_LEVEL_4K; level--)
		table = descend(lv, entry_in(table, address, level));
	return entry_in(table, address, PG_LEVEL_4K);
}

/* Maps @address in a copied root without PAE, unless it is mapped already, or is out of such a table's reach. */
static void map_narrow_page(struct louver_vcpu *lv, u32 address, u64 leaf)
{
	u32 *link = (u32 *)lv->root_copy + louver_narrow_index(address, PT32_ROOT_LEVEL);
	u64 wide_link = *link;
	u32 *table = (u32 *)descend(lv, &wide_link);

	*link = wide_link;
	if (table && !table[louver_narrow_index(address, PG_LEVEL_4K)] && leaf < SZ_4G)
		table[louver_narrow_index(address, PG_LEVEL_4K)] = leaf;
}

/*
 * Maps @address and returns its entry, unless it is mapped already: the first mapping of a page
 * stands. The pool has room for all mappings unless the guest scatters its tables on purpose,
 * which harms only itself. Without PAE there is no entry to return.
 */
static u64 *map_page(struct louver_vcpu *lv, u64 address, u64 leaf)
{
	u64 *entry;

	if (lv->layout.levels <= PT32E_ROOT_LEVEL)
		address = (u32)address;
	if (address < lv->kernel_base)
		return NULL;
	leaf |= LOUVER_LEAF_FLAGS;
	if (lv->layout.levels == PT32_ROOT_LEVEL) {
		map_narrow_page(lv, address, leaf);
		return NULL;
	}
	entry = leaf_entry(lv, address);
	if (!entry || *entry)
		return NULL;
	/* Under CET, a read-only page that is dirty is a shadow stack, which a process can write. */
	*entry = (leaf & (_PAGE_USER | _PAGE_RW)) == _PAGE_USER ? leaf & ~_PAGE_DIRTY : leaf;
	return entry;
}

static void map_absent(struct louver_vcpu *lv, struct louver_range range)
{
	for (unsigned int i = 0; i < louver_pages_in(range); i++)
		map_page(lv, range.base + i * PAGE_SIZE, LOUVER_WINDOW + LOUVER_ABSENT);
}

/*
 * Where the user view has the gates' code.
 *
 * A 32-bit exit gate does not check the root, and must not get through on one whose kernel
 * directory is not the hidden one. So the user view has the code only where no table of the
 * guest's leads, not even a copy of the kernel view's directory. Its entries are not global, so
 * each load of CR3 makes the processor find it anew.
 */
static unsigned int code_offset(struct louver_vcpu *lv)
{
	return louver_has_32_bit_gates(lv) ? LOUVER_MOVED_CODE : 0;
}

/* Maps the gates page by page: the huge page that maps them for the kernel also holds the APIC. */
static void map_gates(struct louver_vcpu *lv)
{
	u64 address = lv->gates->address;

	for (unsigned int offset = 0; offset < LOUVER_LISTING; offset += PAGE_SIZE) {
		u64 *entry = map_page(lv, address + offset, (LOUVER_WINDOW + code_offset(lv) + offset) | _PAGE_RW);

		if (entry && louver_has_32_bit_gates(lv))
			*entry &= ~_PAGE_GLOBAL;
	}
	for (unsigned int offset = LOUVER_ABSENT; offset <= LOUVER_SCRATCH; offset += PAGE_SIZE)
		map_page(lv, address + offset, (LOUVER_WINDOW + offset) | _PAGE_RW);
}

/* Maps fresh pages at the addresses of @range, empty but for @data. */
static void map_copy(struct louver_vcpu *lv, struct louver_range range, const void *data)
{
	while (range.size) {
		size_t offset = offset_in_page(range.base);
		size_t piece = min_t(size_t, range.size, PAGE_SIZE - offset);
		gpa_t gpa;
		void *page = new_page(lv, &gpa);

		if (!page)
			return;
		memcpy(page + offset, data, piece);
		map_page(lv, range.base, gpa);
		data += piece;
		range.base += piece;
		range.size -= piece;
	}
}

static u64 *map_guest_page(struct louver_vcpu *lv, u64 address, const struct louver_walk *walk)
{
	return map_page(lv, address, gfn_to_gpa(walk->gfn) | (walk->writable ? _PAGE_RW : 0) |
				     (walk->user ? _PAGE_USER : 0) | (walk->executable ? 0 : _PAGE_NX));
}

/* Maps a GDT or an LDT. If @entries is given, it gets the entry of each page that was not mapped before. */
static void map_descriptors(struct louver_vcpu *lv, struct louver_range range, u64 **entries)
{
	struct louver_walk walk;

	for (unsigned int i = 0; i < min(louver_pages_in(range), LOUVER_MAX_DESCRIPTOR_PAGES); i++) {
		u64 address = range.base + i * PAGE_SIZE;
		u64 *entry = louver_walk_current(lv->vcpu, address, &walk) ? map_guest_page(lv, address, &walk) : NULL;

		if (entries)
			entries[i] = entry;
	}
}

/*
 * Walks @address as a process's root maps it, by the last entry that the tracker has seen in
 * those. The kernel may be on a root of its own, which keeps the fixmap's pages from user mode.
 */
static bool walk_as_process(struct louver_vcpu *lv, u64 address, struct louver_walk *walk)
{
	bool is_mapped;

	if (lv->layout.levels != PT64_ROOT_4LEVEL)
		return louver_walk_current(lv->vcpu, address, walk);
	is_mapped = louver_walk(lv->vm->kvm, louver_linked_table(lv->last_entry), PG_LEVEL_1G, address, walk);
	walk->writable &= !!(lv->last_entry & _PAGE_RW);
	walk->executable &= !(lv->last_entry & _PAGE_NX);
	return is_mapped;
}

static void map_user_pages_in(struct louver_vcpu *lv, u64 start, u64 *entries)
{
	struct louver_walk walk;

	walk_as_process(lv, start, &walk);
	if (!louver_read_frame(lv->vm->kvm, walk.tables[PG_LEVEL_4K], entries, 0, PAGE_SIZE))
		return;

	for (int i = 0; i < PTRS_PER_PTE; i++) {
		u64 address = start + i * PAGE_SIZE;
		u64 entry = walk.is_narrow ? louver_entry_at(entries, louver_narrow_index(address, PG_LEVEL_4K), true) :
					     entries[i];

		if ((entry & _PAGE_USER) && walk_as_process(lv, address, &walk) && walk.user)
			map_guest_page(lv, address, &walk);
	}
}

/* Maps the pages of the last 16 MiB that the guest opens to user mode. */
static void map_user_pages(struct louver_vcpu *lv, void *buffer)
{
	u64 end = lv->layout.levels <= PT32E_ROOT_LEVEL ? SZ_4G : 0;

	lv->last_entry = louver_last_entry(lv);
	for (u64 start = end - FIXMAP_SIZE; start != end; start += SZ_2M)
		map_user_pages_in(lv, start, buffer);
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
static void watch_idt(struct louver_vcpu *lv, unsigned int pages)
{
	gfn_t frames[LOUVER_IDT_PAGES];
	struct louver_walk walk;

	for (int i = 0; i < LOUVER_IDT_PAGES; i++) {
		u64 address = lv->layout.idt.base + i * PAGE_SIZE;
		bool mapped = i < pages &&
			      louver_walk_current(lv->vcpu, address, &walk);

		frames[i] = mapped ? walk.gfn : LOUVER_NO_GFN;
		louver_watch(lv->vm, frames[i]);
	}
	louver_unwatch_idt(lv);
	memcpy(lv->idt_frames, frames, sizeof(frames));
}

/*
 * Points a copy of the IDT at the gates. It keeps each entry's checks, but no address of the
 * guest's. The delivery of a vector without a gate must exit. So it gets an absent stack, or in
 * a 32-bit IDT is not present, and run/faults.c takes the #NP.
 */
static void redirect_idt(struct louver_vcpu *lv, void *idt, unsigned int size)
{
	unsigned int stride = louver_idt_stride(&lv->layout);

	for (unsigned int vector = 0; vector < size / stride; vector++) {
		bool gated = louver_fits_event_gate(lv->vcpu, &lv->gates->plan, &lv->layout, idt, vector);
		u64 target = gated ? louver_entry_gate(lv->gates, vector) : lv->gates->address + LOUVER_ABSENT;
		gate_desc *entry = idt + vector * stride;

		entry->offset_low = (u16)target;
		entry->offset_middle = (u16)(target >> 16);
		if (louver_has_32_bit_gates(lv)) {
			entry->bits.p = gated;
		} else {
			entry->offset_high = target >> 32;
			entry->bits.ist = gated ? 0 : TRAP_IST;
		}
		lv->event_gates += gated;
	}
}

static void map_event_gates(struct louver_vcpu *lv, u16 stack_segment, void *buffer)
{
	struct louver_range idt = louver_used_idt(&lv->layout), tss = louver_tss_header(&lv->layout);
	u64 base = lv->gates->address;
	struct x86_hw_tss copy = {
		/* A 32-bit TSS has ESP0 and SS0 here, and no use for the IST's place while it is current. */
		.sp0 = (base + LOUVER_SCRATCH + PAGE_SIZE) | (u64)stack_segment << 32,
		.ist[TRAP_IST - 1] = base + LOUVER_ABSENT + PAGE_SIZE,
		/* Past the limit: every port raises #GP, which exits. */
		.io_bitmap_base = U16_MAX,
	};

	watch_idt(lv, louver_pages_in(idt));
	if (!louver_read_virtual(lv->vcpu, idt.base, buffer, idt.size))
		return;
	redirect_idt(lv, buffer, idt.size);
	map_copy(lv, idt, buffer);
	map_copy(lv, tss, &copy);
	((struct louver_private *)lv->window.private)->tss = tss.base;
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
	u16 stack_segment;
	gpa_t gpa;

	lockdep_assert_held(&lv->vm->lock);
	louver_window_reset(lv, lv->gates ? lv->gates->code : NULL, code_offset(lv));
	memset(lv->ldt_entries, 0, sizeof(lv->ldt_entries));
	/* A copy of the root takes the first page, where louver_user_root() expects it. */
	lv->root_copy = lv->roots[0]->copied ? new_page(lv, &gpa) : NULL;
	lv->event_gates = 0;
	lv->syscall_gated = plan && louver_fits_syscall_gate(plan, layout);
	lv->sysenter_gated = plan && louver_fits_sysenter_gate(plan, layout);

	if (plan)
		map_gates(lv);
	if (plan && !lv->serves_vm86 && louver_fits_event_gates(lv->vcpu, plan, layout, &stack_segment))
		map_event_gates(lv, stack_segment, buffer);
	else
		watch_idt(lv, 0);

	/*
	 * The delivery of an event needs both the IDT and the TSS. So it still exits if the
	 * GDT's pages show one of them, but they must not show both.
	 */
	if (!louver_share_page(layout->gdt, idt) || !louver_share_page(layout->gdt, tss))
		map_descriptors(lv, layout->gdt, NULL);
	map_absent(lv, idt);
	map_absent(lv, tss);
	if (!lv->syscall_gated && layout->levels > PT32E_ROOT_LEVEL)
		map_absent(lv, (struct louver_range){ layout->lstar, 1 });
	if (!lv->sysenter_gated)
		map_absent(lv, (struct louver_range){ layout->sysenter_eip, 1 });
	map_descriptors(lv, layout->ldt, lv->ldt_entries);
	map_absent(lv, (struct louver_range){ tss.base, min(layout->tss.size, MAX_TSS) });
	map_user_pages(lv, buffer);
	kfree(buffer);
}

/*
 * Maps the vCPU's new @ldt in place of the last, which must not stay, since its frames may be
 * freed. Returns false if the skeleton must be built anew instead.
 */
bool louver_skeleton_change_ldt(struct louver_vcpu *lv, struct louver_range ldt)
{
	const unsigned int most_tables = 2 * (PT64_ROOT_MAX_LEVEL - 1);

	lockdep_assert_held(&lv->vm->lock);
	if (lv->layout.levels == PT32_ROOT_LEVEL || !louver_has_directories(lv->vm) ||
	    lv->window.pool_used + most_tables > LOUVER_POOL_PAGES)
		return false;
	for (unsigned int i = 0; i < min(louver_pages_in(lv->layout.ldt), LOUVER_MAX_DESCRIPTOR_PAGES); i++) {
		if (!lv->ldt_entries[i])
			continue;
		*lv->ldt_entries[i] = 0;
		lv->ldt_entries[i] = NULL;
		kvm_mmu_invlpg(lv->vcpu, lv->layout.ldt.base + i * PAGE_SIZE);
	}
	lv->layout.ldt = ldt;
	map_descriptors(lv, ldt, lv->ldt_entries);
	return true;
}
