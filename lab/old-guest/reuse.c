/* Runs a page in the kernel, and then gives it to user mode, as kernels do with code that they free. */
#include "kernel.h"

#define RETURN		0xc3
#define NOP_AND_VMFUNC	0xd4010f90
/* popcnt %edi, %edx, which KVM's emulator lacks. */
#define POPCNT		0xd7b80ff3

static void run_as_kernel(u64 code)
{
	asm volatile("cli");
	((void (*)(u64 *))code)(&secret);
	asm volatile("sti");
}

/* The page gets XMM0, and the page before it the x87's registers. */
static void write_by_fxsave(volatile uint32_t *code)
{
	const uint32_t xmm0 = 160;
	u64 scratch;

	asm volatile("mov %%cr4, %0; bts $9, %0; mov %0, %%cr4" : "=r"(scratch));	/* OSFXSR */
	asm volatile("movd %0, %%xmm0; fxsave (%1)" : : "r"(READ_AND_RETURN), "r"((u64)code - xmm0) : "memory");
}

static void refill(enum reuse how, volatile uint32_t *code)
{
	if (how == REUSE_ALIAS || how == REUSE_READ_ONLY)
		*code = READ_AND_RETURN;
	else if (how == REUSE_READ_ONLY_BY_FXSAVE)
		write_by_fxsave(code);
	else if (HOSTILE && (how == REUSE_BY_DMA || how == REUSE_READ_ONLY_BY_DMA))
		refill_by_dma((void *)code);
}

/*
 * The page ends up reading from RDI, and the one before it ends with VMFUNC.
 *
 * As a module it is unmapped first. Through the direct map or as read-only text it stays
 * mapped, as freed boot code does. A loader runs it where it is a user page already.
 */
void reuse_code_page(enum reuse how)
{
	static u64 read_only_text = MODULES;
	uint8_t *before = new_page();
	volatile uint32_t *code = new_page();
	u64 frame = physical((void *)code);

	map(current()->root, USER_CODE, physical(before) | USER_PAGE);
	map(current()->root, USER_CODE + PAGE, 0);
	*code = how == REUSE_MODULE ? READ_AND_RETURN : RETURN;

	if (how == REUSE_ALIAS) {
		run_as_kernel((u64)code);
	} else if (how == REUSE_USER_PAGE) {
		code[0] = POPCNT;
		code[1] = READ_AND_RETURN;
		map(current()->root, USER_CODE + PAGE, frame | USER_PAGE);
		run_as_kernel(USER_CODE + PAGE);
	} else if (how >= REUSE_READ_ONLY) {
		read_only_text += 2 * PAGE;
		map(reference_root, read_only_text, frame | (KERNEL_PAGE & ~WRITABLE));
		run_as_kernel(read_only_text);
	} else {
		map(reference_root, MODULES, frame | KERNEL_PAGE);
		run_as_kernel(MODULES);
		map(reference_root, MODULES, 0);
	}
	refill(how, code);
	*(uint32_t *)(before + PAGE - 4) = NOP_AND_VMFUNC;
	map(current()->root, USER_CODE + PAGE, frame | USER_PAGE);
}
