# shellcheck shell=dash disable=SC2034,SC2154
# Each way of looking for a leak sees a planted one. Takes $cycles.

# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh
use_modules /in/controls
echo freeing >/sys/module/kvm/parameters/without

leak() {
	boot_old g 1
	for _ in $(seq "$cycles"); do
		must louver vm protect g --mode trap
		must louver vm unprotect g
	done
	stop_guest g
}

mark_memory
in_cgroup counted leak
eventually "nothing holds the module" has_no_vm
if is_debug_host; then
	expect_range "objects that kmemleak finds" 1 "$cycles" "$(unreferenced_objects)"
	# Each cycle leaves one louver_vcpu, from the slab of 8 KiB. The kernel counts its whole slot, with KASAN's red zone.
	read -r slot </sys/kernel/slab/kmalloc-cg-8k/slab_size
	marked_bytes=$((marked_bytes + cycles * slot))
	eventually "the modules hold just $cycles slots of $slot bytes more than at first" has_given_all_back
else
	expect_range "bytes left in the cgroup" $((CGROUP_SLACK + 1)) 1000000 "$(bytes_left_in_cgroup)"
fi
