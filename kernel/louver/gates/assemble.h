/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What entries.c and returns.c write the machine code of gates with. A gate is a stub that runs
 * in the guest, and switches between its two EPTs (the views) by VMFUNC. Its data lies in the
 * vCPU's scratch and private pages (gates.h).
 *
 * All code comes from templates, or from guest instructions that displaced.c accepts; user
 * space's plan supplies only addresses. Gates run before the guest's own Spectre defences, so
 * they branch only directly, but for the returns of the BHB sequence. unwind.c undoes what a
 * gate does, so change the two together.
 */
#ifndef LOUVER_ASSEMBLE_H
#define LOUVER_ASSEMBLE_H

#include "gates.h"

#define SCRATCH(field)	(LOUVER_SCRATCH + offsetof(struct louver_scratch, field))
#define PRIVATE(field)	(LOUVER_PRIVATE + offsetof(struct louver_private, field))

/* Opcodes up to the displacement of their operand, as in 64-bit code; see louver_emit_access(). */
#define STORE_RAX	"\x48\x89\x05"
#define STORE_RCX	"\x48\x89\x0d"
#define STORE_RSP	"\x48\x89\x25"
#define LOAD_RAX	"\x48\x8b\x05"
#define LOAD_RCX	"\x48\x8b\x0d"
#define LOAD_RSP	"\x48\x8b\x25"
#define POINT_RSP	"\x48\x8d\x25"
#define ADD_TO_RCX	"\x48\x03\x0d"
#define PUSH		"\xff\x35"
#define POP		"\x8f\x05"
#define VERW		"\x0f\x00\x2d"

#define JMP		"\xe9"
#define CALL		"\xe8"
#define VMFUNC		"\x0f\x01\xd4"
#define CHOOSE_EPTP_SWITCHING "\xb8\0\0\0\0"	/* mov $0, %eax */

struct emitter {
	struct louver_gates *gates;
	unsigned int offset, end;
	int error;
	/* In an exit gate, each instruction is recorded with this state. */
	struct louver_exit_gate *exit;
	struct louver_unwind state;
};

static inline u64 here(const struct emitter *e)
{
	return e->gates->address + e->offset;
}

void louver_emit(struct emitter *e, const void *bytes, unsigned int length);
void louver_put_displacement(struct emitter *e, u8 *field, u64 next, u64 target);
void louver_emit_relative(struct emitter *e, const void *opcode, unsigned int length, u64 target);
void louver_emit_access(struct emitter *e, const char *opcode, unsigned int length, unsigned int offset);
void louver_emit_save(struct emitter *e);
void louver_emit_restore(struct emitter *e);
void louver_emit_vmfunc(struct emitter *e, enum louver_view view);

#define emit_literal(e, literal)	louver_emit(e, literal, sizeof(literal) - 1)
#define emit_jump(e, target)		louver_emit_relative(e, JMP, 1, target)
#define emit_access(e, opcode, offset)	louver_emit_access(e, opcode, sizeof(opcode) - 1, offset)

#endif
