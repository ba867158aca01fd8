# The self-test's guest: a kernel that enters and leaves as Linux does, and a process that does what the host asks.
#
# It is four pages, which layout.rs maps: the kernel's entry code, its other code, the process's code, and a page that
# both run. Each vCPU has a mailbox (mailbox.rs), to which R15 points in both modes. The kernel logs its registers there
# at each entry, and the process after each return, so the host can compare a protected run with a plain one.
#
# The kernel obeys its process, since both are ours:
#
#	RBX	the kernel's routine that a system call runs, or zero for a call that is being timed; for SYSENTER, R9
#	R13	how that call returns: one of BY_*
#	R14	where the process goes on after an exception, or after SYSENTER
#	R12	zero, or the root that a timed crossing loads, as KPTI would

.pushsection .rodata.louver_guest, "a"

.set .LUSER32_CS, 0x23
.set .LUSER_DS, 0x2b
.set .LUSER_CS, 0x33

.set .LBY_SYSRETQ, 0
.set .LBY_SYSRETL, 1
.set .LBY_SYSEXIT, 2
.set .LBY_IRETQ, 3

# The kernel's frame, from its stack pointer. It starts with the kind of entry and an error code.
.set .LFRAME_RIP, 16
.set .LFRAME_CS, 24
.set .LFRAME_FLAGS, 32
.set .LFRAME_RSP, 40

# A vCPU's data, from the kernel's GS base.
.set .LOWN_STACK, 0
.set .LUSER_STACK, 8

.set .LTRAP_FLAG, 0x100
.set .LINTERRUPT_FLAG, 0x200
# Interrupts, and each status flag but ZF, which the gates' mitigations would set.
.set .LODD_FLAGS, 0xa97

# A label that guest.rs can name.
.macro louver_label name
	.globl louver_guest_\name
	.hidden louver_guest_\name
louver_guest_\name:
.endm

# One of the kernel's, which it reaches as CET allows.
.macro louver_target name
louver_label \name
	endbr64
.endm

.macro louver_kernel_address name, register
	movabs $({KERNEL} + louver_guest_\name - louver_guest_start), \register
.endm

# Appends a record to the log: the stack pointer, RAX, RCX, the caller, and the frame above that.
.macro louver_logger
	push %rcx
	push %rax
	push %rsp
	push %rsi
	push %rdi
	lea 16(%rsp), %rsi
	mov {LOG_END}(%r15), %rdi
	mov ${RECORD_WORDS}, %ecx
	rep movsq
	mov %rdi, {LOG_END}(%r15)
	pop %rdi
	pop %rsi
	pop %rax
	pop %rax
	pop %rcx
	ret
.endm

.macro louver_switch_root
	test %r12, %r12
	jz 9f
	mov %r12, %cr3
9:
.endm

.macro louver_event name, vector, has_error_code=0
louver_target \name
.if !\has_error_code
	push $0
.endif
	push $\vector
	jmp .Levent
.endm

# A gate takes a return over by a jump, which needs an instruction of five bytes to replace.
.macro louver_iretq
	.byte 0x0f, 0x1f, 0x44, 0, 0
	iretq
.endm

# ---- The kernel's entry code ----

.balign 16
louver_label start
louver_target syscall_entry
	swapgs
	mov %rsp, %gs:.LUSER_STACK
	mov %gs:.LOWN_STACK, %rsp
	test %rbx, %rbx
	jnz 1f
	louver_switch_root
	louver_switch_root
	mov %gs:.LUSER_STACK, %rsp
	swapgs
	sysretq

1:	push $.LUSER_DS
	push %gs:.LUSER_STACK
	push %r11
	push $.LUSER_CS
	push %rcx
	push $0
	push ${SYSCALL}
	jmp .Lsystem_call

louver_target sysenter_entry
	swapgs
	mov %r9, %rbx
	push $.LUSER_DS
	push %rbp
	pushfq
	orq $.LINTERRUPT_FLAG, (%rsp)
	push $.LUSER32_CS
	push %r14
	push $0
	push ${SYSENTER}
.Lsystem_call:
	call .Lkernel_log
	call *%rbx
	cmp $.LBY_IRETQ, %r13
	je .Liretq
	cmp $.LBY_SYSEXIT, %r13
	je .Lsysexit
	mov .LFRAME_RIP(%rsp), %rcx
	mov .LFRAME_FLAGS(%rsp), %r11
	cmp $.LBY_SYSRETL, %r13
	je .Lsysretl
	mov .LFRAME_RSP(%rsp), %rsp
	swapgs
	sysretq
