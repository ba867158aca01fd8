/* The smallest VMs: a few instructions in real mode. They need the kvm_intel module. */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "probe.h"

#define RESET_VECTOR	0xfffffff0
#define HLT		0xf4
#define MAX_LEAVES	256

static uint8_t rom[PAGE] __attribute__((aligned(PAGE)));

/* Returns the vCPU of a VM that has only the ROM, and all that KVM offers in CPUID. */
static int make_vm(struct kvm_run **run)
{
	static struct {
		struct kvm_cpuid2 head;
		struct kvm_cpuid_entry2 leaves[MAX_LEAVES];
	} cpuid = { .head.nent = MAX_LEAVES };
	struct kvm_userspace_memory_region region = {
		.guest_phys_addr = RESET_VECTOR / PAGE * PAGE,
		.memory_size = PAGE,
		.userspace_addr = (uintptr_t)rom,
	};
	int kvm = open("/dev/kvm", O_RDWR), vm = ioctl(kvm, KVM_CREATE_VM, 0), vcpu = ioctl(vm, KVM_CREATE_VCPU, 0);

	*run = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, vcpu, 0);
	if (*run == MAP_FAILED || ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region) ||
	    ioctl(kvm, KVM_GET_SUPPORTED_CPUID, &cpuid) || ioctl(vcpu, KVM_SET_CPUID2, &cpuid))
		err(2, "/dev/kvm");
	return vcpu;
}

/* Prints whether one HLT ran, and then keeps the VM for a while. */
int run_nested_vm(long seconds)
{
	struct kvm_run *run;
	int vcpu = make_vm(&run);

	rom[RESET_VECTOR % PAGE] = HLT;
	if (ioctl(vcpu, KVM_RUN, 0))
		err(2, "KVM_RUN");
	if (run->exit_reason != KVM_EXIT_HLT && run->exit_reason != KVM_EXIT_FAIL_ENTRY)
		errx(2, "the VM exited for reason %u", run->exit_reason);
	puts(run->exit_reason == KVM_EXIT_HLT ? "ran" : "refused");
	fflush(stdout);
	sleep(seconds);
	return 0;
}

/* In each round the VM writes a value to IA32_SPEC_CTRL, runs on for a while, and must read that value back. */
int use_nested_spec_ctrl(long rounds)
{
	static const uint8_t code[] = {
		0x0f, 0x30,		/* wrmsr */
		0x4b, 0x75, 0xfd,	/* 1: dec %bx; jnz 1b */
		0xf7, 0xd0,		/* not %ax */
		0x0f, 0x32,		/* rdmsr */
		HLT,
	};
	struct kvm_run *run;
	int vcpu = make_vm(&run);

	memcpy(rom + RESET_VECTOR % PAGE, code, sizeof(code));
	for (long round = 0; round < rounds; round++) {
		const unsigned int value = round % 3;
		struct kvm_regs regs = { .rip = RESET_VECTOR & 0xffff, .rax = value, .rbx = 5000, .rcx = 0x48, .rflags = 2 };

		if (ioctl(vcpu, KVM_SET_REGS, &regs) || ioctl(vcpu, KVM_RUN, 0) || ioctl(vcpu, KVM_GET_REGS, &regs))
			err(2, "KVM_RUN");
		if (run->exit_reason != KVM_EXIT_HLT || regs.rax != value)
			errx(2, "the VM wrote %u, and exited for reason %u with %llu", value, run->exit_reason, regs.rax);
		if (round == 0)
			puts("running");
		fflush(stdout);
	}
	return 0;
}
