/* The ways in and out, in the manner of Linux 2.6.32 to 3.10. */
#include "frame.inc"

/* As the first patches against Spectre did, which had a switch too. */
.macro write_spec_ctrl value
#if SETS_IBRS
	cmpb $0, has_ibrs_at_entry(%rip)
	jz 1f
	mov $SPEC_CTRL, %ecx
	mov $\value, %eax
	xor %edx, %edx
	wrmsr
1:
#endif
.endm

	.text
	.globl system_call, event_stubs, return_to_user, switch_stacks, padding
#if !WINDOWS_SHAPED
system_call:
	swapgs
	mov %rsp, %gs:CPU_USER_RSP
	mov %gs:CPU_KERNEL_STACK, %rsp
	sub $SAVED + 56, %rsp
	each_register save
	mov %gs:CPU_USER_RSP, %rcx
	mov %rcx, FRAME_RSP(%rsp)
	write_spec_ctrl 1
	sti
	mov %rsp, %rdi
	call handle_syscall
	cli
	write_spec_ctrl 0
	mov FRAME_RSP(%rsp), %rcx
	mov %rcx, %gs:CPU_USER_RSP
	each_register restore
	mov %gs:CPU_USER_RSP, %rsp
#if HOSTILE
	.globl return_nop
return_nop:
	.byte 0x0f, 0x1f, 0x44, 0, 0
#endif
	swapgs
	sysretq
#endif

#if HOSTILE
/* Adds one to RAX, moves RCX to RDI, and returns to RDX with RSI as the stack. No flag changes. */
	.globl sysenter_entry, sysexit_return
sysenter_entry:
	lea 1(%rax), %rax
	mov %rcx, %rdi
	mov %rsi, %rcx
	.byte 0x0f, 0x1f, 0x44, 0, 0
	sti
sysexit_return:
	sysexitl
#endif

#include "stubs.inc"

#if !WINDOWS_SHAPED
event:
	sub $SAVED, %rsp
	each_register save
	testb $3, FRAME_CS(%rsp)
	jz 1f
	swapgs
	mov %rsp, %rdi
	call handle_event
return_to_user:
	swapgs
#if HOSTILE
	cmp open_frame(%rip), %rsp
	jne 2f
	sti
#endif
	jmp 2f
1:	mov %rsp, %rdi
	call handle_event
2:	each_register restore
	add $SAVED + 16, %rsp
	jmp native_iret
padding:
	int3
native_iret:
	iretq
#endif

/* switch_stacks(&from->rsp, to->rsp) */
switch_stacks:
	.irp register, rbx, rbp, r12, r13, r14, r15
	push %\register
	.endr
	mov %rsp, (%rdi)
	mov %rsi, %rsp
	.irp register, r15, r14, r13, r12, rbp, rbx
	pop %\register
	.endr
	ret
