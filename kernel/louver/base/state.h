/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The state of a protected VM, and what each file offers the others.
 *
 * Lock order: vm->control, vcpu->mutex or kvm->slots_lock, SRCU, vm->lock,
 * kvm->mmu_lock. docs/vm/locking.md has the rules.
 */
#ifndef LOUVER_H
#define LOUVER_H

#include <linux/kvm_host.h>
#include <linux/semaphore.h>

#include "mmu.h"
#include "vmx/vmx.h"
#include "vmx/x86_ops.h"
#include "x86.h"

#include "hooks.h"
#include "uapi.h"
#include "vmx_hooks.h"
#include "window.h"

/*
 * For the small allocations that isolation rests on. Each kind is bounded, and
 * the alternative to waiting would be to let user mode see the kernel.
 */
#define LOUVER_GFP		(GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOFAIL)

/* What the handler of an exit returns for the guest to go on. */
#define LOUVER_RESUME		1

#define LOUVER_NO_GFN		((gfn_t)-2)
#define LOUVER_MISREAD		U64_MAX
#define LOUVER_KERNEL_SLOTS	(PTRS_PER_PTE / 2)
#define LOUVER_UPPER_HALF	0xffff800000000000UL
#define LOUVER_ADDRESS_MASK	GENMASK_ULL(51, PAGE_SHIFT)
#define LOUVER_PDPTES		4
#define LOUVER_TARGETS		4
/* More frames than one instruction, or one batch of the emulator's repeats, can write. */
#define LOUVER_MAX_WRITTEN	8

extern bool louver_mbec;

/* The result of walking the guest's page tables in RAM. */
struct louver_walk {
	gfn_t gfn;
	/* By level; LOUVER_NO_GFN for those not visited. */
	gfn_t tables[PT64_ROOT_MAX_LEVEL + 1];
	bool writable, user, executable;
};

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

/* The guest's own kernel, even while the vCPU runs one of that kernel's VMs. */
struct louver_own_kernel {
	unsigned int levels;
	u64 cr3, lstar, sysenter_eip;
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

	/* Guards everything below, the vCPUs' shared fields, and their vmx->louver. */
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
	u32 gdt_limit, ldt_limit, ldt_rights, sysenter_cs, exceptions, entry_controls, exit_controls;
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

static inline struct louver_vcpu *to_louver_vcpu(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->louver;
}

static inline struct louver_vm *to_louver_vm(struct kvm *kvm)
{
	return smp_load_acquire(&to_kvm_vmx(kvm)->louver); /* see louver_vm_get() */
}

static inline bool louver_is_boot_vcpu(struct kvm_vcpu *vcpu)
{
	return vcpu->vcpu_id == vcpu->kvm->arch.bsp_vcpu_id;
}

/* For a vCPU with views, which is never in real mode. It is far cheaper than vmx_get_cpl(). */
static inline bool louver_in_user_mode(void)
{
	return VMX_AR_DPL(vmcs_read32(GUEST_SS_AR_BYTES)) == 3;
}

static inline bool louver_is_injecting(void)
{
	return vmcs_read32(VM_ENTRY_INTR_INFO_FIELD) & INTR_INFO_VALID_MASK;
}

/* KVM then has descriptor-table instructions exit for its own ends. */
static inline bool louver_kvm_emulates_umip(struct kvm_vcpu *vcpu)
{
	return vmx_umip_emulated() && kvm_is_cr4_bit_set(vcpu, X86_CR4_UMIP);
}

/* Against L1TF, KVM flushes the L1 cache after any exit that may have left host data there. */
static inline void louver_request_l1_flush(struct kvm_vcpu *vcpu)
{
	vcpu->arch.l1tf_flush_l1d = true;
}

static inline gfn_t louver_current_root(struct kvm_vcpu *vcpu)
{
	return gpa_to_gfn(kvm_read_cr3(vcpu) & LOUVER_ADDRESS_MASK);
}

/* Of the guest's paging. PAE counts its registers as a level; anything less is zero. */
static inline unsigned int louver_levels(struct kvm_vcpu *vcpu)
{
	if (is_long_mode(vcpu))
		return kvm_is_cr4_bit_set(vcpu, X86_CR4_LA57) ? PT64_ROOT_5LEVEL : PT64_ROOT_4LEVEL;
	return is_pae_paging(vcpu) ? PT32E_ROOT_LEVEL : 0;
}

/* That of the root which the skeleton takes its user pages from. */
static inline u64 louver_last_entry(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->vm->trusted) ? READ_ONCE(lv->vm->reference.last_entry) :
					    READ_ONCE(lv->roots[0]->last_entry);
}