.Lsysretl:
	mov .LFRAME_RSP(%rsp), %rsp
	swapgs
	sysretl
.Lsysexit:
	andq $~.LINTERRUPT_FLAG, .LFRAME_FLAGS(%rsp)
	push .LFRAME_FLAGS(%rsp)
	popfq
	mov .LFRAME_RIP(%rsp), %rdx
	mov .LFRAME_RSP(%rsp), %rcx
	swapgs
	sti
	sysexitl

louver_event divide_entry, 0
louver_event debug_entry, 1
louver_event undefined_entry, 6
louver_event protection_entry, 13, 1
louver_event page_fault_entry, 14, 1
louver_event software_entry, {SOFTWARE_VECTOR}
.Levent:
	call .Lkernel_log
	testb $3, .LFRAME_CS(%rsp)
	jz .Lpanic
	swapgs
	mov %r14, .LFRAME_RIP(%rsp)
	andq $~.LTRAP_FLAG, .LFRAME_FLAGS(%rsp)
.Liretq:
	lea .LFRAME_RIP(%rsp), %rsp
	swapgs
	louver_iretq

.Lpanic:
	out %al, ${PANIC_PORT}
	jmp .Lpanic

louver_target timed_entry
	swapgs
	louver_switch_root
	louver_switch_root
	swapgs
	louver_iretq

# These two may come at any instruction, so they are only counted.
louver_target nmi_entry
	incq {NMIS}(%r15)
	jmp 1f
louver_target device_entry
	incq {INTERRUPTS}(%r15)
	push %rax
	push %rcx
	push %rdx
	mov $0x80b, %ecx		# the x2APIC's end of interrupt
	xor %eax, %eax
	xor %edx, %edx
	wrmsr
	pop %rdx
	pop %rcx
	pop %rax
1:	push %rax
	louver_kernel_address start, %rax
	cmp %rax, 8(%rsp)
	jae 2f
	testb $3, 16(%rsp)
	jnz 2f
	mov 8(%rsp), %rax		# The gates lie below the kernel's code.
	mov %rax, {STRAY}(%r15)
2:	pop %rax
	louver_iretq

# ---- The kernel's other code ----

.org louver_guest_start + 0x1000, 0xcc
louver_label boot
	mov $0x80f, %ecx		# Turn the x2APIC on.
	mov $0x1ff, %eax
	xor %edx, %edx
	wrmsr
	mov %rsp, %gs:.LOWN_STACK
	push $.LUSER_DS
	lea 0x1000(%r15), %rax		# The process's stack is the end of its mailbox.
	push %rax
	push $.LODD_FLAGS
	push $.LUSER_CS
	push $({USER} + .Lserve - louver_guest_start)
	swapgs
	iretq

.Lkernel_log:
	louver_logger

louver_target yield
	out %al, ${YIELD_PORT}
louver_target nothing
	ret

louver_target store
	mov %rsi, (%rdi)
	ret

louver_target load
	mov (%rdi), %rax
	ret

louver_target load_root
	mov %rdi, %cr3
	ret

# Writes EDI to IA32_SPEC_CTRL, and returns what it then reads there.
louver_target use_spec_ctrl
	mov $0x48, %ecx
	mov %edi, %eax
	xor %edx, %edx
	wrmsr
	not %eax
	rdmsr
	ret

# Turns on CET's tracking of indirect branches, as Linux does.
louver_target track_branches
	mov %cr4, %rax
	bts $23, %rax
	mov %rax, %cr4
	mov $0x6a2, %ecx		# IA32_S_CET
	mov $4, %eax
	xor %edx, %edx
	wrmsr
	ret

# Copies a page from RSI to RDI.
louver_target copy_page
	mov $512, %ecx
	rep movsq
	ret

# ---- The process ----

.org louver_guest_start + 0x2000, 0xcc
# Yields to the host, and runs the routine that it then finds in the mailbox, for ever.
.Lserve:
	louver_kernel_address yield, %rbx
	mov $.LBY_SYSRETQ, %r13d
	syscall
	mov {ARGUMENTS}(%r15), %rdi
	mov {ARGUMENTS} + 8(%r15), %rsi
	mov {ARGUMENTS} + 16(%r15), %rdx
	xor %r12d, %r12d
	call *{ROUTINE}(%r15)
	mov %rax, {RESULT}(%r15)
	jmp .Lserve

