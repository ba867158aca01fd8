// SPDX-License-Identifier: GPL-2.0-only
/* /dev/louver. KVM's own ioctls serve only the VM's process; these serve its operator. */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/file.h>
#include <linux/kthread.h>
#include <linux/miscdevice.h>

#include "louver.h"
#include "x86.h"

#define PROTECTION_NEEDS (LOUVER_HOST_EPT | LOUVER_HOST_TDP_MMU | LOUVER_HOST_PLAIN_VMX | \
			  LOUVER_HOST_UNRESTRICTED_GUEST | LOUVER_HOST_DESCRIPTOR_EXITS)
#define GATES_NEED	 (LOUVER_HOST_VMFUNC | LOUVER_HOST_EXECUTE_ONLY)

/* An open file that has been bound. Its reference to the VM's file keeps the VM. */
struct binding {
	struct file *vm_file;
	struct louver_vm *vm;
	/* Under vm->control. */
	bool holding;
	unsigned long held_until;
};

struct call {
	struct work_struct work;
	struct binding *binding;
	unsigned int command;
	void *argument;
	int result;
};

static u32 host_features(void)
{
	bool vmfunc = cpu_has_vmx_vmfunc() &&
		      (__rdmsr(MSR_IA32_VMX_VMFUNC) & VMX_VMFUNC_EPTP_SWITCHING);
	bool plain = cpu_has_virtual_nmis() && !kvm_is_using_evmcs() &&
		     louver_views_flush_by_request() && !allow_smaller_maxphyaddr;

	return (enable_ept ? LOUVER_HOST_EPT : 0) |
	       (louver_views_available() ? LOUVER_HOST_TDP_MMU : 0) |
	       (enable_unrestricted_guest ? LOUVER_HOST_UNRESTRICTED_GUEST : 0) |
	       (vmcs_config.cpu_based_2nd_exec_ctrl & SECONDARY_EXEC_DESC ?
			LOUVER_HOST_DESCRIPTOR_EXITS : 0) |
	       (plain ? LOUVER_HOST_PLAIN_VMX : 0) |
	       (vmfunc ? LOUVER_HOST_VMFUNC : 0) |
	       (cpu_has_vmx_ept_execute_only() ? LOUVER_HOST_EXECUTE_ONLY : 0);
}

static bool host_has(u32 features)
{
	return (host_features() & features) == features;
}

static int release_hold(struct binding *binding)
{
	bool late = time_after_eq(jiffies, binding->held_until);

	if (!binding->holding)
		return 0;
	binding->holding = false;
	louver_release(binding->vm);
	return late ? -ETIMEDOUT : 0;
}

static int hold(struct binding *binding, const struct louver_hold *request)
{
	if (request->milliseconds > LOUVER_MAX_HOLD_MS || request->reserved)
		return -EINVAL;
	if (!request->milliseconds)
		return release_hold(binding);
	if (binding->holding)
		return -EBUSY;
	binding->holding = true;
	binding->held_until = jiffies + msecs_to_jiffies(request->milliseconds);
	louver_hold(binding->vm, binding->held_until);
	return 0;
}

static int protect(struct louver_vm *vm, struct louver_protect *request)
{
	if (request->reserved[0] || request->reserved[1])
		return -EINVAL;
	return host_has(PROTECTION_NEEDS) ? louver_protect(vm, request) : -ENODEV;
}

static int dispatch(struct binding *binding, unsigned int command, void *argument)
{
	struct louver_vm *vm = binding->vm;

	switch (command) {
	case LOUVER_PROTECT:
		return protect(vm, argument);
	case LOUVER_UNPROTECT:
		louver_unprotect(vm);
		return 0;
	case LOUVER_SET_PLAN:
		if (((struct louver_plan *)argument)->base && !host_has(GATES_NEED))
			return -ENODEV;
		return louver_set_plan(vm, argument);
	case LOUVER_GET_STATUS:
		louver_get_status(vm, argument);
		return 0;
	case LOUVER_GET_VCPU:
		return louver_get_vcpu(vm, argument);
	case LOUVER_GET_PAGES:
		return louver_get_pages(vm, argument);
	case LOUVER_READ:
		return louver_read(vm, argument);
	case LOUVER_HOLD:
		return hold(binding, argument);
	default:
		return -ENOTTY;
	}
}

