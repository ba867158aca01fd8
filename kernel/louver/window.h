/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The window is one GiB of guest-physical addresses beyond the guest's memory,
 * in which each vCPU sees pages of its own. Offsets into it:
 *
 *	202 MiB		the gates' region, which the guest maps as one huge page
 *	204 MiB		the skeleton: page tables, IDT and TSS of the user view
 *	256 MiB		a page directory for each GiB of the guest's kernel half
 *
 * A device that the guest puts into this GiB is noticed only by an access that exits.
 * So as little as possible is readable, and nothing near either end, where devices go.
 */
#ifndef LOUVER_WINDOW_H
#define LOUVER_WINDOW_H

#include <linux/sizes.h>

#define LOUVER_WINDOW_SIZE	SZ_1G

#define LOUVER_GATES		(202 * SZ_1M)
#define LOUVER_SKELETON		(LOUVER_GATES + SZ_2M)
#define LOUVER_DIRECTORIES	SZ_256M
#define LOUVER_DIRECTORIES_SIZE	SZ_512M

/* Offsets into the gates' region. It starts with their code, which is execute-only. */
#define LOUVER_CODE_PAGES	10
#define LOUVER_OPERANDS		(LOUVER_CODE_PAGES * PAGE_SIZE)
/* Never mapped. The scratch page follows, so that a stack can run off it. */
#define LOUVER_ABSENT		(16 * PAGE_SIZE)
#define LOUVER_SCRATCH		(17 * PAGE_SIZE)
#define LOUVER_PRIVATE		(18 * PAGE_SIZE)

/* Our page tables are read-only in the EPT, so no flag may be left to set. */
#define LOUVER_TABLE_FLAGS	(_PAGE_PRESENT | _PAGE_RW | _PAGE_USER | _PAGE_ACCESSED)
/* They are the same under every root, and a change to one flushes the whole view. */
#define LOUVER_LEAF_FLAGS	(_PAGE_PRESENT | _PAGE_ACCESSED | _PAGE_DIRTY | _PAGE_GLOBAL)
#define LOUVER_GATE_FLAGS	(LOUVER_LEAF_FLAGS | _PAGE_RW | _PAGE_PSE)

#define LOUVER_POOL_PAGES	40

struct louver_gates;
struct louver_vcpu;

/* A view's EPT from the root down to the window. Elsewhere it shares KVM's tables. */
struct louver_tree {
	u64 *tables[PT64_ROOT_MAX_LEVEL + 1];	/* by level */
};

struct louver_window {
	gpa_t base;
	struct louver_tree trees[LOUVER_VIEWS];
	u64 *eptp_list;
	void *scratch, *private;
	/* Pages for the skeleton, taken in order and all returned at once. */
	void *pool[LOUVER_POOL_PAGES];
	unsigned int pool_used;
	/* The trees must be copied from KVM's again, and the TLB flushed. */
	bool stale;
	/* The guest's kernel has read the gates where they are mapped, as a dump does. */
	bool shows_code;
};

static inline unsigned long louver_directory_offset(int slot, int index)
{
	return LOUVER_DIRECTORIES + (slot * PTRS_PER_PTE + index) * PAGE_SIZE;
}

static inline bool louver_in_window(const struct louver_window *window, gpa_t gpa)
{
	return gpa - window->base < LOUVER_WINDOW_SIZE;
}

int louver_window_init(void);
void louver_window_exit(void);
bool louver_is_zero_page(hpa_t hpa);
void louver_window_alloc(struct louver_window *window);
void louver_window_free(struct louver_window *window);
void louver_window_reset(struct louver_window *window, gpa_t base,
			 const struct louver_gates *gates);
void *louver_window_page(struct louver_window *window, unsigned long offset);
bool louver_window_link_directory(struct louver_window *window, gpa_t gpa);
void louver_window_mirror(struct louver_vcpu *lv);
void louver_window_note_fault(struct louver_vcpu *lv, enum louver_view view, gpa_t gpa);
hpa_t louver_translate(u64 eptp, gpa_t gpa);

#endif