static inline u64 louver_upper_half(unsigned int levels)
{
	return levels > PT32E_ROOT_LEVEL ? -KVM_HPAGE_SIZE(levels) * LOUVER_KERNEL_SLOTS : SZ_2G;
}

static inline gfn_t louver_linked_table(u64 entry)
{
	return entry & _PAGE_PRESENT ? gpa_to_gfn(entry & LOUVER_ADDRESS_MASK) : LOUVER_NO_GFN;
}

static inline unsigned int louver_index(u64 address, int level)
{
	return (address >> (PAGE_SHIFT + 9 * (level - 1))) % PTRS_PER_PTE;
}

static inline bool louver_is_leaf(u64 entry, int level)
{
	return level == PG_LEVEL_4K || (level <= PG_LEVEL_1G && (entry & _PAGE_PSE));
}

/* After an EPT violation in an IRET, which will run again. */
static inline void louver_keep_nmis_blocked(struct kvm_vcpu *vcpu)
{
	if (!(to_vmx(vcpu)->idt_vectoring_info & VECTORING_INFO_VALID_MASK) &&
	    (vmx_get_exit_qual(vcpu) & INTR_INFO_UNBLOCK_NMI))
		vmcs_set_bits(GUEST_INTERRUPTIBILITY_INFO, GUEST_INTR_STATE_NMI);
}

/* walk.c */
bool louver_read_frame(struct kvm *kvm, gfn_t gfn, void *data, int offset, int size);
u64 *louver_read_table(struct kvm *kvm, gfn_t gfn);
bool louver_walk(struct kvm *kvm, gfn_t table, int level, u64 address, struct louver_walk *walk);
bool louver_walk_current(struct kvm_vcpu *vcpu, u64 address, struct louver_walk *walk);
bool louver_read_virtual(struct kvm_vcpu *vcpu, u64 address, void *data, size_t size);
void louver_set_accessed(struct kvm_vcpu *vcpu, u64 address, gfn_t table);

/* frames.c; all but the first need vm->lock */
struct louver_mapping louver_mapping(struct kvm *kvm, enum louver_view view, gfn_t gfn);
struct louver_frame *louver_frame_get(struct louver_vm *vm, gfn_t gfn);
void louver_frame_update(struct louver_vm *vm, struct louver_frame *frame);
void louver_watch(struct louver_vm *vm, gfn_t gfn);
void louver_unwatch(struct louver_vm *vm, gfn_t gfn);

/* roots.c; those that take a louver_vm need its lock */
void louver_root_init(struct louver_root *root);
void louver_root_track(struct louver_vm *vm, struct louver_root *root, gfn_t gfn);
void louver_root_track_pae(struct louver_vcpu *lv);
bool louver_root_covers(struct kvm *kvm, const struct louver_root *root, gfn_t gfn);
bool louver_root_needs_copy(struct kvm *kvm, gfn_t gfn, unsigned int levels);

/* standins.c; under vm->lock */
struct page *louver_stand_in(struct louver_vm *vm, int slot);
void louver_reserve_directories(struct louver_vm *vm);
gpa_t louver_directory_for(struct louver_vm *vm, u64 address);
void louver_stand_ins_free(struct louver_vm *vm);

/* reference.c */
bool louver_is_reference(struct kvm *kvm, gfn_t gfn, gfn_t image_table);
gfn_t louver_find_reference(struct kvm_vcpu *vcpu);

/* trackers.c; all but the first three need vm->lock */
bool louver_must_follow(struct louver_vcpu *lv);
bool louver_search_is_due(struct louver_vcpu *lv);
void louver_set_cr3_controls(struct louver_vcpu *lv, bool ours);
void louver_follow(struct louver_vcpu *lv, bool afresh);
void louver_unfollow(struct louver_vcpu *lv);
void louver_tracker_start(struct louver_vcpu *lv);
void louver_tracker_stop(struct louver_vm *vm);
void louver_tracker_refresh(struct louver_vm *vm, gfn_t gfn);

