// SPDX-License-Identifier: GPL-2.0-only
/*
 * Emulates port I/O by a guest's process. The processor checks the permission in the TSS's I/O
 * bitmap. But the EPT of user mode lacks the real TSS, and must not show it even for a single
 * instruction. So KVM's emulator checks the permission, and does the access.
 */
#include "kvm.h"

static bool is_string_access(const struct x86_emulate_ctxt *ctxt)
{
	return (ctxt->b & 0xfc) == 0x6c;
}

/* Decodes the instruction at RIP, and returns whether it is IN, OUT, INS or OUTS. */
bool louver_decode_port_access(struct kvm_vcpu *vcpu)
{
	const struct x86_emulate_ctxt *ctxt = vcpu->arch.emulate_ctxt;

	louver_request_l1_flush(vcpu);
	return x86_decode_emulated_instruction(vcpu, 0, NULL, 0) == EMULATION_OK &&
	       ctxt->opcode_len == 1 && (is_string_access(ctxt) || (ctxt->b & 0xf4) == 0xe4);
}

static int trap_single_step(struct kvm_vcpu *vcpu)
{
	kvm_queue_exception_p(vcpu, DB_VECTOR, DR6_BS);
	return 1;
}

/* Emulates what louver_decode_port_access() has just decoded. Returns as an exit handler does. */
int louver_emulate_port_access(struct kvm_vcpu *vcpu)
{
	const struct x86_emulate_ctxt *ctxt = vcpu->arch.emulate_ctxt;
	int r = kvm_emulate_instruction(vcpu, EMULTYPE_NO_DECODE);

	/*
	 * The emulator drops the single-step trap of a write that goes to user space. Stock
	 * KVM emulates only the string forms, so OUT must get its trap, and OUTS must not.
	 */
	if (!r && ctxt->tf && !is_string_access(ctxt) && vcpu->run->exit_reason == KVM_EXIT_IO &&
	    !vcpu->arch.complete_userspace_io)
		vcpu->arch.complete_userspace_io = trap_single_step;
	return r;
}
