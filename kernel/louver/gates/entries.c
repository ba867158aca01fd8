// SPDX-License-Identifier: GPL-2.0-only
/*
 * Writes the entry gates: stubs that the processor reaches as it leaves user mode, which switch
 * to the kernel's EPT by VMFUNC, and jump to the guest's handler. assemble.h has the rules.
 */
#include "assemble.h"

#define LFENCE		"\x0f\xae\xe8"
#define RET		"\xc3"

static void emit_call(struct emitter *e, unsigned int offset)
{
	louver_emit_relative(e, CALL, 1, e->gates->address + offset);
}

/*
 * The VMFUNC of a 32-bit event's gate. APICv can deliver an interrupt just after a process's call
 * through a call gate, and the stack then holds two frames. So the view's index is worked out
 * from ESP, and with any more on the stack VMFUNC exits, for unwind.c to move all of it.
 */
static void switch_if_frame_is_alone(struct emitter *e, unsigned int vector)
{
	u32 esp = e->gates->address + LOUVER_SCRATCH + PAGE_SIZE - louver_frame_words(vector) * sizeof(u32);
	u32 to_index = LOUVER_KERNEL_VIEW - esp;

	emit_literal(e, "\xb8\0\0\0\0");		/* mov $0, %eax */
	emit_literal(e, "\x8d\x8c\x24");		/* lea to_index(%esp), %ecx */
	louver_emit(e, &to_index, sizeof(to_index));
	emit_literal(e, "\x0f\x01\xd4");		/* vmfunc */
}

/* Repeats the processor's pushes on the stack that the real TSS names now. */
static void move_event_frame(struct emitter *e, unsigned int vector)
{
	emit_access(e, LOAD_RSP, PRIVATE(tss));
	if (louver_is_32_bit(&e->gates->plan)) {
		emit_literal(e, "\x8b\x64\x24\x04");		/* mov 4(%esp), %esp */
	} else {
		emit_literal(e, "\x48\x8b\x64\x24\x04");	/* mov 4(%rsp), %rsp */
		emit_literal(e, "\x48\x83\xe4\xf0");		/* and $-16, %rsp */
	}
	for (unsigned int word = 1; word <= louver_frame_words(vector); word++)
		emit_access(e, PUSH, LOUVER_SCRATCH + PAGE_SIZE - word * louver_word_size(&e->gates->plan));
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
	emit_call(&e, outer);
	emit_jump(&e, gates->address + inner + 19);

	e.offset = outer;
	emit_call(&e, inner);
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
		emit_call(e, LOUVER_BHB_ROUTINE);
		return;
	}
	emit_access(e, STORE_RSP, PRIVATE(rsp));
	WARN_ON_ONCE(e->offset != start + LOUVER_ENTRY_SAVED_RSP);
	emit_access(e, POINT_RSP, PRIVATE(rflags) + louver_word_size(&e->gates->plan));
	emit_literal(e, "\x9c");			/* pushf */
	WARN_ON_ONCE(e->offset != start + LOUVER_ENTRY_SAVED_FLAGS);
	emit_call(e, LOUVER_BHB_ROUTINE);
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
	if (!louver_is_kernel_address(&gates->plan, handler))
		return -EINVAL;

	louver_emit_save(&e);
	WARN_ON_ONCE(e.offset != start + LOUVER_ENTRY_SAVED);
	if (entry < LOUVER_VECTORS && louver_is_32_bit(&gates->plan))
		switch_if_frame_is_alone(&e, entry);
	else
		louver_emit_vmfunc(&e, LOUVER_KERNEL_VIEW);
	/* The subroutine ends with a fence of its own. */
	if (gates->mitigations & LOUVER_MITIGATE_BHB)
		clear_history(&e, entry);
	else if (gates->mitigations & LOUVER_MITIGATE_FENCE)
		emit_literal(&e, LFENCE);
	if (entry < LOUVER_VECTORS)
		move_event_frame(&e, entry);
	louver_emit_restore(&e);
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
