// SPDX-License-Identifier: GPL-2.0-only
/*
 * Carries out a guest kernel's LLDT, which comes at each switch to or from a process that has an
 * LDT. It has to exit, since user mode's page tables must map that LDT and no other. Stepping it
 * would take a second exit, and then all those tables would be built anew.
 */
#include <linux/bitfield.h>

#include "run.h"

/* In the VMX instruction information of an exit for LDTR or TR. */
#define OPERAND_REGISTER	GENMASK(6, 3)
#define OPERAND_IS_REGISTER	BIT(10)
#define IDENTITY		GENMASK(29, 28)
#define IDENTITY_LLDT		2

/* Reads the descriptor of @segment's selector. Returns false if LLDT might fault on it. */
static bool read_descriptor(struct louver_vcpu *lv, struct kvm_segment *segment)
{
	unsigned int offset = segment->selector & ~7, size = louver_idt_stride(&lv->layout);
	struct ldttss_desc entry = {};

	if ((segment->selector & SEGMENT_TI_MASK) || offset + size > lv->layout.gdt.size ||
	    !louver_read_virtual(lv->vcpu, lv->layout.gdt.base + offset, &entry, size) ||
	    entry.type != DESC_LDT || !entry.p || entry.g || entry.zero0 || entry.zero1)
		return false;

	segment->base = entry.base0 | entry.base1 << 16 | (u64)entry.base2 << 24 | (u64)entry.base3 << 32;
	segment->limit = entry.limit0 | entry.limit1 << 16;
	segment->type = DESC_LDT;
	segment->dpl = entry.dpl;
	segment->present = true;
	return segment->base >= lv->kernel_base;
}

/* If the last exit was for a plain LLDT, loads the LDT and returns true. The caller skips the instruction. */
bool louver_load_ldt(struct louver_vcpu *lv)
{
	u32 info = vmcs_read32(VMX_INSTRUCTION_INFO);
	struct kvm_segment segment = {};

	if (louver_exit_reason(lv->vcpu) != EXIT_REASON_LDTR_TR || FIELD_GET(IDENTITY, info) != IDENTITY_LLDT ||
	    !(info & OPERAND_IS_REGISTER) || vmx_get_cpl(lv->vcpu))
		return false;
	segment.selector = kvm_register_read(lv->vcpu, FIELD_GET(OPERAND_REGISTER, info));
	segment.unusable = segment.selector <= SEGMENT_RPL_MASK;
	if (!segment.unusable && !read_descriptor(lv, &segment))
		return false;
	vmx_set_segment(lv->vcpu, &segment, VCPU_SREG_LDTR);

	guard(mutex)(&lv->vm->lock);
	/* A skeleton that is out of date may name tables that have gone. */
	if (lv->generation != lv->vm->generation ||
	    !louver_skeleton_change_ldt(lv, (struct louver_range){ segment.base, segment.unusable ? 0 : segment.limit + 1 }))
		lv->must_rebuild = true;
	return true;
}
