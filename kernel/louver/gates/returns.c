// SPDX-License-Identifier: GPL-2.0-only
/*
 * Writes the exit gates: stubs that repeat the guest's last instructions before a return to user
 * mode, switch to the EPT that hides its kernel by VMFUNC, and return. assemble.h has the rules.
 */
#include <linux/unaligned.h>

#include "assemble.h"

#define ICEBP		"\xf1"
#define CLI		0xfa
#define NULL_PREFIX	0x2e

#define CONDITION_ZERO		4
#define CONDITION_NOT_ZERO	5

static void emit_branch(struct emitter *e, u8 condition, u64 target)
{
	u8 opcode[] = { 0x0f, 0x80 | condition };

	louver_emit_relative(e, opcode, sizeof(opcode), target);
}

/*
 * Emits VERW with a copy of its operand. The guest's may lie in a patched page, where a read
 * exits.
 */
static void emit_verw(struct emitter *e, u16 selector)
{
	unsigned int operand = LOUVER_OPERANDS + e->gates->operands++ * sizeof(selector);

	BUILD_BUG_ON(LOUVER_OPERANDS + LOUVER_MAX_EXITS * (LOUVER_MAX_STEPS + 1) * sizeof(selector) >
		     LOUVER_LISTING_ADDRESS);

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
	louver_emit(e, exit->probe == LOUVER_UNPROBED ? ICEBP : (const char *)&exit->after_probe, 1);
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
		if (insn.displacement && !louver_is_32_bit(&e->gates->plan))
			louver_put_displacement(e, insn.bytes + insn.displacement,
					 here(e) + insn.length, insn.target);
		louver_emit(e, insn.bytes, insn.length);
		break;
	default:
		e->error = -EINVAL;
	}
}

/* Branches to @target by the @bits of the byte at @offset on the stack. */
static void branch_by_frame(struct emitter *e, u8 offset, u8 bits, u8 condition, u64 target)
{
	u8 test[] = { 0xf6, 0x44, 0x24, offset, bits };	/* testb $bits, offset(%rsp) */

	louver_emit(e, test, sizeof(test));
	emit_branch(e, condition, target);
}

/* Branches to the guest's own IRET, at @iret, for the returns that a gate cannot make. */
static void leave_other_irets(struct emitter *e, u64 iret)
{
	unsigned int word = louver_word_size(&e->gates->plan);

	/* A return to the kernel, or to virtual-8086 mode. */
	branch_by_frame(e, word, SEGMENT_RPL_MASK, CONDITION_ZERO, iret);
	if (louver_is_32_bit(&e->gates->plan))
		branch_by_frame(e, 2 * word + 2, X86_EFLAGS_VM >> 16, CONDITION_NOT_ZERO, iret);
	/* A stack from the LDT. IRET to one of 16 bits keeps the top of RSP, and the guest has chosen that. */
	branch_by_frame(e, 4 * word, SEGMENT_TI_MASK, CONDITION_NOT_ZERO, iret);
}

static void save_stack(struct emitter *e)
{
	emit_access(e, STORE_RSP, PRIVATE(rsp));
	e->state.stack_saved = true;
}

/* The kernel's stack is not in the user view, so the frame moves to the scratch page. */
static void move_iret_frame(struct emitter *e)
{
	save_stack(e);
	for (int word = 0; word < 5; word++)
		emit_access(e, POP, SCRATCH(iret_frame) + word * louver_word_size(&e->gates->plan));
	emit_access(e, POINT_RSP, SCRATCH(iret_frame));
}

static void save_flags(struct emitter *e)
{
	save_stack(e);
	emit_access(e, POINT_RSP, PRIVATE(rflags) + sizeof(u64));
	emit_literal(e, "\x9c");			/* pushf */
	e->state.flags_saved = true;
}

static void restore_flags(struct emitter *e)
{
	emit_literal(e, "\x9d");			/* popf */
	emit_access(e, LOAD_RSP, PRIVATE(rsp));
}

