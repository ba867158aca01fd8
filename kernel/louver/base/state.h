/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The state of a protected VM and of its vCPUs, which all layers share.
 *
 * A view is one of the VM's two EPTs. The user view hides the guest's kernel, by showing a
 * nearly empty stand-in for each table that a root (a top-level page table) links in its kernel
 * half. The stand-ins lead to the vCPU's skeleton: page tables that map only what the processor
 * needs to leave user mode. Or each root has a variant of the user view, which shows a shadow
 * for it that links the stand-ins directly. The skeleton lies in the window, a range of
 * guest-physical addresses that is each vCPU's own. Gates are stubs that change view without a
 * VM exit. A watched frame is write-protected, since something was derived from it. A granted
 * frame is executable in the kernel view.
 *
 * Lock order: vm->control, vcpu->mutex or kvm->slots_lock, SRCU, vm->lock, kvm->mmu_lock.
 * docs/vm/locking.md has the rules.
 */
#ifndef LOUVER_STATE_H
#define LOUVER_STATE_H

#include <linux/semaphore.h>

#include "../kvm/kvm.h"
#include "window.h"

/*
 * For the small allocations that isolation rests on. They cannot fail: each kind is bounded,
 * and the alternative to waiting for memory would be to let user mode see the kernel.
 */
#define LOUVER_GFP		(GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOFAIL)

#define LOUVER_NO_GFN		((gfn_t)-2)
#define LOUVER_MISREAD		U64_MAX	/* in vm->slots_read: a read of guest RAM failed */
#define LOUVER_KERNEL_SLOTS	(PTRS_PER_PTE / 2)	/* entries in a root's kernel half */
#define LOUVER_UPPER_HALF	0xffff800000000000UL
#define LOUVER_ADDRESS_MASK	GENMASK_ULL(51, PAGE_SHIFT)
#define LOUVER_PDPTES		4
#define LOUVER_PAE_SLOT		LOUVER_KERNEL_SLOTS	/* of the stand-in for a PAE kernel's directory */
#define LOUVER_GIBS		4096
#define LOUVER_TARGETS		4	/* the most roots that a vCPU tracks */
/* More frames than one instruction, or one batch of the emulator's repeats, can write. */
#define LOUVER_MAX_WRITTEN	8
#define LOUVER_MAX_DESCRIPTOR_PAGES 17	/* of a GDT or an LDT */

/* The rights that a vCPU can borrow to a frame while it is single-stepped; see writes/loan.c. */
#define LOUVER_LEND_FETCH	BIT(0)
#define LOUVER_LEND_WRITE	BIT(1)
#define LOUVER_LEND_READ	BIT(2)

/* What the fault path needs to know to map a frame. struct louver_frame explains the fields. */
struct louver_treatment {
	bool watched;
	u8 lent;
	struct page *shadow, *stand_in, *table_overlay, *text_overlay;
};

/* A guest frame that some view does not map as it would ordinary memory; see memory/frames.c. */
struct louver_frame {
	gfn_t gfn;

	/* The reasons to treat the frame specially. Under vm->lock. */
	unsigned int watches;
	unsigned int links;		/* from the kernel halves of tracked roots */
	unsigned int hides;		/* those links whose root user mode runs on uncopied */
	u8 lent;			/* LOUVER_LEND_* rights */
	struct page *stand_in;		/* what the user view shows while hides is not zero */
	struct louver_known_root *known;	/* if it is one; that watches it */
	struct page *table_overlay;	/* a copy of a page directory that also maps the gates */
	struct page *text_overlay;	/* a copy of kernel text with jumps to the gates */
	struct hlist_head grants;	/* those that have it as their top table, and so watch it */

	/* What follows from the reasons. Written under both vm->lock and mmu_lock. */
	struct louver_treatment treatment;
};

/* A root table of the guest whose kernel half we follow. */
struct louver_root {
	gfn_t gfn;
	unsigned int levels;
	/* User mode gets a copy of the root, so its tables need no hiding. */
	bool copied;
	bool is_known;			/* it lies in a struct louver_known_root, and so counts as copied */
	/* Its last entry, under which lie any kernel pages open to user mode; or zero if that is closed. */
	u64 last_entry;
	/* What the guest last loaded into CR3 for it, or zero. */
	u64 operand;
	/* What each kernel-half entry links, or LOUVER_NO_GFN. */
	gfn_t tables[LOUVER_KERNEL_SLOTS];
};

/* A root that stays tracked while no vCPU is on it; see tracking/known.c. */
struct louver_known_root {
	struct list_head link;		/* in vm->known, oldest first */
	/* What its own view shows in its place, or NULL if only the kernel has run on it. */
	struct page *shadow;
	struct louver_root root;
};

/* The first bytes of a kernel's system-call entries, which show whether it has KPTI. */
struct louver_entry_code {
	bool is_known;
	u8 bytes[96];
};

struct louver_fingerprint {
	struct louver_entry_code syscall, sysenter;
};

