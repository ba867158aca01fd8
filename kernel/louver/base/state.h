/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The state of a protected VM and of its vCPUs, which all layers share.
 *
 * Lock order: vm->control, vcpu->mutex or kvm->slots_lock, SRCU, vm->lock,
 * kvm->mmu_lock. docs/vm/locking.md has the rules.
 */
#ifndef LOUVER_STATE_H
#define LOUVER_STATE_H

#include <linux/semaphore.h>

#include "../kvm/kvm.h"
#include "window.h"

/*
 * For the small allocations that isolation rests on. Each kind is bounded, and
 * the alternative to waiting would be to let user mode see the kernel.
 */
#define LOUVER_GFP		(GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOFAIL)

#define LOUVER_NO_GFN		((gfn_t)-2)
#define LOUVER_MISREAD		U64_MAX
#define LOUVER_KERNEL_SLOTS	(PTRS_PER_PTE / 2)
#define LOUVER_UPPER_HALF	0xffff800000000000UL
#define LOUVER_ADDRESS_MASK	GENMASK_ULL(51, PAGE_SHIFT)
#define LOUVER_PDPTES		4
#define LOUVER_TARGETS		4
/* More frames than one instruction, or one batch of the emulator's repeats, can write. */
#define LOUVER_MAX_WRITTEN	8

/* The rights that a frame can be lent with; see loan.c. */
#define LOUVER_LEND_FETCH	BIT(0)
#define LOUVER_LEND_WRITE	BIT(1)

struct louver_treatment {
	bool watched;
	u8 lent;
	struct page *stand_in, *table_overlay, *text_overlay;
};

/* A frame that some view does not map as it would its neighbours. */
struct louver_frame {
	gfn_t gfn;

	/* Reasons to treat it so. Under vm->lock. */
	unsigned int watches;
	unsigned int links;		/* from the kernel halves of tracked roots */
	unsigned int hides;		/* those of them that user mode runs on */
	u8 lent;
	struct page *stand_in;		/* while hidden */
	struct page *table_overlay;
	struct page *text_overlay;
	struct hlist_head grants;	/* that have it as their top table, and so watch it */

	/* What follows from them. Written under mmu_lock too. */
	struct louver_treatment treatment;
};

/* A root table of the guest whose kernel half we follow. */
struct louver_root {
	gfn_t gfn;
	unsigned int levels;
	/* User mode gets a copy of the root, so its tables need no hiding. */
	bool copied;
	/* Its last entry, under which lie any kernel pages that user mode may use. */
	u64 last_entry;
	/* What the guest last loaded into CR3 for it, or zero. */
	u64 operand;
	gfn_t tables[LOUVER_KERNEL_SLOTS];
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

	/* Held for each ioctl, which a worker may finish. Guards job, and keeps protected set. */
	struct semaphore control;
	struct louver_job *job;
	struct kvm_vcpu *job_vcpu;
	/* Written under wakeup.lock; vCPUs wait for these and for jobs. */
	unsigned int holds;
	unsigned long held_until;
	/* Attendants poll on this too. */
	wait_queue_head_t wakeup;
	atomic_t attendants;

	/* Guards everything below, the vCPUs' shared fields, and their anchors' lv. */
	struct mutex lock;
	bool protected;
	bool standing_by;
	struct louver_fingerprint fingerprint;	/* of the kernel that standby is for */
	u32 kernel_changes;
	u32 mitigations;

	/* See attend.c. Waiting vCPUs and polling attendants read these without the lock. */
	bool required, held;
	bool ran_process;		/* in this kernel, on any vCPU */
	bool first_process_waits;
	u32 calls, answered;
	unsigned long answer_due;

	/* The one vCPU that may run while frames are lent, or NULL. */
	struct kvm_vcpu *borrower;
	unsigned long loan_due;
	unsigned int lent_count;
	gfn_t lent[LOUVER_MAX_WRITTEN];

	/* Changes whenever the vCPUs must rebuild their windows. */
	unsigned long generation;
	bool has_room;		/* for the window */
	/* The generation of the memslots that all below was read from. Anyone may void it. */
	u64 slots_read;

	/* Also readable under mmu_lock. */
	struct xarray frames;
	struct xarray granted;

	u32 tracker;
	struct louver_root reference;
	/* The reference stands for every root, so loads of CR3 need not exit. */
	bool trusted;
	/* A root of this kernel has had a table that the reference lacked. */
	bool disproved;
	unsigned long next_search;
	struct page *stand_ins[LOUVER_KERNEL_SLOTS];
	unsigned int directories, hidden_tables;