/* copy.c */
void louver_copy_user_half(struct louver_vcpu *lv);
void louver_user_root(struct louver_vcpu *lv, struct louver_root_registers *root);
void louver_load_copy(struct louver_vcpu *lv);
void louver_unload_copy(struct louver_vcpu *lv);

/* granted.c; changes need vm->lock, and questions that or mmu_lock */
struct list_head *louver_grants_near(struct louver_vm *vm, gfn_t gfn);
bool louver_is_granted(struct louver_vm *vm, gfn_t gfn);
bool louver_is_partly_granted(struct louver_vm *vm, gfn_t gfn);
int louver_get_code(struct louver_vm *vm, struct louver_code *code);
void louver_mark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			 struct list_head *link);
void louver_unmark_granted(struct louver_vm *vm, gfn_t gfn, unsigned int count,
			   struct list_head *link);

/* execute.c; under vm->lock */
enum louver_fetch { LOUVER_FETCH_RETRY, LOUVER_FETCH_STALE, LOUVER_FETCH_STEP };
enum louver_fetch louver_grant(struct louver_vcpu *lv, u64 address, gfn_t gfn);
bool louver_revoke_frame(struct louver_vm *vm, gfn_t gfn);
void louver_suspect_all(struct louver_vm *vm);
void louver_forget_suspects(struct louver_vm *vm);
void louver_revoke_table(struct louver_vm *vm, gfn_t table);
void louver_revoke_own(struct louver_vcpu *lv);
void louver_revoke_all(struct louver_vm *vm);
void louver_grants_refresh(struct louver_vm *vm, gfn_t gfn);

/* skeleton.c; under vm->lock */
void louver_skeleton_build(struct louver_vcpu *lv);
void louver_unwatch_idt(struct louver_vcpu *lv);

/* layout.c */
extern int louver_lstar_slot;
void louver_layout_init(void);
void louver_read_layout(struct kvm_vcpu *vcpu, struct louver_layout *layout);
bool louver_has_layout(struct kvm_vcpu *vcpu, const struct louver_layout *known);
bool louver_runs_high_kernel(struct kvm_vcpu *vcpu);
u64 louver_kernel_base(struct kvm_vcpu *vcpu, const struct louver_layout *layout);
u64 louver_fault_handler(struct kvm_vcpu *vcpu, const struct louver_layout *layout);
u32 louver_condition(struct kvm_vcpu *vcpu, const struct louver_layout *layout);
struct louver_own_kernel louver_own_kernel(struct kvm_vcpu *vcpu);

/* mitigations.c */
u32 louver_host_flaws(void);
void louver_mitigate(struct kvm_vcpu *vcpu, u32 mitigations, enum louver_view view);

/* vcpu.c */
bool louver_wants_views(struct kvm_vcpu *vcpu);
void louver_sync(struct kvm_vcpu *vcpu);
void louver_catch_up(struct kvm_vcpu *vcpu);
int louver_settle(struct kvm_vcpu *vcpu);
void louver_vcpu_release(struct louver_vcpu *lv);

/* entry.c */
int louver_prepare(struct kvm_vcpu *vcpu);
void louver_clear_controls(struct louver_vcpu *lv);

/* vm.c */
struct louver_vm *louver_vm_get(struct kvm *kvm);
void louver_vm_destroy(struct kvm *kvm);
void louver_stop_vcpus(struct louver_vm *vm);
void louver_rebuild_windows(struct louver_vm *vm);
void louver_forget(struct louver_vm *vm);
int louver_protect(struct louver_vm *vm, struct louver_protect *result);
void louver_unprotect(struct louver_vm *vm);
int louver_stand_by(struct louver_vm *vm, const struct louver_standby *request);

/* room.c; the second needs vm->lock */
bool louver_has_room(struct kvm *kvm);
void louver_check_room(struct louver_vm *vm);

/* lowpages.c */
bool louver_has_low_supervisor_page(struct louver_vcpu *lv);

/* step.c */
void louver_step(struct louver_vcpu *lv, int cause);
void louver_step_descriptor_access(struct louver_vcpu *lv);
void louver_step_user_page(struct louver_vcpu *lv, gfn_t gfn);
void louver_step_store(struct louver_vcpu *lv, gfn_t gfn);
void louver_stepped(struct louver_vcpu *lv);
void louver_check_step(struct louver_vcpu *lv);
void louver_end_step(struct louver_vcpu *lv);

