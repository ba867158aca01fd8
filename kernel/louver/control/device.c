// SPDX-License-Identifier: GPL-2.0-only
/*
 * /dev/louver. KVM's own ioctls serve only the VM's process; these serve its operator.
 *
 * An open file is bound to one VM. That VM's ioctls run one at a time, under vm->control. Most
 * need the VM's address space, and so run on a worker that borrows it.
 */
#include <linux/file.h>
#include <linux/kthread.h>
#include <linux/memcontrol.h>
#include <linux/miscdevice.h>
#include <linux/poll.h>
#include <linux/sched/mm.h>

#include "control.h"

/* An open file's tie to a VM. Its reference to the VM's file keeps the VM alive. */
struct binding {
	struct file *vm_file;
	struct louver_vm *vm;
	/* This file's LOUVER_HOLD and LOUVER_ATTEND. Under vm->control, until the last close. */
	bool holding, attending;
	unsigned long held_until;
};

/* An ioctl, shared by its caller and the worker that serves it. */
struct call {
	refcount_t references;
	struct work_struct work;
	struct completion done;
	struct file *file;
	unsigned int command;
	int result;
	u64 argument[];
};

static struct workqueue_struct *workers;

static void put_call(struct call *call)
{
	if (call && refcount_dec_and_test(&call->references))
		kfree(call);
}

DEFINE_FREE(put_call, struct call *, put_call(_T))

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
	if ((request->mitigations & ~LOUVER_MITIGATE_ALL) ||
	    request->tracker < LOUVER_TRACK_REFERENCE || request->tracker > LOUVER_TRACK_ROOTS)
		return -EINVAL;
	return louver_host_can_protect() ? louver_protect(vm, request) : -ENODEV;
}

static int attend(struct binding *binding, const struct louver_attend *request)
{
	int r = louver_host_can_protect() ? louver_attend(binding->vm, request) : -ENODEV;

	if (!r && !binding->attending) {
		binding->attending = true;
		atomic_inc(&binding->vm->attendants);
	}
	return r;
}

static int dispatch(struct binding *binding, unsigned int command, void *argument)
{
	struct louver_vm *vm = binding->vm;

	switch (command) {
	case LOUVER_PROTECT:
		return protect(vm, argument);
	case LOUVER_UNPROTECT:
		return louver_force(vm, &(struct louver_force){ .drops_views = true });
	case LOUVER_FORCE:
		return louver_force(vm, argument);
	case LOUVER_STAND_BY:
		return louver_host_can_protect() ? louver_stand_by(vm, argument) : -ENODEV;
	case LOUVER_SET_PLAN:
		if (((struct louver_plan *)argument)->base && !louver_host_can_have_gates())
			return -ENODEV;
		return louver_set_plan(vm, argument);
	case LOUVER_TRY_PLAN:
		return louver_try_plan(vm, argument);
	case LOUVER_GET_STATUS:
		return louver_get_status(vm, argument);
	case LOUVER_GET_VCPU:
		return louver_get_vcpu(vm, argument);
	case LOUVER_GET_PAGES:
		return louver_get_pages(vm, argument);
	case LOUVER_GET_EVENTS:
		return louver_get_events(vm, argument);
	case LOUVER_GET_TRAPS:
		return louver_get_traps(vm, argument);
	case LOUVER_GET_PLAN:
		return louver_get_plan(vm, argument);
	case LOUVER_READ:
		return louver_read(vm, argument);
	case LOUVER_HOLD:
		return hold(binding, argument);
	case LOUVER_ATTEND:
		return attend(binding, argument);
	case LOUVER_GET_CODE:
		return louver_get_code(vm, argument);
	case LOUVER_FIND_ROOTS:
		return louver_find_roots(vm, argument);
	default:
		return -ENOTTY;
	}
}

/*
 * Whether the ioctl must run on a worker. KVM reaches guest memory through the current address
 * space, and only a kthread can borrow the VM's.
 */
static bool needs_worker(const struct call *call)
{
	if (call->command == LOUVER_READ)
		return ((struct louver_read *)call->argument)->source != LOUVER_READ_RAM;
	return call->command != LOUVER_GET_STATUS && call->command != LOUVER_GET_EVENTS &&
	       call->command != LOUVER_GET_PLAN && call->command != LOUVER_HOLD &&
	       call->command != LOUVER_GET_CODE;
}

/*
 * Runs the ioctl in the VM's address space. What it allocates is charged to the VM, as it would
 * be on a vCPU's thread.
 */
