// SPDX-License-Identifier: GPL-2.0-only
/*
 * Writes the machine code of the gates: stubs that run in the guest, and switch between its two
 * EPTs (the views) by VMFUNC. An entry gate switches to the kernel view, and jumps to the
 * guest's handler. An exit gate repeats the guest's last instructions before a return, switches
 * to the user view, and returns. Their data lies in the vCPU's scratch and private pages
 * (gates.h).
 *
 * All code comes from the templates here, or from guest instructions that displaced.c accepts;
 * user space's plan supplies only addresses. Gates run before the guest's own Spectre defences,
 * so they branch only directly, but for the returns of the BHB sequence. unwind.c undoes what a
 * gate does, so change the two together.
 */
#include <linux/unaligned.h>

#include "gates.h"

#define SCRATCH(field)	(LOUVER_SCRATCH + offsetof(struct louver_scratch, field))
#define PRIVATE(field)	(LOUVER_PRIVATE + offsetof(struct louver_private, field))

/* Opcodes up to their RIP-relative displacement. */
#define STORE_RAX	"\x48\x89\x05"
#define STORE_RCX	"\x48\x89\x0d"
#define STORE_RSP	"\x48\x89\x25"
#define LOAD_RAX	"\x48\x8b\x05"
#define LOAD_RCX	"\x48\x8b\x0d"
#define LOAD_RSP	"\x48\x8b\x25"
#define POINT_RSP	"\x48\x8d\x25"
#define PUSH		"\xff\x35"
#define POP		"\x8f\x05"
#define VERW		"\x0f\x00\x2d"
#define JMP		"\xe9"
#define CALL		"\xe8"

/* Whole instructions. */
#define LFENCE		"\x0f\xae\xe8"
#define RET		"\xc3"
#define ICEBP		"\xf1"

#define CLI		0xfa
#define NULL_PREFIX	0x2e

#define CONDITION_ZERO		4
#define CONDITION_NOT_ZERO	5

struct emitter {
	struct louver_gates *gates;
	unsigned int offset, end;
	int error;
	/* In an exit gate, each instruction is recorded with this state. */
	struct louver_exit_gate *exit;
	struct louver_unwind state;
};

static u64 here(const struct emitter *e)
{
	return e->gates->address + e->offset;
}

static void emit(struct emitter *e, const void *bytes, unsigned int length)
{
	if (e->offset + length > e->end || (e->exit && e->exit->count == LOUVER_MAX_UNWINDS)) {
		e->error = -E2BIG;
		return;
	}
	if (e->exit) {
		e->state.offset = e->offset;
		e->exit->unwinds[e->exit->count++] = e->state;
	}
	memcpy(e->gates->code + e->offset, bytes, length);
	e->offset += length;
}

#define emit_literal(e, literal) emit(e, literal, sizeof(literal) - 1)

static void put_displacement(struct emitter *e, u8 *field, u64 next, u64 target)
{
	s64 distance = target - next;

	if (distance != (s32)distance)
		e->error = -ERANGE;
	put_unaligned_le32(distance, field);
}

static void emit_relative(struct emitter *e, const void *opcode, unsigned int length, u64 target)
{
	u8 bytes[LOUVER_MAX_INSN];

	memcpy(bytes, opcode, length);
	put_displacement(e, bytes + length, here(e) + length + 4, target);
	emit(e, bytes, length + 4);
}

#define emit_jump(e, target) emit_relative(e, JMP, 1, target)
/* Emits an instruction whose operand lies at @offset from the start of the gates. */
#define emit_access(e, opcode, offset) \
	emit_relative(e, opcode, sizeof(opcode) - 1, (e)->gates->address + (offset))

static void emit_branch(struct emitter *e, u8 condition, u64 target)
{
	u8 opcode[] = { 0x0f, 0x80 | condition };

	emit_relative(e, opcode, sizeof(opcode), target);
}

static void save_registers(struct emitter *e)
{
	emit_access(e, STORE_RAX, SCRATCH(rax));
	emit_access(e, STORE_RCX, SCRATCH(rcx));
	e->state.registers_saved = true;
}

static void restore_registers(struct emitter *e)
{
	emit_access(e, LOAD_RAX, SCRATCH(rax));
	emit_access(e, LOAD_RCX, SCRATCH(rcx));
}

