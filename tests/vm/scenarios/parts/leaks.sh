# shellcheck shell=dash
# Looks for what KVM's modules, and Louver in them, have not given back.

# The kernel charges by the page, and in advance.
# shellcheck disable=SC2034
CGROUP_SLACK=16384

# By the kernel's own record of each call site, which only the debug host keeps.
kvm_bytes() {
	awk '/\[kvm(_intel)?\]/ { sum += $1 } END { print sum }' /proc/allocinfo | grep . || fail "the host counts no memory of KVM's"
}

mark_memory() {
	! is_debug_host || marked_bytes=$(kvm_bytes)
}

has_no_vm() {
	[ "$(cat /sys/module/kvm_intel/refcnt)" = 0 ]
}

has_given_all_back() {
	# Linux 7 keeps what kfree_rcu() is given, such as KVM's APIC maps, until a batch is full or its cache is shrunk.
	echo 1 | tee /sys/kernel/slab/kmalloc-*/shrink >/dev/null
	[ "$(kvm_bytes)" = "$marked_bytes" ]
}

# kmemleak spares what is younger than five seconds, or has changed since its last scan.
unreferenced_objects() {
	sleep 5
	for _ in 1 2; do
		echo scan >/sys/kernel/debug/kmemleak || fail "kmemleak does not scan"
	done
	must cat /sys/kernel/debug/kmemleak
	grep -c ^unreferenced /tmp/said || true
}

# What stays charged to the cgroup `counted` once its processes have gone. This works on any host,
# since Louver charges all that it allocates for a VM.
bytes_left_in_cgroup() {
	rm -f /tmp/g.* /tmp/said
	for _ in 1 2 3; do
		echo 3 >/proc/sys/vm/drop_caches
		sleep 3
	done
	sed -n 's/^kernel //p' /sys/fs/cgroup/counted/memory.stat
}

# Once every VM has ended.
expect_no_leak() {
	eventually "nothing holds the module" has_no_vm
	is_debug_host || { echo "not run: the count of bytes and kmemleak, which need the debug host of make test-long" && return; }
	eventually "the modules hold the $marked_bytes bytes that they held at first" has_given_all_back
	expect "objects that kmemleak finds" 0 "$(unreferenced_objects)"
}
