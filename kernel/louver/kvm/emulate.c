// SPDX-License-Identifier: GPL-2.0-only
/*
 * Runs whatever instruction is at RIP in KVM's emulator. The emulator works on RAM and the
 * guest's own page tables, so the restrictions of Louver's EPTs do not apply to it. The guest
 * chooses the instruction, and may have changed it since the exit. So it is decoded just once,
 * and what was checked is what runs.
 */
#include "kvm.h"

#define OPCODE_MOVS	0xa4
#define OPCODE_STOS	0xaa
#define OPCODE_FAR_CALL	0x9a
#define OPCODE_GROUP_5	0xff
#define FAR_CALL_IN_GROUP 3

/*
 * Whether the decoded instruction is a REP MOVS or REP STOS that could overflow a dirty ring.
 * The emulator logs a page for each of up to 1,024 repeats, and the ring has spare room for 64.
 */
static bool could_overrun_dirty_ring(struct kvm_vcpu *vcpu)
{
	const struct x86_emulate_ctxt *ctxt = vcpu->arch.emulate_ctxt;
	u8 opcode = ctxt->b & ~1;

	return louver_has_dirty_ring(vcpu) && ctxt->rep_prefix && ctxt->opcode_len == 1 &&
	       (opcode == OPCODE_MOVS || opcode == OPCODE_STOS) &&
	       (louver_rcx(vcpu) & GENMASK(8 * ctxt->ad_bytes - 1, 0)) > 1;
}

/* Runs one repeat and leaves RIP at the instruction, as if an interrupt had come after it. */
static int emulate_one_repeat(struct kvm_vcpu *vcpu)
{
	struct x86_emulate_ctxt *ctxt = vcpu->arch.emulate_ctxt;
	int r;

	ctxt->rep_prefix = 0;
	ctxt->_eip = ctxt->eip;
	r = kvm_emulate_instruction(vcpu, EMULTYPE_NO_DECODE);
	if (!ctxt->have_exception)
		louver_rcx(vcpu)--;
	return r;
}

/*
 * Emulates the instruction at RIP. If it cannot be decoded, the guest gets the #PF of its
 * fetch, or else #UD. Returns as an exit handler does.
 */
int louver_emulate(struct kvm_vcpu *vcpu)
{
	struct x86_emulate_ctxt *ctxt = vcpu->arch.emulate_ctxt;

	if (x86_decode_emulated_instruction(vcpu, 0, NULL, 0) == EMULATION_OK)
		return could_overrun_dirty_ring(vcpu) ? emulate_one_repeat(vcpu) :
							kvm_emulate_instruction(vcpu, EMULTYPE_NO_DECODE);

	if (ctxt->have_exception && ctxt->exception.vector == PF_VECTOR)
		kvm_inject_emulated_page_fault(vcpu, &ctxt->exception);
	else
		kvm_queue_exception(vcpu, UD_VECTOR);
	return LOUVER_RESUME;
}

/*
 * Emulates a store by the guest's kernel, if the emulator can do it faithfully. That takes one
 * exit, where having the processor single-step it (writes/step.c) takes three. Returns whether
 * the store was emulated, with the exit handler's result in @result.
 */
bool louver_try_emulating(struct kvm_vcpu *vcpu, int *result)
{
	u64 failures = vcpu->stat.insn_emulation_fail;

	/* The emulator would miss a watchpoint. */
	if (vcpu->arch.switch_db_regs & KVM_DEBUGREG_BP_ENABLED)
		return false;
	if (x86_decode_emulated_instruction(vcpu, 0, NULL, 0) != EMULATION_OK)
		return false;
	/* The instruction's repeats could overrun the dirty ring. */
	if (vcpu->arch.emulate_ctxt->rep_prefix && louver_has_dirty_ring(vcpu))
		return false;

	*result = kvm_emulate_instruction(vcpu, EMULTYPE_NO_DECODE);
	if (vcpu->stat.insn_emulation_fail == failures)
		return true;
	/*
	 * The emulator decodes some instructions that it cannot run, such as CMPXCHG16B, and
	 * raises #UD for them. The guest must not see that.
	 */
	kvm_clear_exception_queue(vcpu);
	*result = LOUVER_RESUME;
	return false;
}

/* Decodes the instruction at RIP. Returns whether it is a far call whose operand can be read. */
bool louver_decode_far_call(struct kvm_vcpu *vcpu, struct louver_far_call *call)
{
	const struct x86_emulate_ctxt *ctxt = vcpu->arch.emulate_ctxt;
	struct x86_exception fault;
	struct kvm_segment segment;

	if (x86_decode_emulated_instruction(vcpu, 0, NULL, 0) != EMULATION_OK || ctxt->opcode_len != 1)
		return false;
	call->next = ctxt->_eip;
	if (ctxt->b == OPCODE_FAR_CALL) {
		memcpy(&call->selector, ctxt->src.valptr + ctxt->op_bytes, sizeof(call->selector));
		return true;
	}
	if (ctxt->b != OPCODE_GROUP_5 || ctxt->modrm_reg != FAR_CALL_IN_GROUP || ctxt->src.type != OP_MEM)
		return false;
	vmx_get_segment(vcpu, &segment, ctxt->src.addr.mem.seg);
	return !kvm_read_guest_virt(vcpu, (u32)(segment.base + ctxt->src.addr.mem.ea + ctxt->op_bytes),
				    &call->selector, sizeof(call->selector), &fault);
}
