/* Brings each processor to 64-bit mode, the first by PVH and the others by SIPI. */
#include "abi.h"

#define LOW(symbol) ((symbol) - KERNEL_MAP)
#define TABLE 0x67
#define HUGE_PAGE 0x1e3

	.section .note.pvh, "a", @note
	.long 4, 8, 18			/* XEN_ELFNOTE_PHYS32_ENTRY */
	.asciz "Xen"
	.quad LOW(start32)

	.text
	.code16
	.globl trampoline, trampoline_end
trampoline:
	lgdtl %cs:boot_gdtr - trampoline
	mov $0x11, %eax
	mov %eax, %cr0
	ljmpl $8, $LOW(start32)
boot_gdtr:
	.word 4 * 8 - 1
	.long LOW(boot_gdt)
trampoline_end:

	.code32
start32:
	lgdt %cs:LOW(boot_gdtr)
	mov $0xa0, %eax			/* PAE, PGE */
	mov %eax, %cr4
	mov $LOW(boot_root), %eax
	mov %eax, %cr3
	mov $0xc0000080, %ecx
	mov $0x901, %eax		/* NXE, LME, SCE */
	xor %edx, %edx
	wrmsr
	mov $0x80010011, %eax
	mov %eax, %cr0
	ljmp $KERNEL_CS, $LOW(start64)

	.code64
start64:
	mov $1f, %rax
	jmp *%rax
1:	mov $LOW(reference_root), %eax
	mov %rax, %cr3
	xor %eax, %eax
	mov %eax, %ss
	mov $1, %edi
	lock xadd %edi, cpu_count(%rip)
	cmp $MAX_CPUS, %edi
	jae 2f
	imul $PAGE, %edi, %esp
	add $boot_stacks + PAGE, %rsp
	call start_cpu
2:	hlt
	jmp 2b

	.data
boot_gdt:
	.quad 0, 0x00cf9b000000ffff, 0x00af9b000000ffff, 0x00cf93000000ffff

	.balign PAGE
boot_root:
	.quad LOW(direct_table) + TABLE
	.fill 510, 8, 0
	.quad LOW(image_table) + TABLE
	.globl reference_root
reference_root:
	.fill 272, 8, 0
	.quad LOW(direct_table) + TABLE
	.fill 238, 8, 0
	.quad LOW(image_table) + TABLE
direct_table:
	.quad LOW(direct_directory) + TABLE
	.fill 511, 8, 0
image_table:
	.fill 510, 8, 0
	.quad LOW(image_directory) + TABLE, 0
image_directory:
	.fill 8, 8, 0
	.quad 0x1000000 + HUGE_PAGE
	.fill 503, 8, 0
direct_directory:
	.set frame, 0
	.rept 32
	.quad frame + (HUGE_PAGE & ~0x100)
	.set frame, frame + 0x200000
	.endr
	.fill 480, 8, 0

	.bss
	.balign PAGE
boot_stacks:
	.skip MAX_CPUS * PAGE