/* loan.c; under vm->lock */
void louver_lend(struct louver_vcpu *lv, gfn_t gfn, u8 rights);
void louver_end_loan(struct louver_vm *vm);
void louver_drop_loan(struct louver_vm *vm);
void louver_respect_loan(struct louver_vm *vm, struct kvm_vcpu *vcpu);

/* emulate.c */
int louver_emulate(struct kvm_vcpu *vcpu);

/* stores.c */
int louver_handle_store(struct louver_vcpu *lv, gfn_t gfn, bool is_hidden);
void louver_written(struct kvm_vcpu *vcpu, gfn_t gfn);
void louver_take_writes(struct louver_vcpu *lv);

/* ports.c */
bool louver_decode_port_access(struct kvm_vcpu *vcpu);
int louver_emulate_port_access(struct kvm_vcpu *vcpu);

/* sentry.c */
bool louver_is_watched_for_processes(struct louver_vcpu *lv);
void louver_post_sentry(struct louver_vcpu *lv);
void louver_lift_sentry(struct louver_vcpu *lv);
bool louver_met_sentry(struct louver_vcpu *lv);

/* attend.c; the last three need vm->lock */
int louver_attend(struct louver_vm *vm, const struct louver_attend *request);
bool louver_has_called(struct louver_vm *vm);
long louver_answer_remaining(struct louver_vm *vm);
void louver_note_first_process(struct louver_vm *vm);
void louver_hold_guest(struct louver_vm *vm);
void louver_release_guest(struct louver_vm *vm);

/* succession.c */
void louver_setting_rip(struct kvm_vcpu *vcpu, unsigned long rip);
void louver_take_signs(struct kvm_vcpu *vcpu);
void louver_expect_kernel(struct louver_vm *vm, bool is_booting);

/* standby.c */
int louver_take_fingerprint(struct louver_vm *vm, struct louver_fingerprint *fingerprint);
bool louver_has_fingerprint(struct kvm_vcpu *vcpu, const struct louver_fingerprint *known);

/* scan.c */
int louver_find_roots(struct louver_vm *vm, struct louver_roots *search);

/* refresh.c */
void louver_refresh(struct louver_vm *vm, gfn_t gfn);
void louver_read_afresh(struct louver_vcpu *lv);

/* plan.c */
int louver_set_plan(struct louver_vm *vm, struct louver_plan *plan);
int louver_try_plan(struct louver_vm *vm, struct louver_trial *trial);

/* arming.c */
void louver_turn_on(struct louver_vm *vm, u32 event);
int louver_vm_created(struct kvm *kvm);

/* history.c */
void louver_note(struct louver_vm *vm, u32 kind);
int louver_get_events(struct louver_vm *vm, struct louver_events *out);
int louver_get_traps(struct louver_vm *vm, struct louver_traps *out);
int louver_get_plan(struct louver_vm *vm, struct louver_placed *out);

/* device.c */
int louver_device_init(void);
void louver_device_exit(void);

/* host.c */
u32 louver_host_features(void);
bool louver_host_can_protect(void);
bool louver_host_can_have_gates(void);
bool louver_host_can_have_cells(void);

/* cell.c */
int louver_cell_views(void);
int louver_cell_enable(struct kvm_vcpu *vcpu, const struct kvm_enable_cap *request);
void louver_cell_disable(struct kvm_vcpu *vcpu);

/* remote.c */
typedef int (*louver_job_fn)(struct kvm_vcpu *vcpu, void *data);
int louver_on_vcpu(struct louver_vm *vm, u32 index, louver_job_fn fn, void *data);
void louver_serve(struct louver_vm *vm, struct kvm_vcpu *vcpu);
void louver_hold(struct louver_vm *vm, unsigned long until);
void louver_release(struct louver_vm *vm);

/* inspect.c */
int louver_get_status(struct louver_vm *vm, struct louver_status *status);
int louver_get_vcpu(struct louver_vm *vm, struct louver_vcpu_state *state);
int louver_get_pages(struct louver_vm *vm, struct louver_pages *pages);
int louver_read(struct louver_vm *vm, struct louver_read *read);

#endif