static void change_view(struct emitter *e, enum louver_view view)
{
	u8 load_index[] = { 0xb9, view, 0, 0, 0 };

	emit_literal(e, "\xb8\0\0\0\0");		/* mov $0, %eax */
	emit(e, load_index, sizeof(load_index));	/* mov $view, %ecx */
	emit_literal(e, "\x0f\x01\xd4");		/* vmfunc */
}

/* Repeats the processor's pushes on the stack that the real TSS names now. */
static void move_event_frame(struct emitter *e, unsigned int vector)
{
	emit_access(e, LOAD_RSP, PRIVATE(tss));
	emit_literal(e, "\x48\x8b\x64\x24\x04");	/* mov 4(%rsp), %rsp */
	emit_literal(e, "\x48\x83\xe4\xf0");		/* and $-16, %rsp */
	emit_access(e, PUSH, SCRATCH(event.ss));
	emit_access(e, PUSH, SCRATCH(event.rsp));
	emit_access(e, PUSH, SCRATCH(event.rflags));
	emit_access(e, PUSH, SCRATCH(event.cs));
	emit_access(e, PUSH, SCRATCH(event.rip));
	if (louver_pushes_error_code(vector))
		emit_access(e, PUSH, SCRATCH(event.error_code));
}

/*
 * Intel's short sequence from "Branch History Injection and Intra-mode Branch
 * Target Injection": five calls, each with five rounds of taken branches. Its
 * returns lie in the upper half of a cache line, out of reach of ITS.
 */
static int emit_bhb_routine(struct louver_gates *gates)
{
	const unsigned int outer = LOUVER_BHB_ROUTINE + 91, inner = LOUVER_BHB_ROUTINE + 142;
	struct emitter e = { gates, LOUVER_BHB_ROUTINE, LOUVER_CODE_PAGES * PAGE_SIZE };

	BUILD_BUG_ON(LOUVER_BHB_ROUTINE % 64);

	emit_literal(&e, "\xb9\x05\0\0\0");		/* mov $5, %ecx */
	emit_access(&e, CALL, outer);
	emit_access(&e, JMP, inner + 19);

	e.offset = outer;
	emit_access(&e, CALL, inner);
	emit_literal(&e, RET);

	e.offset = inner;
	emit_literal(&e, "\xb8\x05\0\0\0");		/* mov $5, %eax */
	emit_literal(&e, "\xeb\x01\x90");		/* 1: jmp 2f; nop */
	emit_literal(&e, "\x83\xe8\x01\x75\xf8");	/* 2: sub $1, %eax; jnz 1b */
	emit_literal(&e, "\x83\xe9\x01\x75\xbb");	/* sub $1, %ecx; jnz outer */
	emit_literal(&e, RET);

	emit_literal(&e, LFENCE);
	emit_literal(&e, RET);
	return e.error;
}

/*
 * Calls the BHB sequence, on a stack in the private page. An event's RSP and flags are in its
 * frame, but a system call's are still live, so they are saved around the call.
 */
static void clear_history(struct emitter *e, unsigned int entry)
{
	unsigned int start = entry * LOUVER_ENTRY_GATE_SIZE;

	if (entry < LOUVER_VECTORS) {
		emit_access(e, POINT_RSP, PRIVATE(caller) + sizeof(u64));
		emit_access(e, CALL, LOUVER_BHB_ROUTINE);
		return;
	}
	emit_access(e, STORE_RSP, PRIVATE(rsp));
	WARN_ON_ONCE(e->offset != start + LOUVER_ENTRY_SAVED_RSP);
	emit_access(e, POINT_RSP, PRIVATE(rflags) + sizeof(u64));
	emit_literal(e, "\x9c");			/* pushf */
	WARN_ON_ONCE(e->offset != start + LOUVER_ENTRY_SAVED_FLAGS);
	emit_access(e, CALL, LOUVER_BHB_ROUTINE);
	emit_literal(e, "\x9d");			/* popf */
	emit_access(e, LOAD_RSP, PRIVATE(rsp));
}