static int dispatch_as_vm(struct binding *binding, struct call *call)
{
	struct mm_struct *mm = binding->vm->kvm->mm;
	struct mem_cgroup *memcg = get_mem_cgroup_from_mm(mm), *own = set_active_memcg(memcg);
	int r;

	kthread_use_mm(mm);
	r = dispatch(binding, call->command, call->argument);
	kthread_unuse_mm(mm);
	set_active_memcg(own);
	mem_cgroup_put(memcg);
	return r;
}

/* Runs the ioctl, unless the VM or its process is dead. Releases vm->control. */
static int serve(struct binding *binding, struct call *call, bool in_worker)
{
	struct kvm *kvm = binding->vm->kvm;
	int r = -ESRCH;

	if (!kvm->vm_dead && mmget_not_zero(kvm->mm)) {
		r = in_worker ? dispatch_as_vm(binding, call) :
				dispatch(binding, call->command, call->argument);
		mmput(kvm->mm);
	}
	up(&binding->vm->control);
	return r;
}

static void run_call(struct work_struct *work)
{
	struct call *call __free(put_call) = container_of(work, struct call, work);

	call->result = serve(call->file->private_data, call, true);
	fput(call->file);
	complete(&call->done);
}

/*
 * Takes vm->control, and runs the ioctl or hands it to a worker. Once begun, it runs to its
 * end, and before any later one. Its caller can be killed all the same, since the VM's owner
 * decides how long a fault on its memory takes.
 */
static int call_for_vm(struct file *file, struct call *call)
{
	struct binding *binding = READ_ONCE(file->private_data);

	if (!binding)
		return -EBADFD;
	if (down_killable(&binding->vm->control))
		return -EINTR;
	if (!needs_worker(call))
		return serve(binding, call, false);

	refcount_inc(&call->references);
	call->file = get_file(file);
	init_completion(&call->done);
	INIT_WORK(&call->work, run_call);
	queue_work(workers, &call->work);
	return wait_for_completion_killable(&call->done) ? -EINTR : call->result;
}

static int bind(struct file *file, const struct louver_bind *request)
{
	struct file *vm_file __free(fput) = fget(request->vm_fd);
	struct binding *binding __free(kfree) = kzalloc(sizeof(*binding), GFP_KERNEL_ACCOUNT);

	if (!file_is_kvm(vm_file))
		return -EBADF;
	if (request->reserved)
		return -EINVAL;
	if (!louver_ops_for(vm_file->private_data))
		return -EMEDIUMTYPE;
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
	struct call *call __free(put_call) =
		kzalloc(sizeof(*call) + _IOC_SIZE(command), GFP_KERNEL_ACCOUNT);
	void __user *user = (void __user *)address;
	void *argument;
	int r = 0;

	if (!call)
		return -ENOMEM;
	refcount_set(&call->references, 1);
	call->command = command;
	argument = call->argument;
	if ((command & IOC_IN) && copy_from_user(argument, user, _IOC_SIZE(command)))
		return -EFAULT;

	if (command == LOUVER_GET_INFO)
		*(struct louver_info *)argument =
			(struct louver_info){ LOUVER_API_VERSION, louver_host_features() };
	else if (command == LOUVER_BIND)
		r = bind(file, argument);
	else
		r = call_for_vm(file, call);

	if ((command & IOC_OUT) && (!r || r == -EOPNOTSUPP) &&
	    copy_to_user(user, argument, _IOC_SIZE(command)))
		return -EFAULT;
	return r;
}

static __poll_t louver_poll(struct file *file, poll_table *wait)
{
	struct binding *binding = READ_ONCE(file->private_data);

	if (!binding)
		return EPOLLERR;
	poll_wait(file, &binding->vm->wakeup, wait);
	return louver_has_called(binding->vm) ? EPOLLIN : 0;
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
	release_hold(binding);
	if (binding->attending && atomic_dec_and_test(&binding->vm->attendants))
		wake_up_all(&binding->vm->wakeup);
	fput(binding->vm_file);
	kfree(binding);
	return 0;
}

static const struct file_operations louver_fops = {
	.owner = THIS_MODULE,
	.open = louver_open,
	.release = louver_close,
	.poll = louver_poll,
	.unlocked_ioctl = louver_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice louver_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "louver",
	.fops = &louver_fops,
	.mode = 0600,
};

int louver_device_init(void)
{
	int r;

	workers = alloc_workqueue("louver", WQ_UNBOUND, 0);
	if (!workers)
		return -ENOMEM;
	r = misc_register(&louver_device);
	if (r) {
		destroy_workqueue(workers);
		workers = NULL;
	}
	return r;
}

void louver_device_exit(void)
{
	if (!workers)
		return;
	misc_deregister(&louver_device);
	destroy_workqueue(workers);
}
