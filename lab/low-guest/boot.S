/*
 * A 32-bit kernel at 1 MiB, which cannot be isolated. With IN_V86_MODE, its only process runs as
 * under a DOS memory manager, and the IRET that starts it reads no descriptor.
 */
#define MULTIBOOT	0x1badb002
#define USER_HUGE_PAGE	0x87
#define TSS_SELECTOR	8
#define USER_CS		0x13
#define USER_SS		0x1b
#define V86_FLAGS	0x20002
#define TOP_SEGMENT	0xffff

	.text
	.long MULTIBOOT, 0, -MULTIBOOT

	.globl _start
_start:
	mov $stack_top, %esp
	mov $directory, %eax
	mov %eax, %cr3
	mov $0x10, %eax			/* PSE */
	mov %eax, %cr4
	mov $0x80000011, %eax		/* PG, ET, PE */
	mov %eax, %cr0

	lgdt gdtr
	mov $TSS_SELECTOR, %eax
	ltr %ax

#ifdef IN_V86_MODE
	.rept 6				/* GS, FS, DS, ES, SS and ESP */
	push $0
	.endr
	push $V86_FLAGS
	push $TOP_SEGMENT
	push $process - 16 * TOP_SEGMENT
#else
	push $USER_SS
	push $0
	pushf
	push $USER_CS
	push $process
#endif
	iret

	.code16
process:
	jmp process

gdt:
	/* The TSS lies at 2 MiB. Nothing reads it, since the process is never interrupted. */
	.quad 0, 0x0000892000000067, 0x00cffb000000ffff, 0x00cff3000000ffff
gdtr:
	.word 4 * 8 - 1
	.long gdt

	.skip 64
stack_top:

	.balign 4096
directory:
	.long USER_HUGE_PAGE
	.skip 4092
