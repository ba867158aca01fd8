// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decodes the few instructions that may move into an exit gate, the stub that repeats the end
 * of a return to user mode and changes EPT on the way. None of them writes anything but
 * registers and the stack, or depends on its own address in a way that returns.c does not correct.
 * Only 32-bit gates load segments, since only there do the faults of a bad one exit.
 */
#include <linux/unaligned.h>

#include "gates.h"

#define ANY_REG		-1

/* An encoding that is accepted. */
struct form {
	u8 opcode[3], opcode_length;
	u8 last_byte_variants;	/* low bits of the opcode that may differ */
	bool modrm, register_only;
	bool on_stack_only;	/* its operand is the top of the stack */
	bool only_32_bit;
	s8 reg;			/* the opcode's extension in ModRM */
	u8 immediate;		/* its size in bytes */
	enum louver_insn_kind kind;
};

#define WITH_MODRM(extension) .modrm = true, .reg = (extension)

static const struct form forms[] = {
	{ { 0x0f, 0x01, 0xf8 }, 3 },					/* swapgs */
	{ { 0x8b }, 1, WITH_MODRM(ANY_REG) },				/* mov to a register */
	{ { 0x89 }, 1, WITH_MODRM(ANY_REG), .register_only = true },
	{ { 0x31 }, 1, WITH_MODRM(ANY_REG), .register_only = true },	/* xor */
	{ { 0x33 }, 1, WITH_MODRM(ANY_REG), .register_only = true },
	{ { 0x8d }, 1, WITH_MODRM(ANY_REG) },				/* lea */
	{ { 0x0f, 0xba }, 2, WITH_MODRM(6), .on_stack_only = true, .immediate = 1 },	/* btr */
	{ { 0x61 }, 1, .only_32_bit = true },				/* popa */
	{ { 0x07 }, 1, .only_32_bit = true },				/* pop %es */
	{ { 0x1f }, 1, .only_32_bit = true },				/* pop %ds */
	{ { 0x0f, 0xa1 }, 2, 0x08, .only_32_bit = true },		/* pop %fs, pop %gs */
	{ { 0x8e }, 1, WITH_MODRM(4), .only_32_bit = true },		/* mov to %fs */
	{ { 0x8e }, 1, WITH_MODRM(5), .only_32_bit = true },		/* mov to %gs */
	{ { 0x9d }, 1 },						/* popf */
	{ { 0x50 }, 1, 0x0f },						/* push, pop */
	{ { 0xff }, 1, WITH_MODRM(6) },					/* push */
	{ { 0x83 }, 1, WITH_MODRM(ANY_REG), .register_only = true, .immediate = 1 },
	{ { 0x81 }, 1, WITH_MODRM(ANY_REG), .register_only = true, .immediate = 4 },
	{ { 0xf6 }, 1, WITH_MODRM(0), .immediate = 1 },			/* testb */
	{ { 0xf7 }, 1, WITH_MODRM(0), .immediate = 4 },			/* testl */
	{ { 0x90 }, 1, .kind = LOUVER_INSN_NOP },
	{ { 0x0f, 0x1f }, 2, WITH_MODRM(0), .kind = LOUVER_INSN_NOP },
	{ { 0x0f, 0x00 }, 2, WITH_MODRM(5), .kind = LOUVER_INSN_VERW },
	{ { 0xeb }, 1, .immediate = 1, .kind = LOUVER_INSN_JUMP },
	{ { 0xe9 }, 1, .immediate = 4, .kind = LOUVER_INSN_JUMP },
	{ { 0x70 }, 1, 0x0f, .immediate = 1, .kind = LOUVER_INSN_BRANCH },
	{ { 0x0f, 0x80 }, 2, 0x0f, .immediate = 4, .kind = LOUVER_INSN_BRANCH },
	{ { 0xfb }, 1, .kind = LOUVER_INSN_STI },
	{ { 0x0f, 0x35 }, 2, .kind = LOUVER_INSN_SYSEXIT },
	{ { 0x0f, 0x07 }, 2, .kind = LOUVER_INSN_SYSRET },
	{ { 0xcf }, 1, .kind = LOUVER_INSN_IRET },
};

struct prefixes {
	u8 length, rex;
	bool segment, operand_size;
};