# Has the kernel run its routine at RDX.
louver_label in_kernel
	mov %rdx, %rbx
	syscall
	ret

# Starts a routine that makes one crossing, which ends at \resume. The registers that gates borrow get odd values.
.macro louver_crossing name, return=0, resume=.Lreturned
louver_label \name
	louver_kernel_address nothing, %rbx
	mov $\return, %r13d
	lea \resume(%rip), %r14
	mov %rsp, %rbp
	mov %rdi, %r8			# Only R8 to R15 are sure to outlast 32-bit mode whole.
	mov %rbx, %r9
	mov $0x1234abcd, %eax
	mov $0x5678fedc, %ecx
	push $.LODD_FLAGS
	popfq
.endm

.macro louver_to_32_bits
	push $.LUSER32_CS
	push $({USER} + 1f - louver_guest_start)
	lretq
1:
.endm

louver_crossing syscall_sysretq, .LBY_SYSRETQ
	syscall
	jmp .Lreturned
louver_crossing syscall_iretq, .LBY_IRETQ
	syscall
	jmp .Lreturned
louver_crossing sysenter_sysretl, .LBY_SYSRETL, .Lreturned_in_32_bits
	louver_to_32_bits
	sysenter
louver_crossing sysenter_sysexit, .LBY_SYSEXIT, .Lreturned_in_32_bits
	louver_to_32_bits
	sysenter
louver_crossing int
	int ${SOFTWARE_VECTOR}
louver_crossing int_in_32_bits, 0, .Lreturned_in_32_bits
	louver_to_32_bits
	int ${SOFTWARE_VECTOR}
louver_crossing divide
	divl .Lzero(%rip)
louver_crossing undefined
	ud2
# KVM itself takes each #UD, so only this passes through that vector's gate.
louver_crossing undefined_vector
	int $6
louver_crossing privileged
	hlt
louver_crossing page_fault
	movb $0, 0
louver_crossing single_step
	push $(.LODD_FLAGS | .LTRAP_FLAG)
	popfq
	nop
	ud2
louver_crossing device_vector
	int ${DEVICE_VECTOR}
	jmp .Lreturned
# Changes to the root in RSI.
louver_crossing other_root, .LBY_SYSRETQ
	louver_kernel_address load_root, %rbx
	xchg %rdi, %rsi
	syscall
	xchg %rdi, %rsi
	jmp .Lreturned

.Lreturned_in_32_bits:
.code32
	ljmp $.LUSER_CS, $({USER} + 1f - louver_guest_start)
.code64
1:	mov %eax, %eax			# Their upper halves are undefined by now.
	mov %ecx, %ecx
	mov %esp, %esp
	mov %r8, %rdi
.Lreturned:
	push $0
	push %rbp
	pushfq
	push $0
	push $0
	push $0
	push ${RETURNED}
	call .Luser_log
	add $56, %rsp

# Reads the byte at RDI. All that the host learns is the page fault's error code, from the log.
louver_label probe
	lea 1f(%rip), %r14
	movzbl (%rdi), %eax
1:	ret

.Lzero:
	.long 0

.Luser_log:
	louver_logger

# Reads the page at RSI, and stays in user mode until the host lets it go on to probe RDI.
louver_label wait_and_probe
	mov (%rsi), %rax
	movq $1, {IS_WAITING}(%r15)
1:	pause
	cmpq $0, {IS_WAITING}(%r15)
	jne 1b
	jmp louver_guest_probe

# Returns the TSC's ticks over RDI crossings. RSI is the root for R12.
.macro louver_timer name, instruction:vararg
louver_label \name
	xor %ebx, %ebx
	mov %rsi, %r12
	lfence
	rdtsc
	mov %eax, %esi
1:	\instruction
	dec %rdi
	jnz 1b
	lfence
	rdtsc
	sub %esi, %eax
	ret
.endm

louver_timer time_syscalls, syscall
louver_timer time_interrupts, int ${TIMED_VECTOR}

# ---- The page that both run ----

.org louver_guest_start + 0x3000, 0xcc
louver_target shared
	ret

# Runs VMFUNC with function EDX and index ESI, and then probes RDI without leaving this page.
louver_label vmfunc_and_probe
	lea 1f(%rip), %r14
	mov %edx, %eax
	mov %esi, %ecx
	vmfunc
1:	lea 2f(%rip), %r14
	movzbl (%rdi), %eax
2:	ret

.org louver_guest_start + 0x4000, 0xcc
.popsection
