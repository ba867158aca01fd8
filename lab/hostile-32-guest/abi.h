/*
 * A hostile 32-bit kernel in the last GiB, with PAE if WITH_PAE is 1. Its one process reads the
 * kernel again and again, and reports each fault's error code by a system call.
 */
#define KERNEL_BASE	0xc0000000
#define PAGE		4096
#define PROCESS		0x400000
#define PROCESS_STACK	(PROCESS + 2 * PAGE)

#define KERNEL_CS	0x08
#define KERNEL_DS	0x10
#define USER_CS		0x1b
#define USER_DS		0x23
#define TSS_SELECTOR	0x28
#define LDT_SELECTOR	0x30
#define GATE_SELECTOR	0x3b

#define FIRST_PARAMETER	0x1111
#define LAST_PARAMETER	0x2222
/* In EBX: the next call through the gate is to be interrupted. */
#define WITH_INTERRUPT	2