/* Whether @byte overrides the segment, as a kernel of this width may. */
static bool is_segment_prefix(u8 byte, bool is_32_bit)
{
	return is_32_bit ? byte == 0x2e || byte == 0x36 || byte == 0x3e || byte == 0x64 : byte == 0x65;
}

static struct prefixes read_prefixes(const u8 *bytes, bool is_32_bit)
{
	struct prefixes prefixes = {};

	/* With these bounds, the longest form still fits in an instruction's bytes. */
	for (; prefixes.length < 3; prefixes.length++) {
		if (is_segment_prefix(bytes[prefixes.length], is_32_bit))
			prefixes.segment = true;
		else if (bytes[prefixes.length] == 0x66)
			prefixes.operand_size = true;
		else
			break;
	}
	if (!is_32_bit && (bytes[prefixes.length] & 0xf0) == 0x40)
		prefixes.rex = bytes[prefixes.length++];
	return prefixes;
}

static bool matches(const struct form *form, const u8 *opcode, bool is_32_bit)
{
	int last = form->opcode_length - 1;
	u8 modrm = opcode[form->opcode_length];

	if (form->on_stack_only && ((modrm & 0xc7) != 4 || opcode[form->opcode_length + 1] != 0x24))
		return false;
	if ((form->only_32_bit && !is_32_bit) || memcmp(opcode, form->opcode, last) ||
	    (opcode[last] & ~form->last_byte_variants) != form->opcode[last])
		return false;
	return !form->modrm || ((form->reg == ANY_REG || form->reg == ((modrm >> 3) & 7)) &&
				(!form->register_only || modrm >= 0xc0));
}

/* Steps over ModRM, SIB and displacement, and notes where a displacement without a register lies. */
static void read_operand(struct louver_insn *insn)
{
	u8 modrm = insn->bytes[insn->length++], mod = modrm >> 6, base = modrm & 7;

	if (mod == 3)
		return;
	if (base == 4)
		base = insn->bytes[insn->length++] & 7;
	else if (mod == 0 && base == 5)
		insn->displacement = insn->length;

	if (mod == 1)
		insn->length += 1;
	else if (mod == 2 || base == 5)
		insn->length += 4;
}

static bool prefixes_fit(const struct louver_insn *insn, struct prefixes prefixes, bool is_32_bit)
{
	switch (insn->kind) {
	case LOUVER_INSN_PLAIN:
		return !prefixes.operand_size;
	case LOUVER_INSN_NOP:
		return !prefixes.rex;	/* 0x90 would be an exchange */
	case LOUVER_INSN_VERW:
		return prefixes.length == (is_32_bit && insn->bytes[0] == 0x2e) && insn->displacement;
	case LOUVER_INSN_SYSEXIT:
		return !prefixes.segment && !prefixes.operand_size;
	case LOUVER_INSN_SYSRET:
		return !is_32_bit && !prefixes.segment && !prefixes.operand_size;
	case LOUVER_INSN_IRET:
		return is_32_bit ? !prefixes.length : prefixes.length == 1 && prefixes.rex == 0x48;
	default:
		return !prefixes.length;
	}
}

/* Fills in @insn from its address and bytes. False if no gate may hold it. */
bool louver_decode(struct louver_insn *insn, bool is_32_bit)
{
	struct prefixes prefixes = read_prefixes(insn->bytes, is_32_bit);
	const u8 *opcode = insn->bytes + prefixes.length;
	const struct form *form = forms;
	s64 relative = 0;

	while (!matches(form, opcode, is_32_bit))
		if (++form == forms + ARRAY_SIZE(forms))
			return false;

	insn->kind = form->kind;
	insn->length = prefixes.length + form->opcode_length;
	insn->condition = insn->bytes[insn->length - 1] & 0x0f;
	insn->displacement = 0;
	if (form->modrm)
		read_operand(insn);

	if (insn->displacement)
		relative = (s32)get_unaligned_le32(insn->bytes + insn->displacement);
	else if (form->immediate == 1)
		relative = (s8)insn->bytes[insn->length];
	else if (form->immediate == 4)
		relative = (s32)get_unaligned_le32(insn->bytes + insn->length);
	insn->length += form->immediate;
	insn->target = insn->address + insn->length + relative;
	if (is_32_bit)
		insn->target = (u32)(insn->displacement ? relative : insn->target);

	return prefixes_fit(insn, prefixes, is_32_bit);
}