struct louver_job;

struct louver_vm {
	struct kvm *kvm;

	/*
	 * Held for each ioctl, which a worker may finish. Guards job. Protection goes off only
	 * under it.
	 */
	struct semaphore control;
	struct louver_job *job;
	struct kvm_vcpu *job_vcpu;	/* whom the job is for, until it is taken; see remote.c */
	/* The count and end of LOUVER_HOLD's holds. Written under wakeup.lock. */
	unsigned int holds;
	unsigned long held_until;
	/* vCPUs wait here for jobs and for the end of a hold. Attendants (attend.c) poll on it. */
	wait_queue_head_t wakeup;
	atomic_t attendants;

	/* Guards everything below, the vCPUs' shared fields, and their anchors' lv. */
	struct mutex lock;
	bool protected;
	bool standing_by;		/* protection is off while this kernel, with KPTI, runs */
	struct louver_fingerprint fingerprint;	/* of the kernel that standby is for */
	u32 kernel_changes;		/* counts the signs of another kernel */
	u32 mitigations;		/* LOUVER_MITIGATE_* */
	u32 forced;			/* LOUVER_FORCE_*, with or without protection; see run/forcing.c */
	bool sets_forced;		/* this kernel does itself; a vCPU sets this without the lock */

	/* See attend.c. Waiting vCPUs and polling attendants read these without the lock. */
	bool required;
	u8 held;			/* LOUVER_HELD_*, or 0 */
	bool ran_process;		/* in this kernel, on any vCPU */
	bool first_process_waits;	/* for the attendant's answer */
	u32 calls, answered;
	unsigned long answer_due;

	/* The one vCPU that may run while frames are lent, or NULL; see writes/loan.c. */
	struct kvm_vcpu *borrower;
	unsigned long loan_due;		/* in jiffies: when another vCPU may end the loan */
	unsigned int lent_count;
	gfn_t lent[LOUVER_MAX_WRITTEN];

	/* Changes whenever the vCPUs must rebuild their windows. */
	unsigned long generation;
	bool has_room;			/* no memslot lies on the window */
	/*
	 * The generation of the memslots that all below was read from. Anyone may set it to
	 * LOUVER_MISREAD, without the lock, to have everything read again.
	 */
	u64 slots_read;

	/*
	 * The struct louver_frames by gfn, and the granted frames by huge page
	 * (memory/granted.c). Both may also be read under mmu_lock.
	 */
	struct xarray frames;
	struct xarray granted;
	/*
	 * The GiBs that have held either, modulo the size. They keep to smaller pages from then on, since
	 * each change back would drop all that is mapped there. Under mmu_lock.
	 */
	DECLARE_BITMAP(split_gibs, LOUVER_GIBS);

	u32 tracker;			/* a LOUVER_TRACK_*; see tracking/trackers.c */
	struct louver_root reference;	/* the root that Linux copies each kernel half from */
	/* The reference stands for every root, so loads of CR3 need not exit. */
	bool trusted;
	/* A root of this kernel has had a table that the reference lacked. */
	bool disproved;
	bool confirmed;			/* user mode has run on a root that the reference covers */
	unsigned long next_search;	/* for the reference, in jiffies */
	struct list_head known;
	unsigned int known_count;
	/* Changes whenever the vCPUs must drop their root views. */
	unsigned long shadow_generation;
	u64 last_entry;			/* of each root that has a view */
	unsigned int last_entry_changes;
	/* By slot of the kernel half. They link the window's directories; see memory/standins.c. */
	struct page *stand_ins[LOUVER_PAE_SLOT + 1];
	u64 stand_in_links[LOUVER_KERNEL_SLOTS];	/* the kernel half of each shadow */
	unsigned int directories, hidden_tables, linked_tables;

	/* Which frames the kernel view may run; see tracking/execute.c. */
	struct list_head grants;
	unsigned int grant_count, granted_frames;
	/* Frames of read-only text that have been written, or run by a process. */
	struct xarray suspects;
	unsigned int suspect_count;

	struct louver_placement *placement;	/* the gates in force, or NULL; see gates/gates.c */
	/* Gates that had to go, and when to try their plan again. */
	struct louver_gates *dormant;
	unsigned long next_revival;
	unsigned int text_readers;	/* vCPUs for which patched text is shown unpatched */

	/* A ring, its count, and the time of the last change of state; see history.c. */
	struct louver_event events[LOUVER_MAX_EVENTS];
	u64 event_count, since;

	atomic64_t exits[LOUVER_EXIT_CAUSES];
};

/* Where the guest has told the processor to enter its kernel. */
struct louver_layout {
	struct louver_range idt, gdt, ldt, tss;
	u64 lstar, syscall_mask, sysenter_eip;
	u32 levels, has_cet;
};

#define LOUVER_IDT_PAGES 2

/*
 * A step: the processor runs instructions one at a time, with an exit after each. See
 * writes/step.c.
 */
