/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 5: gates, their data, and what is needed to leave one half-way.
 *
 * A gate is a stub that runs in the guest, and switches between its two EPTs (the views) by
 * VMFUNC, which spares a VM exit. An entry gate leads from user mode to a handler of the
 * kernel, and an exit gate back. A plan, from user space, says where the kernel's handlers and
 * returns are.
 */
#ifndef LOUVER_GATES_H
#define LOUVER_GATES_H

#include <linux/kref.h>

#include "../tracking/tracking.h"

/* Entry gates are numbered by vector, and those of the system calls follow. */
#define LOUVER_SYSCALL		LOUVER_VECTORS
#define LOUVER_SYSENTER		(LOUVER_VECTORS + 1)
#define LOUVER_ENTRIES		(LOUVER_VECTORS + 2)

/* The code holds the entry gates in that order, the exit gates, and the BHB subroutine. */
#define LOUVER_ENTRY_GATE_SIZE	128
#define LOUVER_EXIT_GATES	(LOUVER_ENTRIES * LOUVER_ENTRY_GATE_SIZE)
#define LOUVER_EXIT_GATE_SIZE	512
#define LOUVER_BHB_ROUTINE	(LOUVER_EXIT_GATES + LOUVER_MAX_EXITS * LOUVER_EXIT_GATE_SIZE)
/* The operands end with the virtual address of the listing. */
#define LOUVER_LISTING_ADDRESS	(LOUVER_LISTING - sizeof(u64))

/* An entry gate has saved RAX and RCX once it is this many bytes in. */
#define LOUVER_ENTRY_SAVED	14
/* The same for RSP and the flags, which a system call's gate saves if it calls the subroutine. */
#define LOUVER_ENTRY_SAVED_RSP	34
#define LOUVER_ENTRY_SAVED_FLAGS 42
#define LOUVER_JUMP_SIZE	5
#define LOUVER_MAX_INSN		15

/*
 * The gates' data that both views map, a page for each vCPU. Meltdown can read it, so it holds
 * only what user mode is about to have, or had.
 */
struct louver_scratch {
	/* First, so that a fault in IRET runs off the page, and exits. */
	u64 iret_frame[5];
	u64 rax, rcx;
	/* User mode's TSS has its ring-0 stack here, so an event's frame ends with the page. */
	u8 entry_stack[PAGE_SIZE - 7 * sizeof(u64)];
};

static_assert(sizeof(struct louver_scratch) == PAGE_SIZE);

/* The gates' data that only the kernel view maps, a page for each vCPU. */
struct louver_private {
	u64 tss;			/* the address of the guest's real TSS */
	u64 rsp;			/* the guest's RSP, while a gate uses another stack */
	/* The stack on which an entry gate calls the subroutine. */
	u64 nested_calls[6];
	u64 caller;			/* the return address into that gate, at its end */
	u64 rflags;
};

/* What to undo at one instruction of an exit gate. */
struct louver_unwind {
	u64 origin;			/* the guest's own instruction to resume at */
	u16 offset;			/* into the code */
	u16 resume;			/* where the gate has the same state as origin, or zero */
	/*
	 * What to restore: RAX and RCX from the scratch page, RSP and the flags from the private
	 * one, ZF from AH.
	 */
	bool registers_saved;
	bool stack_saved;
	bool flags_saved;
	bool flags_in_ah;
};

#define LOUVER_MAX_UNWINDS (LOUVER_MAX_STEPS + 44)

/* What an exit gate's first use has shown of the guest's interrupt flag; see emit_probe(). */
enum louver_probe { LOUVER_UNPROBED, LOUVER_INTERRUPTS_OFF, LOUVER_INTERRUPTS_ON };

struct louver_exit_gate {
	bool placed;			/* the guest's text has a jump to it */
	enum louver_probe probe;
	/* Where the probe lies in the code, and the byte that takes its place. */
	u16 probe_offset;
	u8 after_probe;
	unsigned int count;		/* of unwinds, one for each instruction */
	struct louver_unwind unwinds[LOUVER_MAX_UNWINDS];
};

/*
 * The code of one plan's gates. Immutable but for the probes. A vCPU holds a reference for as
 * long as it could be inside a gate.
 */
struct louver_gates {
	struct kref references;
	u8 *code;
	/* The code's virtual address in the guest, within the huge page at plan.base. */
	u64 address;
	struct louver_plan plan;
	u32 mitigations;
	bool checks_root;		/* each exit gate looks CR3 up in the listing */
	/* How many exit gates are placed, and how many operands of VERW have been copied. */
	unsigned int placed_exits, operands;
	struct louver_exit_gate exits[LOUVER_MAX_EXITS];
};

enum louver_insn_kind {
	LOUVER_INSN_PLAIN,
	LOUVER_INSN_NOP,
	LOUVER_INSN_VERW,
	LOUVER_INSN_JUMP,
	LOUVER_INSN_BRANCH,
	LOUVER_INSN_STI,
	LOUVER_INSN_SYSEXIT,
	LOUVER_INSN_SYSRET,
	LOUVER_INSN_IRET,
};

/* A decoded instruction of the guest, which an exit gate may repeat. */
struct louver_insn {
	u64 address;
	u8 bytes[LOUVER_MAX_INSN];
	u8 length;
	enum louver_insn_kind kind;
	/* The address that a jump, a branch or a RIP-relative operand names. */
	u64 target;
	/* Where the displacement of a RIP-relative operand lies, or zero. */
	u8 displacement;
	u8 condition;			/* of a branch */
	/* VERW's operand. */
	u16 selector;
};

static inline bool louver_is_32_bit(const struct louver_plan *plan)
{
	return plan->base < SZ_4G;
}

