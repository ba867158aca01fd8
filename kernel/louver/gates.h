/* SPDX-License-Identifier: GPL-2.0-only */
/* Gates: their code, their data, and what is needed to leave one half-way. */
#ifndef LOUVER_GATES_H
#define LOUVER_GATES_H

#include <linux/kref.h>

#include "louver.h"

/* Offsets into the code. Event gates come first, by vector. */
#define LOUVER_EVENT_GATE_SIZE	128
#define LOUVER_SYSCALL_GATE	(LOUVER_VECTORS * LOUVER_EVENT_GATE_SIZE)
#define LOUVER_EXIT_GATES	(LOUVER_SYSCALL_GATE + 256)
#define LOUVER_EXIT_GATE_SIZE	384

/* An entry gate has saved RAX and RCX once it is this far. */
#define LOUVER_ENTRY_SAVED	14
#define LOUVER_JUMP_SIZE	5
#define LOUVER_MAX_INSN		15

struct louver_frame_words {
	u64 error_code, rip, cs, rflags, rsp, ss;
};

/* Each vCPU's page in both views. It holds only what user mode is about to have, or had. */
struct louver_scratch {
	/* First, so that a fault in IRETQ runs off the page, and exits. */
	u64 iret_frame[5];
	u64 rax, rcx;
	u8 entry_stack[PAGE_SIZE - 7 * sizeof(u64) - sizeof(struct louver_frame_words)];
	struct louver_frame_words event;
};

static_assert(sizeof(struct louver_scratch) == PAGE_SIZE);

/* Each vCPU's page in the kernel view alone. */
struct louver_private {
	u64 tss;
	u64 rsp;
};

/* What to undo at one instruction of an exit gate. */
struct louver_unwind {
	u64 origin;		/* the guest's own instruction to resume at */
	u16 offset;		/* into the code */
	u16 resume;		/* where the gate has the same state as origin */
	bool registers_saved;
	bool stack_saved;
};

#define LOUVER_MAX_UNWINDS (LOUVER_MAX_STEPS + 20)

struct louver_exit_gate {
	unsigned int count;
	struct louver_unwind unwinds[LOUVER_MAX_UNWINDS];
};

/* Immutable. A vCPU holds a reference for as long as it could be inside one. */
struct louver_gates {
	struct kref references;
	u8 *code;
	struct louver_plan plan;
	struct louver_exit_gate exits[LOUVER_MAX_EXITS];
};

enum louver_insn_kind {
	LOUVER_INSN_PLAIN,
	LOUVER_INSN_NOP,
	LOUVER_INSN_VERW,
	LOUVER_INSN_JUMP,
	LOUVER_INSN_BRANCH,
	LOUVER_INSN_SYSRET,
	LOUVER_INSN_IRET,
};

/* An instruction of the guest that a gate may stand in for. */
struct louver_insn {
	u64 address;
	u8 bytes[LOUVER_MAX_INSN];
	u8 length;
	enum louver_insn_kind kind;
	/* Of a jump, a branch or a RIP-relative operand. */
	u64 target;
	/* Where the displacement of a RIP-relative operand lies, or zero. */
	u8 displacement;
	u8 condition;
	/* VERW's operand. */
	u16 selector;
};

static inline bool louver_pushes_error_code(unsigned int vector)
{
	return vector >= TS_VECTOR && vector <= PF_VECTOR;
}

/*
 * KVM sees #DB, NMI, #AC and #MC first anyway. #GP may stand for an I/O
 * instruction that the real TSS permits. Of the others below 32, interrupts
 * can share the vector, and push no error code.
 */
static inline bool louver_may_gate(unsigned int vector)
{
	return vector >= 32 || (vector <= XM_VECTOR &&
		!(BIT(vector) & (BIT(DB_VECTOR) | BIT(NMI_VECTOR) | BIT(DF_VECTOR) |
				 BIT(GP_VECTOR) | BIT(AC_VECTOR) | BIT(MC_VECTOR))));
}

/* displaced.c */
bool louver_decode(struct louver_insn *insn);

/* emit.c */
int louver_emit_entries(struct louver_gates *gates);
int louver_emit_exit(struct louver_gates *gates, int index, const struct louver_insn *path,
		     u8 jump[LOUVER_JUMP_SIZE]);

/* gates.c; all but the first need vm->lock */
void louver_gates_put(struct louver_gates *gates);
struct louver_gates *louver_gates_of(struct louver_vm *vm);
int louver_gates_place(struct louver_vm *vm, const struct louver_root *root,
		       const struct louver_plan *plan);
void louver_gates_remove(struct louver_vm *vm);
void louver_gates_refresh(struct louver_vm *vm, gfn_t gfn);
void louver_set_text_reader(struct louver_vcpu *lv, unsigned long rip);

/* unwind.c */
bool louver_unwind(struct louver_vcpu *lv);

#endif
