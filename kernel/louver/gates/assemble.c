// SPDX-License-Identifier: GPL-2.0-only
/* Writes single instructions of the gates, the stubs that change EPT in the guest; see assemble.h. */
#include <linux/unaligned.h>

#include "assemble.h"

#define REX_W		0x48
#define CS_PREFIX	0x2e
#define SS_PREFIX	0x36

void louver_emit(struct emitter *e, const void *bytes, unsigned int length)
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

void louver_put_displacement(struct emitter *e, u8 *field, u64 next, u64 target)
{
	s64 distance = target - next;

	if (distance != (s32)distance)
		e->error = -ERANGE;
	put_unaligned_le32(distance, field);
}

void louver_emit_relative(struct emitter *e, const void *opcode, unsigned int length, u64 target)
{
	u8 bytes[LOUVER_MAX_INSN];

	memcpy(bytes, opcode, length);
	louver_put_displacement(e, bytes + length, here(e) + length + 4, target);
	louver_emit(e, bytes, length + 4);
}

/*
 * Emits an instruction whose operand lies at @offset from the start of the gates. In 32-bit code
 * the same encoding names an absolute address. DS is still the process's there, so the access
 * goes by SS, whose prefix takes the place of REX. VERW goes by CS, since it may run on a stack
 * that is not flat.
 */
void louver_emit_access(struct emitter *e, const char *opcode, unsigned int length, unsigned int offset)
{
	u8 bytes[LOUVER_MAX_INSN] = { memcmp(opcode, VERW, 2) ? SS_PREFIX : CS_PREFIX };
	u64 address = e->gates->address + offset;

	if (!louver_is_32_bit(&e->gates->plan)) {
		louver_emit_relative(e, opcode, length, address);
		return;
	}
	if (opcode[0] == REX_W) {
		opcode++;
		length--;
	}
	memcpy(bytes + 1, opcode, length);
	put_unaligned_le32(address, bytes + 1 + length);
	louver_emit(e, bytes, 1 + length + 4);
}

void louver_emit_save(struct emitter *e)
{
	emit_access(e, STORE_RAX, SCRATCH(rax));
	emit_access(e, STORE_RCX, SCRATCH(rcx));
	e->state.registers_saved = true;
}

void louver_emit_restore(struct emitter *e)
{
	emit_access(e, LOAD_RAX, SCRATCH(rax));
	emit_access(e, LOAD_RCX, SCRATCH(rcx));
}

void louver_emit_vmfunc(struct emitter *e, enum louver_view view)
{
	u8 load_index[] = { 0xb9, view, 0, 0, 0 };

	emit_literal(e, CHOOSE_EPTP_SWITCHING);
	louver_emit(e, load_index, sizeof(load_index));	/* mov $view, %ecx */
	emit_literal(e, VMFUNC);
}
