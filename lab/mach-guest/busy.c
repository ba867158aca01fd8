/* A program for GNU Mach that never ends, so that its guest can be protected and audited while it runs. */
#include <testlib.h>

#include <mach.user.h>

int main(int argc, char **argv, int envc, char **envp)
{
	for (int round = 1;; round++) {
		vm_address_t page = 0;

		ASSERT_RET(vm_allocate(mach_task_self(), &page, vm_page_size, TRUE), "vm_allocate");
		ASSERT(!__atomic_exchange_n((int *)page, 1, __ATOMIC_SEQ_CST), "a fresh page was not empty");
		ASSERT_RET(vm_deallocate(mach_task_self(), page, vm_page_size), "vm_deallocate");
		msleep(10);
		if (round % 10 == 0)
			printf("round %d\n", round);
	}
}