static int emit_entry(struct louver_gates *gates, unsigned int entry)
{
	u64 handler = louver_entry_handler(&gates->plan, entry);
	unsigned int start = entry * LOUVER_ENTRY_GATE_SIZE;
	struct emitter e = { gates, start, start + LOUVER_ENTRY_GATE_SIZE };

	if (!handler)
		return 0;
	if (handler < LOUVER_UPPER_HALF)
		return -EINVAL;

	save_registers(&e);
	WARN_ON_ONCE(e.offset != start + LOUVER_ENTRY_SAVED);
	change_view(&e, LOUVER_KERNEL_VIEW);
	/* The subroutine ends with a fence of its own. */
	if (gates->mitigations & LOUVER_MITIGATE_BHB)
		clear_history(&e, entry);
	else if (gates->mitigations & LOUVER_MITIGATE_FENCE)
		emit_literal(&e, LFENCE);
	if (entry < LOUVER_VECTORS)
		move_event_frame(&e, entry);
	restore_registers(&e);
	emit_jump(&e, handler);
	return e.error;
}

/* Writes an entry gate for each handler of the plan that may have one. */
int louver_emit_entries(struct louver_gates *gates)
{
	int r = gates->mitigations & LOUVER_MITIGATE_BHB ? emit_bhb_routine(gates) : 0;

	for (int entry = 0; entry < LOUVER_ENTRIES && !r; entry++)
		if (louver_may_gate(entry))
			r = emit_entry(gates, entry);
	return r;
}

/*
 * Emits VERW with a copy of its operand. The guest's may lie in a patched page, where a read
 * exits.
 */
static void emit_verw(struct emitter *e, u16 selector)
{
	unsigned int operand = LOUVER_OPERANDS + e->gates->operands++ * sizeof(selector);

	BUILD_BUG_ON(LOUVER_MAX_EXITS * (LOUVER_MAX_STEPS + 1) * sizeof(selector) > PAGE_SIZE);

	put_unaligned_le16(selector, e->gates->code + operand);
	emit_access(e, VERW, operand);
}

/*
 * Emits the probe, a byte that finds out whether the guest reaches this return with interrupts
 * on. With APICv an interrupt comes with no exit, and the rest of the gate could not survive
 * one. So the probe starts as ICEBP, and the gate's first use exits here. If interrupts are on,
 * the return loses its gate. Otherwise the probe becomes CLI, which does no harm, since the
 * return sets the flag anew. Until the probe, the gate does only what the guest's own code did,
 * so an interrupt returns there and goes on.
 *
 * Before SYSRET it becomes a prefix that means nothing, and costs no instruction. That gate
 * needs no CLI: by then RSP is the process's, so no kernel could take an interrupt there.
 */
static void emit_probe(struct emitter *e, const struct louver_insn *last)
{
	struct louver_exit_gate *exit = e->exit;

	exit->probe_offset = e->offset;
	exit->after_probe = last->kind == LOUVER_INSN_SYSRET ? NULL_PREFIX : CLI;
	emit(e, exit->probe == LOUVER_UNPROBED ? ICEBP : (const char *)&exit->after_probe, 1);
}

/*
 * Repeats one instruction of the guest's path, which goes on at @next. A branch that leaves the
 * path goes back to the guest's own code, whose return then takes a VM exit.
 */
static void emit_displaced(struct emitter *e, struct louver_insn insn, u64 next)
{
	u64 following = insn.address + insn.length;
	bool taken = insn.kind == LOUVER_INSN_JUMP ||
		     (insn.kind == LOUVER_INSN_BRANCH && next != following);

	if (next != (taken ? insn.target : following))
		e->error = -EINVAL;

	switch (insn.kind) {
	case LOUVER_INSN_NOP:
	case LOUVER_INSN_JUMP:
		break;
	case LOUVER_INSN_VERW:
		emit_verw(e, insn.selector);
		break;
	case LOUVER_INSN_BRANCH:
		emit_branch(e, insn.condition ^ taken, taken ? following : insn.target);
		break;
	case LOUVER_INSN_PLAIN:
		if (insn.displacement)
			put_displacement(e, insn.bytes + insn.displacement,
					 here(e) + insn.length, insn.target);
		emit(e, insn.bytes, insn.length);
		break;
	default:
		e->error = -EINVAL;
	}
}

/* Branches to the guest's own IRETQ, at @iret, for the returns that a gate cannot make. */
static void leave_other_irets(struct emitter *e, u64 iret)
{
	emit_literal(e, "\xf6\x44\x24\x08\x03");	/* testb $3, 8(%rsp) */
	emit_branch(e, CONDITION_ZERO, iret);		/* a return to the kernel */
	/* IRETQ to a 16-bit stack keeps the top of RSP, and the guest has chosen that. */
	emit_literal(e, "\xf6\x44\x24\x20\x04");	/* testb $4, 32(%rsp) */
	emit_branch(e, CONDITION_NOT_ZERO, iret);	/* a stack from the LDT */
}

/* The kernel's stack is not in the user view, so the frame moves to the scratch page. */
static void move_iret_frame(struct emitter *e)
{
	emit_access(e, STORE_RSP, PRIVATE(rsp));
	e->state.stack_saved = true;
	for (int word = 0; word < 5; word++)
		emit_access(e, POP, SCRATCH(iret_frame) + word * sizeof(u64));
	emit_access(e, POINT_RSP, SCRATCH(iret_frame));
}

/*
 * Emits the VERW that clears the processor's buffers. It runs in the user view, so nothing of
 * the kernel's is touched afterwards. Any selector clears the buffers, and Linux's data segment
 * does so fastest. VERW changes ZF, which only SYSEXIT does not load anew; hence @keep_flags.
 */
static void clear_buffers(struct emitter *e, bool keep_flags)
{
	if (keep_flags) {
		emit_literal(e, "\x9f");		/* lahf */
		e->state.flags_in_ah = true;
	}
	emit_verw(e, __KERNEL_DS);
	if (keep_flags) {
		emit_literal(e, "\x9e");		/* sahf */
		e->state.flags_in_ah = false;
	}
}

static bool is_return(const struct louver_insn *insn)
{
	return insn->kind == LOUVER_INSN_SYSRET || insn->kind == LOUVER_INSN_SYSEXIT ||
	       insn->kind == LOUVER_INSN_IRET;
}

/* Writes exit gate @index, and the @jump that replaces the first instruction of @path. */
int louver_emit_exit(struct louver_gates *gates, int index, const struct louver_insn *path,
		     u8 jump[LOUVER_JUMP_SIZE])
{
	const struct louver_insn *last = &path[gates->plan.exits[index].count - 1];
	/* STI holds interrupts off for one instruction only, so it stays beside SYSEXIT. */
	bool ends_with_sti = last->kind == LOUVER_INSN_SYSEXIT && last[-1].kind == LOUVER_INSN_STI &&
			     last[-1].address + last[-1].length == last->address;
	unsigned int start = LOUVER_EXIT_GATES + index * LOUVER_EXIT_GATE_SIZE;
	struct emitter e = { gates, start, start + LOUVER_EXIT_GATE_SIZE, 0, &gates->exits[index] };

	BUILD_BUG_ON(LOUVER_BHB_ROUTINE / PAGE_SIZE >= LOUVER_CODE_PAGES);

	/* One whole instruction is replaced, so every address that the guest knows stays good. */
	if (path->length < LOUVER_JUMP_SIZE || !is_return(last))
		return -EINVAL;
	/* SYSEXIT keeps the interrupt flag, so without STI it would run with interrupts on. */
	if (last->kind == LOUVER_INSN_SYSEXIT && !ends_with_sti)
		return -EINVAL;
	jump[0] = JMP[0];
	put_displacement(&e, jump + 1, path->address + LOUVER_JUMP_SIZE, here(&e));

	for (;; path++) {
		e.state = (struct louver_unwind){ .origin = path->address, .resume = e.offset };
		if (path == last - ends_with_sti)
			break;
		emit_displaced(&e, *path, path[1].address);
	}

	if (last->kind == LOUVER_INSN_IRET)
		leave_other_irets(&e, last->address);
	emit_probe(&e, last);
	if (last->kind == LOUVER_INSN_IRET)
		move_iret_frame(&e);
	save_registers(&e);
	change_view(&e, LOUVER_USER_VIEW);
	if (gates->mitigations & LOUVER_MITIGATE_VERW)
		clear_buffers(&e, last->kind == LOUVER_INSN_SYSEXIT);
	restore_registers(&e);
	if (ends_with_sti) {
		emit(&e, path->bytes, path->length);
		e.state = (struct louver_unwind){ .origin = last->address };
	}
	emit(&e, last->bytes, last->length);
	return e.error;
}
