// SPDX-License-Identifier: GPL-2.0-only
/*
 * Carries out a 32-bit process's call through a call gate, which is how Mach and old Unixes enter
 * their kernels. The processor cannot: the EPT of user mode lacks the TSS and the kernel's stack,
 * and must not show them even for one instruction. KVM's emulator knows no such gate.
 */
#include "run.h"

#define MAX_PARAMETERS	31
#define WRITABLE_DATA	0x2
#define CONFORMING	0x4
#define CODE		0x8
#define ACCESSED	0x1

struct call_gate {
	u16 offset_low, selector;
	u16 parameters: 5, zero: 3, type: 5, dpl: 2, present: 1;
	u16 offset_high;
} __packed;

/* What a call pushes on the kernel's stack, from the lowest address. The caller's ESP and SS follow its parameters. */
struct frame {
	u32 eip, cs, rest[MAX_PARAMETERS + 2];
};

static bool read_descriptor(struct louver_vcpu *lv, u16 selector, void *descriptor)
{
	struct louver_range table = selector & SEGMENT_TI_MASK ? lv->layout.ldt : lv->layout.gdt;

	return selector > SEGMENT_RPL_MASK && (selector | 7) < table.size &&
	       louver_read_virtual(lv->vcpu, table.base + (selector & ~7), descriptor, sizeof(u64));
}

/* Reads a 32-bit segment of ring 0. Returns false unless its type, under @mask, is @type. */
static bool read_segment(struct louver_vcpu *lv, u16 selector, u8 mask, u8 type, struct kvm_segment *segment)
{
	struct desc_struct found;

	if (!read_descriptor(lv, selector, &found) || !found.p || !found.s || found.dpl || !found.d ||
	    (found.type & mask) != type)
		return false;
	*segment = (struct kvm_segment){
		.base = get_desc_base(&found),
		.limit = found.g ? get_desc_limit(&found) << PAGE_SHIFT | ~PAGE_MASK : get_desc_limit(&found),
		.selector = selector & ~SEGMENT_RPL_MASK,
		.type = found.type | ACCESSED,
		.present = 1, .db = 1, .s = 1, .g = found.g,
	};
	return true;
}

/* Fills in @frame from the caller's registers and stack. Returns false, with @fault, if that cannot be read. */
static bool gather(struct kvm_vcpu *vcpu, unsigned int parameters, struct frame *frame,
		   struct x86_exception *fault)
{
	struct kvm_segment code, stack;
	u32 esp = kvm_rsp_read(vcpu);

	vmx_get_segment(vcpu, &code, VCPU_SREG_CS);
	vmx_get_segment(vcpu, &stack, VCPU_SREG_SS);
	frame->cs = code.selector;
	frame->rest[parameters] = esp;
	frame->rest[parameters + 1] = stack.selector;
	return !parameters || !kvm_read_guest_virt(vcpu, (u32)(stack.base + (stack.db ? esp : (u16)esp)),
						   frame->rest, parameters * sizeof(u32), fault);
}

static void enter(struct louver_vcpu *lv, const struct call_gate *gate, u32 next)
{
	const unsigned int size = (gate->parameters + 4) * sizeof(u32);
	struct kvm_vcpu *vcpu = lv->vcpu;
	struct frame frame = { .eip = next };
	struct kvm_segment code, stack;
	struct x86_exception fault = {};
	struct { u32 link, esp0, ss0; } tss;

	if (!read_segment(lv, gate->selector, CODE | CONFORMING, CODE, &code) ||
	    !louver_read_virtual(vcpu, lv->layout.tss.base, &tss, sizeof(tss)) ||
	    !read_segment(lv, tss.ss0, CODE | WRITABLE_DATA, WRITABLE_DATA, &stack)) {
		kvm_queue_exception_e(vcpu, GP_VECTOR, gate->selector & ~SEGMENT_RPL_MASK);
		return;
	}
	if (!gather(vcpu, gate->parameters, &frame, &fault) ||
	    kvm_write_guest_virt_system(vcpu, (u32)(stack.base + tss.esp0 - size), &frame, size, &fault)) {
		if (fault.vector == PF_VECTOR)
			kvm_inject_emulated_page_fault(vcpu, &fault);
		else
			kvm_queue_exception_e(vcpu, SS_VECTOR, 0);
		return;
	}

	vmx_set_segment(vcpu, &stack, VCPU_SREG_SS);
	vmx_set_segment(vcpu, &code, VCPU_SREG_CS);
	kvm_rsp_write(vcpu, tss.esp0 - size);
	kvm_rip_write(vcpu, gate->offset_low | (u32)gate->offset_high << 16);
	vmx_set_interrupt_shadow(vcpu, 0);
	vmx_set_rflags(vcpu, vmx_get_rflags(vcpu) & ~X86_EFLAGS_RF);
	if (vmx_get_rflags(vcpu) & X86_EFLAGS_TF)
		kvm_queue_exception_p(vcpu, DB_VECTOR, DR6_BS);
}

/* If the process's instruction is a call through a gate that is open to it, carries that out and returns true. */
bool louver_call_through_gate(struct louver_vcpu *lv)
{
	struct louver_far_call call;
	struct call_gate gate;

	if (lv->layout.levels > PT32E_ROOT_LEVEL || (vmx_get_rflags(lv->vcpu) & X86_EFLAGS_VM) ||
	    !louver_decode_far_call(lv->vcpu, &call) || !read_descriptor(lv, call.selector, &gate) ||
	    gate.type != GATE_CALL || gate.dpl != 3 || !gate.present)
		return false;
	/* The processor's own attempt may have ended in a fault. */
	kvm_clear_exception_queue(lv->vcpu);
	enter(lv, &gate, call.next);
	return true;
}
