// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decides which entry gates one vCPU can use. An entry gate switches to the kernel's EPT and
 * jumps to the handler that user space's plan names, so that must be where the vCPU would have
 * gone anyway. The other entries to the kernel take a VM exit.
 */
#include "gates.h"

/* SYSCALL must lead to the planned address, and turn off interrupts and single-stepping. */
bool louver_fits_syscall_gate(const struct louver_plan *plan, const struct louver_layout *layout)
{
	const u64 masked = X86_EFLAGS_IF | X86_EFLAGS_TF;

	return !louver_is_32_bit(plan) && plan->syscall && plan->syscall == layout->lstar &&
	       (layout->syscall_mask & masked) == masked;
}

/* SYSENTER must lead to the planned address. It leaves TF alone, but KVM sees each #DB first. */
bool louver_fits_sysenter_gate(const struct louver_plan *plan, const struct louver_layout *layout)
{
	return plan->sysenter && plan->sysenter == layout->sysenter_eip;
}

bool louver_share_page(struct louver_range a, struct louver_range b)
{
	u64 first_a = a.base >> PAGE_SHIFT, first_b = b.base >> PAGE_SHIFT;

	return first_a < first_b + louver_pages_in(b) && first_b < first_a + louver_pages_in(a);
}

/* Whether @selector names a 32-bit segment that starts at 0 and has no end. A 32-bit gate's addresses need that. */
static bool is_flat(struct kvm_vcpu *vcpu, const struct louver_layout *layout, u16 selector)
{
	struct desc_struct segment;

	return !(selector & SEGMENT_TI_MASK) && (selector | 7) < layout->gdt.size &&
	       louver_read_virtual(vcpu, layout->gdt.base + (selector & ~7), &segment, sizeof(segment)) &&
	       !get_desc_base(&segment) && get_desc_limit(&segment) == 0xfffff && segment.g && segment.d &&
	       !segment.dpl;
}

/*
 * Whether any interrupt or exception can have a gate. For that, user mode gets copies of the
 * IDT and TSS (skeleton.c), which need whole pages to themselves. A 32-bit TSS also names the
 * ring-0 @stack_segment, which the copy must keep.
 */
bool louver_fits_event_gates(struct kvm_vcpu *vcpu, const struct louver_plan *plan,
			     const struct louver_layout *layout, u16 *stack_segment)
{
	struct louver_range idt = louver_used_idt(layout), tss = louver_tss_header(layout);
	const unsigned int ss0 = 8;

	*stack_segment = 0;
	if (!louver_is_kernel_address(plan, idt.base) || !louver_is_kernel_address(plan, tss.base) ||
	    layout->tss.size < tss.size || layout->tss.size > U16_MAX || louver_share_page(idt, tss) ||
	    louver_share_page(idt, layout->gdt) || louver_share_page(tss, layout->gdt))
		return false;
	return !louver_is_32_bit(plan) ||
	       (louver_read_virtual(vcpu, tss.base + ss0, stack_segment, sizeof(*stack_segment)) &&
		is_flat(vcpu, layout, *stack_segment));
}

/*
 * Whether the entry for @vector in the guest's @idt suits a gate, which runs on the ring-0 stack
 * with interrupts off, and must know what was pushed. INT n pushes no error code, so a vector
 * that has one must be closed to user mode.
 */
bool louver_fits_event_gate(struct kvm_vcpu *vcpu, const struct louver_plan *plan,
			    const struct louver_layout *layout, const void *idt, unsigned int vector)
{
	gate_desc real = {};

	memcpy(&real, idt + vector * louver_idt_stride(layout), louver_idt_stride(layout));
	return louver_may_gate(vector) && plan->handlers[vector] &&
	       plan->handlers[vector] == gate_offset(&real) &&
	       real.bits.p && real.bits.type == GATE_INTERRUPT && !real.bits.ist &&
	       !(real.bits.dpl && louver_pushes_error_code(vector)) &&
	       (!louver_is_32_bit(plan) || is_flat(vcpu, layout, real.segment));
}

/* Fills in which entry gates the plan in @trial would give the vCPU. */
void louver_report_fit(struct kvm_vcpu *vcpu, struct louver_trial *trial)
{
	void *idt __free(kfree) = kmalloc(PAGE_SIZE, LOUVER_GFP);
	struct louver_layout layout;
	u16 stack_segment;

	louver_read_layout(vcpu, &layout);
	trial->syscall_gate = louver_fits_syscall_gate(&trial->plan, &layout);
	trial->sysenter_gate = louver_fits_sysenter_gate(&trial->plan, &layout);
	if (louver_fits_event_gates(vcpu, &trial->plan, &layout, &stack_segment))
		louver_read_virtual(vcpu, layout.idt.base, idt, louver_used_idt(&layout).size);
	for (unsigned int vector = 0; vector < LOUVER_VECTORS; vector++)
		trial->event_gates[vector] = louver_fits_event_gate(vcpu, &trial->plan, &layout, idt, vector);
}