static inline unsigned int louver_word_size(const struct louver_plan *plan)
{
	return louver_is_32_bit(plan) ? sizeof(u32) : sizeof(u64);
}

/* The levels of paging that the plan's gates are for. */
static inline unsigned int louver_plan_levels(const struct louver_plan *plan)
{
	return louver_is_32_bit(plan) ? PT32E_ROOT_LEVEL : PT64_ROOT_4LEVEL;
}

static inline bool louver_is_kernel_address(const struct louver_plan *plan, u64 address)
{
	return louver_is_32_bit(plan) ? address - LOUVER_PAE_BASE < SZ_1G : address >= LOUVER_UPPER_HALF;
}

static inline bool louver_has_32_bit_gates(struct louver_vcpu *lv)
{
	return lv->gates && louver_is_32_bit(&lv->gates->plan);
}

static inline u64 louver_entry_gate(const struct louver_gates *gates, unsigned int entry)
{
	return gates->address + entry * LOUVER_ENTRY_GATE_SIZE;
}

static inline u64 louver_entry_handler(const struct louver_plan *plan, unsigned int entry)
{
	if (entry < LOUVER_VECTORS)
		return plan->handlers[array_index_nospec(entry, LOUVER_VECTORS)];
	return entry == LOUVER_SYSCALL ? plan->syscall : plan->sysenter;
}

static inline unsigned int louver_pages_in(struct louver_range range)
{
	return range.size ? DIV_ROUND_UP(offset_in_page(range.base) + range.size, PAGE_SIZE) : 0;
}

/* The part of the IDT that 256 vectors can reach. */
static inline struct louver_range louver_used_idt(const struct louver_layout *layout)
{
	return (struct louver_range){
		layout->idt.base, min_t(u64, layout->idt.size, LOUVER_VECTORS * louver_idt_stride(layout))
	};
}

/* The TSS without its I/O bitmap. */
static inline struct louver_range louver_tss_header(const struct louver_layout *layout)
{
	return (struct louver_range){
		layout->tss.base, offsetofend(struct x86_hw_tss, io_bitmap_base)
	};
}

/* Whether it is time to try a suspended plan again. That is done only from user mode. */
static inline bool louver_revival_is_due(struct louver_vcpu *lv)
{
	return READ_ONCE(lv->vm->dormant) && vmx_get_cpl(lv->vcpu) == 3 &&
	       time_after_eq(jiffies, READ_ONCE(lv->vm->next_revival));
}

/* Right only for the vectors that louver_may_gate() allows. */
static inline bool louver_pushes_error_code(unsigned int vector)
{
	return vector >= TS_VECTOR && vector <= PF_VECTOR;
}

/* How many words the processor pushes as @vector leaves user mode. */
static inline unsigned int louver_frame_words(unsigned int vector)
{
	return 5 + louver_pushes_error_code(vector);
}

/*
 * Whether @vector may have an entry gate. KVM sees #DB, NMI, #AC and #MC first anyway. #GP may
 * stand for an I/O instruction that the real TSS permits. #DF has none either. Of the vectors
 * from 20 to 31, interrupts can share one with an exception, and push no error code.
 */
static inline bool louver_may_gate(unsigned int vector)
{
	return vector >= 32 || (vector <= XM_VECTOR &&
		!(BIT(vector) & (BIT(DB_VECTOR) | BIT(NMI_VECTOR) | BIT(DF_VECTOR) |
				 BIT(GP_VECTOR) | BIT(AC_VECTOR) | BIT(MC_VECTOR))));
}

/* displaced.c */
bool louver_decode(struct louver_insn *insn, bool is_32_bit);

/* entries.c */
int louver_emit_entries(struct louver_gates *gates);

/* returns.c */
int louver_emit_exit(struct louver_gates *gates, int index, const struct louver_insn *path,
		     u8 jump[LOUVER_JUMP_SIZE]);

/* fit.c */
bool louver_share_page(struct louver_range a, struct louver_range b);
bool louver_fits_syscall_gate(const struct louver_plan *plan, const struct louver_layout *layout);
bool louver_fits_sysenter_gate(const struct louver_plan *plan, const struct louver_layout *layout);
bool louver_fits_event_gates(struct kvm_vcpu *vcpu, const struct louver_plan *plan,
			     const struct louver_layout *layout, u16 *stack_segment);
bool louver_fits_event_gate(struct kvm_vcpu *vcpu, const struct louver_plan *plan,
			    const struct louver_layout *layout, const void *idt, unsigned int vector);
void louver_report_fit(struct kvm_vcpu *vcpu, struct louver_trial *trial);

/* skeleton.c */
void louver_skeleton_build(struct louver_vcpu *lv);
bool louver_skeleton_change_ldt(struct louver_vcpu *lv, struct louver_range ldt);
void louver_unwatch_idt(struct louver_vcpu *lv);

/* gates.c */
void louver_gates_put(struct louver_gates *gates);
int louver_gates_try(struct kvm_vcpu *vcpu, const struct louver_plan *plan);
struct louver_gates *louver_gates_of(struct louver_vm *vm);
int louver_gates_place(struct louver_vcpu *lv, const struct louver_plan *plan);
void louver_gates_suspend(struct louver_vm *vm);
void louver_gates_revive(struct louver_vcpu *lv);
void louver_gates_remove(struct louver_vm *vm);
void louver_gates_refresh(struct louver_vm *vm, gfn_t gfn, bool same_kernel);
void louver_gates_follow_tracker(struct louver_vm *vm);
void louver_gates_probed(struct louver_vcpu *lv, int index, bool interrupts_on);
void louver_set_text_reader(struct louver_vcpu *lv, unsigned long rip);

/* unwind.c */
bool louver_unwind(struct louver_vcpu *lv);
void louver_finish_far_call(struct louver_vcpu *lv);

#endif