struct louver_step {
	unsigned int left;		/* instructions; zero while there is no step */
	int cause;			/* a LOUVER_EXIT_* */
	bool user;			/* it began at CPL 3 */
	/* What is lifted: exits on descriptor-table instructions, and MBEC. */
	bool reaches_descriptors, runs_user_pages;
	/* The step ends once RIP differs from this in a bit of the mask. */
	unsigned long rip, rip_mask;
};

/*
 * The sentry makes each entry to user mode exit, on a vCPU without views. These are the guest's
 * own values of what it replaces for one run; see run/sentry.c.
 */
struct louver_sentry {
	bool is_posted, hides_sysret, blocks_nmis, had_nmi_window;
	u32 gdt_limit, ldt_limit, ldt_rights, sysenter_cs, exceptions;
	struct louver_switch_controls switches;
	u64 ldt_base, efer;
};

/* A vCPU of a protected VM. It has this even while it has no views. */
struct louver_vcpu {
	struct kvm_vcpu *vcpu;
	struct louver_vm *vm;

	/* Shared: under vm->lock. */
	struct louver_root *roots[LOUVER_TARGETS];	/* the current one first */
	bool must_follow;		/* one of them has been loaded or written */
	unsigned int own_grants;	/* grants that last only while it keeps its root */
	/* Watched while the skeleton has a copy of the IDT. */
	gfn_t idt_frames[LOUVER_IDT_PAGES];
	/* The root in CR3. The vCPU writes this before it counts as stopped. */
	gfn_t running_root;

	/* The rest is under vcpu->mutex. */
	bool in_kernel;			/* runs a kernel that views can isolate */
	bool active;			/* the VMCS has our controls */
	u32 kernel;			/* the vm->kernel_changes that the next two belong to */
	bool ran_user;			/* has run a process of this kernel */
	unsigned int boot_updates;	/* times that louver_prepare() took the lock before that */
	unsigned int misreads;		/* entries called off by a failed read, since the last */
	bool must_rebuild;		/* the skeleton, before the next entry */
	bool in_guest;			/* between an entry and its exit's handler */
	unsigned long generation;	/* the vm->generation that the window was built for */
	struct louver_layout layout;
	u64 kernel_base;		/* the lowest virtual address that is hidden */
	struct louver_window window;
	u64 last_entry;			/* of the root that the skeleton's user pages came from */
	u64 *ldt_entries[LOUVER_MAX_DESCRIPTOR_PAGES];	/* the skeleton's, by page of the LDT; or NULL */
	/*
	 * Watched or otherwise special frames that KVM has written for the guest, and that are
	 * yet to be read again. The count goes one past those that fit.
	 */
	unsigned int written_count;
	gfn_t written[LOUVER_MAX_WRITTEN];
	struct louver_step step;
	struct louver_sentry sentry;

	/* The root followed; INVALID_GPA if the reference is enough. */
	u64 followed_cr3;
	u64 cr3_operand;		/* of the last MOV to CR3 that exited */
	unsigned int targets;		/* the VMCS's CR3-target count */
	gfn_t checked_root;		/* the last that was compared with the reference */
	bool is_inspected;		/* an ioctl wants the user view, whatever the CPL */

	/* The top of the skeleton if user mode runs on a copy of the root, or NULL. */
	u64 *root_copy;
	bool on_copy;			/* this run uses the copy, and own_root has the guest's */
	struct louver_root_registers own_root;

	struct louver_gates *gates;	/* a counted reference, or NULL */
	bool syscall_gated, sysenter_gated;
	unsigned int event_gates;	/* how many vectors have a gate */
	/* Virtual-8086 mode pushes a longer frame, so no vector has a gate until it has been unused for a while. */
	bool serves_vm86;
	unsigned long vm86_until;
	/*
	 * After a roll-back out of an exit gate: where the gate can resume, or zero, and the
	 * guest's instruction that RIP was set to.
	 */
	unsigned long gate_rip, origin_rip;
	/* The exit gate that the last exit found with interrupts on, or at its probe; or -1. */
	int probed_gate;
	/* The RIP for which patched text is shown unpatched, or zero. */
	unsigned long reader_rip;

	/* The number of the last exit for a page walk that had no flag to set, and its RIP. */
	u64 bare_walk, bare_walk_rip;

	/* A ring of the latest exits that Louver caused, for LOUVER_GET_TRAPS. */
	u64 trap_count;
	struct louver_trap traps[LOUVER_MAX_TRAPS];
};

/* Stops the vCPUs: on return none is in the guest, and none enters until vm->lock is dropped. */
static inline void louver_stop_vcpus(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	kvm_make_all_cpus_request(vm->kvm, KVM_REQ_LOUVER);
}

/* Stops the vCPUs, and has each rebuild its window before it enters the guest again. */
static inline void louver_rebuild_windows(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	WRITE_ONCE(vm->generation, vm->generation + 1);
	louver_stop_vcpus(vm);
}

#endif
