/* The kernel is loaded at 16 MiB, and user mode's one read-only image after it. */
KERNEL_MAP = 0xffffffff80000000;

SECTIONS
{
	user_image = 0x1200000;
	.user 0x400000 : AT(user_image) {
		user_start = .;
		*user.o(.text* .rodata*)
		user_end = .;
	}

	. = KERNEL_MAP + 0x1000000;
	.text : AT(ADDR(.text) - KERNEL_MAP) {
		text_start = .;
		*(.text*)
		. = ALIGN(4096);
		text_end = .;
	}
	.note : { *(.note.pvh) }
	.rodata : { *(.rodata*) }
	.data : { *(.data*) }
	.bss : { *(.bss*) }
	/DISCARD/ : { *(.note.*) *(.eh_frame) *(.comment) }
}