	struct list_head grants;
	unsigned int grant_count, granted_frames;
	/* Frames of read-only text that have been written, or run by a process. */
	struct xarray suspects;
	unsigned int suspect_count;

	struct louver_placement *placement;
	/* Gates that had to go, and when to try their plan again. */
	struct louver_gates *dormant;
	unsigned long next_revival;
	unsigned int text_readers;

	struct louver_event events[LOUVER_MAX_EVENTS];
	u64 event_count, since;

	atomic64_t exits[LOUVER_EXIT_CAUSES];
};

/* Where the guest has told the processor to enter its kernel. */
struct louver_layout {
	struct louver_range idt, gdt, ldt, tss;
	u64 lstar, syscall_mask, sysenter_eip;
	u64 levels;
};

#define LOUVER_IDT_PAGES 2

/* Instructions that the processor runs one at a time; see step.c. */
struct louver_step {
	unsigned int left;		/* zero while there is no step */
	int cause;			/* a LOUVER_EXIT_* */
	bool user;
	bool reaches_descriptors, runs_user_pages;
	/* The step ends once RIP differs from this in a bit of the mask. */
	unsigned long rip, rip_mask;
};

/* The guest's own values of what the sentry replaces for one run; see sentry.c. */
struct louver_sentry {
	bool is_posted, hides_sysret, blocks_nmis, had_nmi_window;
	u32 gdt_limit, ldt_limit, ldt_rights, sysenter_cs, exceptions;
	struct louver_switch_controls switches;
	u64 ldt_base, efer;
};

struct louver_vcpu {
	struct kvm_vcpu *vcpu;
	struct louver_vm *vm;

	/* Shared: under vm->lock. */
	struct louver_root *roots[LOUVER_TARGETS];	/* the current one first */
	bool must_follow;		/* one of them has been loaded or written */
	unsigned int own_grants;
	gfn_t idt_frames[LOUVER_IDT_PAGES];
	/* Written by the vCPU before it counts as stopped. */
	gfn_t running_root;

	/* The rest is under vcpu->mutex. */
	bool in_kernel;			/* runs a kernel that views can isolate */
	bool active;			/* the VMCS has our controls */
	u32 kernel;			/* vm->kernel_changes, for the next two */
	bool ran_user;			/* in this kernel */
	unsigned int boot_updates;	/* calls for the lock until then */
	unsigned int misreads;		/* entries that one has called off, since the last */
	bool must_rebuild;
	bool in_guest;			/* between an entry and its exit's handler */
	unsigned long generation;
	struct louver_layout layout;
	u64 kernel_base;
	struct louver_window window;
	u64 last_entry;			/* of the root that the skeleton's user pages came from */
	/* Special frames that KVM has written. The count goes on past those that fit. */
	unsigned int written_count;
	gfn_t written[LOUVER_MAX_WRITTEN];
	struct louver_step step;
	struct louver_sentry sentry;

	u64 followed_cr3;		/* INVALID_GPA while the reference is enough */
	u64 cr3_operand;
	unsigned int targets;
	gfn_t checked_root;

	/* The top of the skeleton if user mode runs on a copy of the root, or NULL. */
	u64 *root_copy;
	bool on_copy;
	struct louver_root_registers own_root;

	struct louver_gates *gates;
	bool syscall_gated, sysenter_gated;
	unsigned int event_gates;
	/* The gate instruction that was rolled back, and the address it stands for. */
	unsigned long gate_rip, origin_rip;
	/* The exit gate that the last exit found with interrupts on, or at its probe; or -1. */
	int probed_gate;
	/* The instruction for which patched text is shown unpatched, or zero. */
	unsigned long reader_rip;

	u64 trap_count;
	struct louver_trap traps[LOUVER_MAX_TRAPS];
};

/* On return no vCPU is in the guest, and none enters until vm->lock is dropped. */
static inline void louver_stop_vcpus(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	kvm_make_all_cpus_request(vm->kvm, KVM_REQ_LOUVER);
}

static inline void louver_rebuild_windows(struct louver_vm *vm)
{
	lockdep_assert_held(&vm->lock);
	WRITE_ONCE(vm->generation, vm->generation + 1);
	louver_stop_vcpus(vm);
}

#endif
