// SPDX-License-Identifier: GPL-2.0-only
/*
 * Takes a vCPU out of a gate, straight after each VM exit. So no event is ever injected there,
 * and user space never sees a gate's address in a register.
 *
 * Gates are the stubs that entries.c and returns.c write, which change EPT on the way into and out
 * of the guest's kernel. An entry gate is rolled forward, to the guest's handler. An exit gate is
 * rolled back, to the guest's own instruction.
 */
#include "gates.h"

#define TSS_RSP0	4
#define STATUS_FLAGS	(X86_EFLAGS_CF | X86_EFLAGS_PF | X86_EFLAGS_AF | X86_EFLAGS_ZF | \
			 X86_EFLAGS_SF | X86_EFLAGS_OF)

/* What a gate has stored in @word. One of 32 bits has written only the first half. */
static unsigned long stored(struct louver_vcpu *lv, u64 word)
{
	return louver_has_32_bit_gates(lv) ? (u32)word : word;
}

static void restore_registers(struct louver_vcpu *lv)
{
	const struct louver_scratch *scratch = lv->window.scratch;

	louver_rax(lv->vcpu) = stored(lv, scratch->rax);
	louver_rcx(lv->vcpu) = stored(lv, scratch->rcx);
}

static void restore_flags(struct louver_vcpu *lv, unsigned long saved, unsigned long mask)
{
	vmx_set_rflags(lv->vcpu, (vmx_get_rflags(lv->vcpu) & ~mask) | (saved & mask));
}

/* How many bytes a 32-bit vCPU has on the scratch page's stack, or zero if it is on another. */
static unsigned int scratch_depth(struct louver_vcpu *lv)
{
	u32 size = lv->gates->address + LOUVER_SCRATCH + PAGE_SIZE - kvm_rsp_read(lv->vcpu);

	return louver_has_32_bit_gates(lv) && size <= PAGE_SIZE ? array_index_nospec(size, PAGE_SIZE + 1) : 0;
}

/* Moves the @size bytes that the processor has pushed on the scratch page to the kernel's stack. */
static void move_frame(struct louver_vcpu *lv, unsigned int size)
{
	unsigned int word = louver_word_size(&lv->gates->plan);
	void *frame = lv->window.scratch + PAGE_SIZE - size;
	struct x86_exception fault;
	u64 stack = 0;

	if (!kvm_read_guest_virt(lv->vcpu, lv->layout.tss.base + TSS_RSP0, &stack, word, &fault)) {
		stack = louver_has_32_bit_gates(lv) ? (u32)(stack - size) : ALIGN_DOWN(stack, 16) - size;
		kvm_rsp_write(lv->vcpu, stack);
		if (!kvm_write_guest_virt_system(lv->vcpu, stack, frame, size, &fault))
			return;
	}
	/* A kernel without a stack would have ended the same way. */
	kvm_queue_exception_e(lv->vcpu, DF_VECTOR, 0);
}

/* Finishes an entry gate. It cannot be undone, since the processor has left user mode already. */
static void roll_forward(struct louver_vcpu *lv, unsigned int offset)
{
	unsigned int entry = offset / LOUVER_ENTRY_GATE_SIZE;
	unsigned int progress = offset % LOUVER_ENTRY_GATE_SIZE;
	const struct louver_private *private = lv->window.private;

	if (progress >= LOUVER_ENTRY_SAVED)
		restore_registers(lv);
	if (entry < LOUVER_VECTORS) {
		/* A call gate's frame may lie under the event's. */
		move_frame(lv, scratch_depth(lv) ?: louver_frame_words(entry) * louver_word_size(&lv->gates->plan));
	} else if (lv->gates->mitigations & LOUVER_MITIGATE_BHB) {
		if (progress >= LOUVER_ENTRY_SAVED_RSP)
			kvm_rsp_write(lv->vcpu, stored(lv, private->rsp));
		if (progress >= LOUVER_ENTRY_SAVED_FLAGS)
			restore_flags(lv, private->rflags, STATUS_FLAGS);
	}
	kvm_rip_write(lv->vcpu, louver_entry_handler(&lv->gates->plan, entry));
}

/* Undoes an exit gate. Returns false if no instruction of one starts at @offset. */
static bool roll_back(struct louver_vcpu *lv, unsigned int offset)
{
	unsigned int index = (offset - LOUVER_EXIT_GATES) / LOUVER_EXIT_GATE_SIZE;
	const struct louver_private *private = lv->window.private;
	const struct louver_exit_gate *gate;

	if (index >= LOUVER_MAX_EXITS)
		return false;
	gate = &lv->gates->exits[array_index_nospec(index, LOUVER_MAX_EXITS)];

	for (const struct louver_unwind *at = gate->unwinds; at < gate->unwinds + gate->count; at++) {
		if (at->offset != offset)
			continue;
		/* Only the instruction after a gate's own STI has no way to resume. */
		if (at->resume && (offset == gate->probe_offset ||
				   (vmx_get_rflags(lv->vcpu) & X86_EFLAGS_IF)))
			lv->probed_gate = index;
		if (at->flags_saved)
			restore_flags(lv, private->rflags, STATUS_FLAGS);
		if (at->flags_in_ah)
			restore_flags(lv, louver_rax(lv->vcpu) >> 8, X86_EFLAGS_ZF);
		if (at->registers_saved)
			restore_registers(lv);
		if (at->stack_saved)
			kvm_rsp_write(lv->vcpu, stored(lv, private->rsp));
		kvm_rip_write(lv->vcpu, at->origin);
		lv->origin_rip = at->origin;
		lv->gate_rip = at->resume ? lv->gates->address + at->resume : 0;
		return true;
	}
	return false;
}

/* If the vCPU is in a gate, moves it to the guest's own code. Returns whether it did. */
bool louver_unwind(struct louver_vcpu *lv)
{
	struct kvm_vcpu *vcpu = lv->vcpu;
	unsigned long offset;

	if (!lv->gates)
		return false;
	offset = kvm_rip_read(vcpu) - lv->gates->address;
	/* A process can jump to any address, and exit before the fetch faults. */
	if (offset >= LOUVER_CODE_PAGES * PAGE_SIZE || vmx_get_cpl(vcpu))
		return false;

	/* A fault of the gate's own is raised again by the guest's instruction, at its address. */
	kvm_clear_exception_queue(vcpu);

	if (offset >= LOUVER_BHB_ROUTINE) {
		const struct louver_private *private = lv->window.private;

		/*
		 * Find the gate that called the subroutine. The guest's kernel can write that
		 * page, so this may be any number.
		 */
		offset = (READ_ONCE(private->caller) >> (louver_has_32_bit_gates(lv) ? 32 : 0)) - lv->gates->address;
		if (offset >= LOUVER_EXIT_GATES)
			return false;
	}
	if (offset >= LOUVER_EXIT_GATES)
		return roll_back(lv, offset);
	roll_forward(lv, offset);
	return true;
}

/*
 * Finishes a 32-bit process's call through a call gate of the guest's, if the vCPU has just made
 * one. Our copy of the TSS has given it the scratch page for a stack. The vCPU has 32-bit gates,
 * and is in the user view but in none of them.
 */
void louver_finish_far_call(struct louver_vcpu *lv)
{
	if (lv->event_gates && !vmx_get_cpl(lv->vcpu) && scratch_depth(lv))
		move_frame(lv, scratch_depth(lv));
}
