// SPDX-License-Identifier: GPL-2.0-only
/* Makes and frees the state that Louver keeps for a VM. */
#include "life.h"

/* Returns the VM's state, made on first use, or NULL without memory. It lasts as long as the VM. */
struct louver_vm *louver_vm_get(struct kvm *kvm)
{
	struct louver_vm *vm;

	guard(mutex)(&kvm->lock);
	vm = to_louver_vm(kvm);
	if (vm)
		return vm;

	vm = kzalloc(sizeof(*vm), GFP_KERNEL_ACCOUNT);
	if (!vm)
		return NULL;
	vm->kvm = kvm;
	sema_init(&vm->control, 1);
	vm->next_search = jiffies;
	mutex_init(&vm->lock);
	init_waitqueue_head(&vm->wakeup);
	xa_init_flags(&vm->frames, XA_FLAGS_ACCOUNT);
	xa_init_flags(&vm->granted, XA_FLAGS_ACCOUNT);
	xa_init_flags(&vm->suspects, XA_FLAGS_ACCOUNT);
	louver_root_init(&vm->reference);
	INIT_LIST_HEAD(&vm->grants);
	INIT_LIST_HEAD(&vm->known);
	louver_set_vm(kvm, vm);
	return vm;
}

/* Called before the vCPUs and the MMU go. Guest memory may be gone already, and is not read. */
void louver_vm_destroy(struct kvm *kvm)
{
	struct louver_vm *vm = to_louver_vm(kvm);

	if (!vm)
		return;
	scoped_guard(mutex, &vm->lock) {
		louver_gates_remove(vm);
		louver_forget(vm);
		louver_stand_ins_free(vm);
	}
	louver_set_vm(kvm, NULL);
	xa_destroy(&vm->frames);
	xa_destroy(&vm->granted);
	kfree(vm);
}
