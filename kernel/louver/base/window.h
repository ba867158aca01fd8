/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The window is a range of guest-physical addresses in which each vCPU sees pages of its own.
 * It holds the gates, which switch between the two EPTs (the views), and the skeleton: the page
 * tables that map what the processor needs to leave user mode.
 *
 * The window is the part of the interrupt address range that follows the local APIC's page. A
 * PC keeps that for MSIs, so no DIMM or BAR can take it. Anywhere else a BAR could come unseen,
 * since an emulated one has no memslot.
 */
#ifndef LOUVER_WINDOW_H
#define LOUVER_WINDOW_H

#include <asm/apicdef.h>
#include <linux/sizes.h>

#include "../uapi.h"

static_assert((LOUVER_WINDOW - APIC_DEFAULT_PHYS_BASE) == PAGE_SIZE);

#define LOUVER_WINDOW_SIZE	(SZ_1M - PAGE_SIZE)

/* Offsets into the window. It starts with the gates' code, which is execute-only. */
#define LOUVER_OPERANDS		(LOUVER_CODE_PAGES * PAGE_SIZE)	/* a read-only page for VERW */
/* The roots that an exit gate accepts, in the kernel view alone; see memory/listing.c. */
#define LOUVER_LISTING		(LOUVER_OPERANDS + PAGE_SIZE)
#define LOUVER_LISTING_PAGES	4
/* Never mapped, so any access exits. The scratch page follows, so that a stack can run off it. */
#define LOUVER_ABSENT		(16 * PAGE_SIZE)
#define LOUVER_SCRATCH		(17 * PAGE_SIZE)	/* struct louver_scratch */
#define LOUVER_PRIVATE		(18 * PAGE_SIZE)	/* struct louver_private */
/* Where the user view has the code and operands of 32-bit gates; see gates/skeleton.c. */
#define LOUVER_MOVED_CODE	(19 * PAGE_SIZE)
/* The page tables, IDT and TSS of the user view. */
#define LOUVER_SKELETON		(LOUVER_MOVED_CODE + LOUVER_LISTING)
/* The user view's stand-in tables, and the tables that they link; see memory/standins.c. */
#define LOUVER_DIRECTORIES	(LOUVER_SKELETON + (LOUVER_POOL_PAGES + 1) * PAGE_SIZE)

static_assert(LOUVER_LISTING + LOUVER_LISTING_PAGES * PAGE_SIZE <= LOUVER_ABSENT);

/*
 * The skeleton's tables are read-only in the EPT, so the processor must find no flag left to
 * set.
 */
#define LOUVER_TABLE_FLAGS	(_PAGE_PRESENT | _PAGE_RW | _PAGE_USER | _PAGE_ACCESSED)
/* Leaves are global: they are the same under every root, and a change flushes the whole view. */
#define LOUVER_LEAF_FLAGS	(_PAGE_PRESENT | _PAGE_ACCESSED | _PAGE_DIRTY | _PAGE_GLOBAL)

#define LOUVER_POOL_PAGES	40

/* A view's EPT from the root down to the window. Every other entry is a copy of KVM's. */
struct louver_tree {
	u64 *tables[PT64_ROOT_MAX_LEVEL + 1];	/* by level */
};

/* The most roots for which a vCPU has views at once; see memory/rootviews.c. */
#define LOUVER_ROOT_VIEWS	256

/* An entry of the listing, as exit gates read it. */
struct louver_listed {
	u64 root;		/* its frame, or LOUVER_NO_GFN */
	u64 view;		/* the index that VMFUNC takes for it */
};

/* The user view as one root has it. Here the tree leads down to that root. */
struct louver_root_view {
	gfn_t root;
	struct louver_tree tree;
};

struct louver_root_views {
	/* The first count are in use. The rest keep their pages, or have never had any. */
	struct louver_root_view *views[LOUVER_ROOT_VIEWS];
	unsigned int count;
	struct louver_listed *listing[LOUVER_LISTING_PAGES];
	/* The last root that was found fit for a view, and a reference to its shadow; or NULL. */
	gfn_t offered_root;
	struct page *offered_shadow;
	unsigned long generation;	/* the vm->shadow_generation that all this rests on */
};

struct louver_window {
	struct louver_tree trees[LOUVER_VIEWS];
	u64 *eptp_list;		/* VMFUNC's list of EPT pointers: by view, and then the root views */
	struct louver_root_views roots;
	void *scratch, *private;
	/* Pages for the skeleton, taken in order and all returned at once. */
	void *pool[LOUVER_POOL_PAGES];
	unsigned int pool_used;
	/* The trees must be copied from KVM's again, and the TLB flushed. */
	bool stale;
	/* If has_missed, the entries for this one address must be copied again. */
	bool has_missed;
	gpa_t missed;
	/*
	 * The guest's kernel has read the gates' code, as a dump does, so its view lets it be
	 * read.
	 */
	bool shows_code;
};

static inline bool louver_in_window(gpa_t gpa)
{
	return gpa - LOUVER_WINDOW < LOUVER_WINDOW_SIZE;
}

#endif
