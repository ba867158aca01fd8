/*
 * The ways in and out, in the manner of 64-bit Windows: the frame is built by pushes and reached through a biased RBP,
 * SYSRET's stack comes from R8, and user mode and the kernel have an IRET each.
 */
#include "frame.inc"

#if WINDOWS_SHAPED
#define BIAS	0x80

	.text
	.globl system_call, event, return_to_user, padding
system_call:
	swapgs
	mov %rsp, %gs:CPU_USER_RSP
	mov %gs:CPU_KERNEL_STACK, %rsp
	push $USER_DS
	push %gs:CPU_USER_RSP
	push %r11
	push $USER_CS
	push %rcx
	push %rbp
	sub $SAVED + 8, %rsp
	each_register save
	lea -BIAS(%rsp), %rbp
	sti
	mov %rsp, %rdi
	call handle_syscall
	cli
	each_register restore
	mov BIAS + FRAME_RSP(%rbp), %r8
	mov BIAS + SAVED + 8(%rbp), %r9
	mov BIAS + FRAME_RIP(%rbp), %rcx
	mov BIAS + FRAME_FLAGS(%rbp), %r11
	{load} mov %r9, %rbp
	{load} mov %r8, %rsp
	swapgs
	sysretq

event:
	sub $SAVED, %rsp
	each_register save
	testb $1, FRAME_CS(%rsp)
	jz 1f
	swapgs
	mov %rsp, %rdi
	call handle_event
return_to_user:
	each_register restore
	sub $BIAS, %rsp
	add $BIAS + FRAME_RIP, %rsp
	swapgs
	iretq
padding:
	int3
1:	mov %rsp, %rdi
	call handle_event
	each_register restore
	add $FRAME_RIP, %rsp
	iretq
#endif