/*
 * Looks CR3 up in the listing (memory/listing.c). It leaves RCX at the entry. A root that is not
 * there has no view yet, so the gate goes back to the guest's own return, at @own_return, which
 * takes a VM exit. Only SYSEXIT does not load the flags anew; hence @keep_flags.
 */
static void check_root(struct emitter *e, u64 own_return, bool keep_flags)
{
	u8 find_set[] = { 0x6b, 0xc8, LOUVER_SET_STRIDE };	/* imul $stride, %eax, %ecx */
	u8 mask_set[6] = { 0x81, 0xe1 };			/* and $mask, %ecx */
	u8 next_way[] = { 0x48, 0x83, 0xc1, sizeof(struct louver_listed) };	/* add $size, %rcx */
	unsigned int after_hit[LOUVER_LISTING_WAYS];

	put_unaligned_le32(LOUVER_SET_MASK, mask_set + 2);
	put_unaligned_le64(e->gates->address + LOUVER_LISTING, e->gates->code + LOUVER_LISTING_ADDRESS);

	if (keep_flags)
		save_flags(e);
	emit_literal(e, "\x0f\x20\xd8");		/* mov %cr3, %rax */
	emit_literal(e, "\x48\xc1\xe8\x0c");		/* shr $12, %rax */
	louver_emit(e, find_set, sizeof(find_set));
	louver_emit(e, mask_set, sizeof(mask_set));
	emit_access(e, ADD_TO_RCX, LOUVER_LISTING_ADDRESS);
	for (int way = 0; way < LOUVER_LISTING_WAYS; way++) {
		if (way)
			louver_emit(e, next_way, sizeof(next_way));
		emit_literal(e, "\x48\x3b\x01");	/* cmp (%rcx), %rax */
		emit_branch(e, CONDITION_ZERO, here(e));
		after_hit[way] = e->offset;
	}
	if (keep_flags)
		restore_flags(e);
	louver_emit_restore(e);
	emit_jump(e, own_return);

	for (int way = 0; way < LOUVER_LISTING_WAYS && !e->error; way++)
		put_unaligned_le32(e->offset - after_hit[way], e->gates->code + after_hit[way] - 4);
	if (keep_flags)
		restore_flags(e);
}

/* Switches to the view of the listing's entry at RCX. */
static void enter_root_view(struct emitter *e)
{
	u8 load_view[] = { 0x8b, 0x49, offsetof(struct louver_listed, view) };	/* mov view(%rcx), %ecx */

	louver_emit(e, load_view, sizeof(load_view));
	emit_literal(e, CHOOSE_EPTP_SWITCHING);
	emit_literal(e, VMFUNC);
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
	louver_put_displacement(&e, jump + 1, path->address + LOUVER_JUMP_SIZE, here(&e));

	for (;; path++) {
		e.state = (struct louver_unwind){ .origin = path->address, .resume = e.offset };
		if (path == last - ends_with_sti)
			break;
		emit_displaced(&e, *path, path[1].address);
	}

	if (last->kind == LOUVER_INSN_IRET)
		leave_other_irets(&e, last->address);
	emit_probe(&e, last);
	louver_emit_save(&e);
	if (gates->checks_root)
		check_root(&e, path->address, last->kind == LOUVER_INSN_SYSEXIT);
	if (last->kind == LOUVER_INSN_IRET)
		move_iret_frame(&e);
	if (gates->checks_root)
		enter_root_view(&e);
	else
		louver_emit_vmfunc(&e, LOUVER_USER_VIEW);
	if (gates->mitigations & LOUVER_MITIGATE_VERW)
		clear_buffers(&e, last->kind == LOUVER_INSN_SYSEXIT);
	louver_emit_restore(&e);
	if (ends_with_sti) {
		louver_emit(&e, path->bytes, path->length);
		e.state = (struct louver_unwind){ .origin = last->address };
	}
	louver_emit(&e, last->bytes, last->length);
	return e.error;
}