/* KVM reaches guest memory through the current address space, which only a kthread can borrow. */
static void run_call(struct work_struct *work)
{
	struct call *call = container_of(work, struct call, work);
	struct kvm *kvm = call->binding->vm->kvm;

	call->result = -ESRCH;
	if (kvm->vm_dead || !mmget_not_zero(kvm->mm))
		return;
	kthread_use_mm(kvm->mm);
	call->result = dispatch(call->binding, call->command, call->argument);
	kthread_unuse_mm(kvm->mm);
	mmput(kvm->mm);
}

/* Once begun, a call runs to its end, whatever becomes of the caller. */
static int call_for_vm(struct binding *binding, unsigned int command, void *argument)
{
	struct call call = { .binding = binding, .command = command, .argument = argument };

	if (!binding)
		return -EBADFD;
	if (mutex_lock_killable(&binding->vm->control))
		return -EINTR;
	INIT_WORK_ONSTACK(&call.work, run_call);
	queue_work(system_unbound_wq, &call.work);
	flush_work(&call.work);
	destroy_work_on_stack(&call.work);
	mutex_unlock(&binding->vm->control);
	return call.result;
}

static int bind(struct file *file, const struct louver_bind *request)
{
	struct file *vm_file __free(fput) = fget(request->vm_fd);
	struct binding *binding __free(kfree) = kzalloc(sizeof(*binding), GFP_KERNEL_ACCOUNT);

	if (!file_is_kvm(vm_file))
		return -EBADF;
	if (request->reserved)
		return -EINVAL;
	if (!binding)
		return -ENOMEM;
	binding->vm_file = vm_file;
	binding->vm = louver_vm_get(vm_file->private_data);
	if (!binding->vm)
		return -ENOMEM;
	if (cmpxchg(&file->private_data, NULL, binding))
		return -EBUSY;

	vm_file = NULL;
	binding = NULL;
	return 0;
}

static long louver_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	void *argument __free(kfree) = kzalloc(_IOC_SIZE(command), GFP_KERNEL_ACCOUNT);
	void __user *user = (void __user *)address;
	int r = 0;

	if (!argument)
		return -ENOMEM;
	if ((command & IOC_IN) && copy_from_user(argument, user, _IOC_SIZE(command)))
		return -EFAULT;

	if (command == LOUVER_GET_INFO)
		*(struct louver_info *)argument =
			(struct louver_info){ LOUVER_API_VERSION, host_features() };
	else if (command == LOUVER_BIND)
		r = bind(file, argument);
	else
		r = call_for_vm(READ_ONCE(file->private_data), command, argument);

	if ((command & IOC_OUT) && (!r || r == -EOPNOTSUPP) &&
	    copy_to_user(user, argument, _IOC_SIZE(command)))
		return -EFAULT;
	return r;
}

static int louver_open(struct inode *inode, struct file *file)
{
	file->private_data = NULL;
	return capable(CAP_SYS_ADMIN) ? 0 : -EPERM;
}

static int louver_close(struct inode *inode, struct file *file)
{
	struct binding *binding = file->private_data;

	if (!binding)
		return 0;
	scoped_guard(mutex, &binding->vm->control)
		release_hold(binding);
	fput(binding->vm_file);
	kfree(binding);
	return 0;
}

static const struct file_operations louver_fops = {
	.owner = THIS_MODULE,
	.open = louver_open,
	.release = louver_close,
	.unlocked_ioctl = louver_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice louver_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "louver",
	.fops = &louver_fops,
	.mode = 0600,
};

static const struct louver_ops ops = {
	.wants_views = louver_wants_views,
	.mapping = louver_mapping,
	.sync = louver_sync,
	.prepare = louver_prepare,
	.written = louver_written,
	.destroy = louver_vm_destroy,
};

/* KVM serves on without us if this fails. */
void louver_init(void)
{
	int r = louver_window_init();

	if (!r) {
		/* VMs may exist already; none has views before the device does. */
		smp_store_release(&louver_ops, &ops);
		r = misc_register(&louver_device);
	}
	if (r) {
		louver_device.this_device = NULL;
		pr_err("Louver is unavailable: error %d\n", r);
	}
}

void louver_exit(void)
{
	if (louver_device.this_device)
		misc_deregister(&louver_device);
	louver_ops = NULL;
	louver_window_exit();
}
