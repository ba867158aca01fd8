/* What the programs of user mode share. */
#ifndef USER_H
#define USER_H

#include "abi.h"

static inline u64 call(int number, u64 argument)
{
	u64 result;

	asm volatile("syscall" : "=a"(result) : "a"(number), "D"(argument) : "rcx", "r8", "r9", "r11", "memory");
	return result;
}

static inline void expect(u64 got, u64 expected)
{
	if (got != expected)
		call(SYS_FAIL, got);
}

/* RAX and RCX are the registers that gates borrow. */
#define expect_event(instruction, seed, added) do {				\
	u64 rax = (seed), rcx = ~(seed);					\
										\
	asm volatile(instruction : "+a"(rax), "+c"(rcx) : "d"(USER_FRESH) : "memory");	\
	expect(rax, (seed) + (added));						\
	expect(rcx, ~(seed));							\
} while (0)

static inline void print(const char *text)
{
	while (*text)
		call(SYS_WRITE, *text++);
}

static inline void print_number(const char *label, u64 value)
{
	int shift = 60;

	print(label);
	print("0x");
	while (shift && !(value >> shift))
		shift -= 4;
	for (; shift >= 0; shift -= 4)
		call(SYS_WRITE, "0123456789abcdef"[(value >> shift) % 16]);
}

/* Returns the error code of the fault. */
static inline u64 touch(u64 address)
{
	u64 code = 0;

	asm volatile("testb $0, (%%rdi)" : "+a"(code) : "D"(address));
	return code;
}

static inline int same(const char *a, const char *b)
{
	while (*a && *a == *b)
		a++, b++;
	return *a == *b;
}

/* lab/hostile-guest */
int run_hostile(char *command);

#endif
