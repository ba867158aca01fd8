// SPDX-License-Identifier: GPL-2.0-only
/* Louver's start and end in kvm-intel.ko, and the table through which kvm.ko calls it. */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include "control/control.h"

/* Lets `louver check --kernel` tell these modules from the stock ones. */
MODULE_INFO(louver, __stringify(LOUVER_API_VERSION));

static const struct louver_ops ops = {
	.wants_views = louver_wants_views,
	.mapping = louver_frame_mapping,
	.sync = louver_sync,
	.prepare = louver_prepare,
	.written = louver_written,
	.setting_rip = louver_setting_rip,
	.created = louver_vm_created,
	.destroy = louver_vm_destroy,
	.cell_views = louver_cell_views,
	.enable_cell = louver_cell_enable,
};

/* Called as kvm-intel.ko loads. If the device cannot be made, KVM serves on without it. */
void louver_init(void)
{
	int r;

	louver_host_init();
	/*
	 * Pairs with the acquires in kvm/hooks.h and kvm/views.c, since VMs may exist already.
	 * None has Louver's EPTs before the device exists.
	 */
	smp_store_release(&louver_ops, &ops);
	r = louver_device_init();
	if (r)
		pr_err("Louver is unavailable: error %d\n", r);
}

void louver_exit(void)
{
	louver_device_exit();
	louver_ops = NULL;
}
