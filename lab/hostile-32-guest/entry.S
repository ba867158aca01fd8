/* The start, the ways in and out, and the process. */
#include "abi.h"

#define MULTIBOOT	0x1badb002

	.section .multiboot, "a"
	.long MULTIBOOT, 0, -MULTIBOOT

	.text
	.globl start, event_stubs, gate_entry, process
start:
	mov $stack_top - KERNEL_BASE, %esp
	call turn_paging_on
	add $KERNEL_BASE, %esp
	mov $1f, %eax
	jmp *%eax
1:	sub $17 * 4, %esp
	push %esp
	call set_up
	jmp leave

#include "../old-guest/stubs.inc"

event:
	push %es
	push %ds
	pusha
	mov $USER_DS, %eax
	mov %eax, %ds
	mov %eax, %es
	push %esp
	call handle_event
leave:
	/* The one instruction that a jump fits in, so a gate takes all that follows. */
	{disp32} lea 4(%esp), %esp
	popa
	pop %ds
	pop %es
	add $8, %esp
	iret

/* Returns the difference of its two parameters, and of its stack pointer from where that should be. */
gate_entry:
	mov 8(%esp), %eax
	sub 12(%esp), %eax
	add %esp, %eax
	sub $stack_top - 6 * 4, %eax
	lret $8

	.section .process, "a"
process:
	xor %eax, %eax
	testb $0, KERNEL_BASE + 0x80000
	int $0x80
	test %ebx, %ebx
	jz process
	push $FIRST_PARAMETER
	push $LAST_PARAMETER
	cmp $WITH_INTERRUPT, %ebx
	jne 1f
	/* The interrupt that is pending comes after the next instruction. */
	sti
1:	lcall $GATE_SELECTOR, $0
	int $0x80
	jmp process
	.balign PAGE

	.bss
	.skip 2 * PAGE
	.globl stack_top
stack_top:
