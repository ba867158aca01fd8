ENTRY(physical_start)
SECTIONS {
	. = 0xc0100000;
	.text : AT(0x100000) { *(.multiboot) *(.text*) }
	text_end = .;
	.data ALIGN(4096) : { *(.process) *(.rodata*) *(.data*) *(.bss*) }
	/DISCARD/ : { *(.note*) *(.eh_frame) }
}
physical_start = start - 0xc0000000;
