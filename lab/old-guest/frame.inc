/* For the entry code: how struct registers lies on the stack. */
#include "abi.h"

#define SAVED		72
#define FRAME_RIP	(SAVED + 16)
#define FRAME_CS	(SAVED + 24)
#define FRAME_FLAGS	(SAVED + 32)
#define FRAME_RSP	(SAVED + 40)

.macro each_register operation
	.set offset, 0
	.irp register, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi
	\operation \register
	.set offset, offset + 8
	.endr
.endm
.macro save register
	mov %\register, offset(%rsp)
.endm
.macro restore register
	mov offset(%rsp), %\register
.endm
