# shellcheck shell=dash disable=SC2154,SC2034
# The pause that `protect` causes, and the host's memory and huge pages once the guest has used
# all of its own again. Takes $shapes, each MIB-PAGES-VCPUS, with `huge` or `small` host pages.

cgroup=/sys/fs/cgroup/louver-bench
guest_options="$NO_OTHER_MITIGATIONS pti=off"

kernel_bytes() {
	sed -n 's/^kernel //p' $cgroup/memory.stat
}

ept_bytes() {
	sed -n 's/^sec_pagetables //p' $cgroup/memory.stat
}

huge_pages() {
	cat "/sys/kernel/debug/kvm/$(cat "$guest_files/g.pid")"-*/pages_2m
}

boot_in_cgroup() {
	local own
	own=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
	echo $$ >$cgroup/cgroup.procs
	start_bench_guest g 6.1 "$@"
	echo $$ >"$own/cgroup.procs"
	await_bench_guest g
}

measure() {
	local mib=$1 pages=$2 vcpus=$3 bytes epts stock pauses
	set -- -m "$mib"
	# Shared memory gets no transparent huge pages.
	[ "$pages" = huge ] || set -- "$@" -object "memory-backend-memfd,id=ram,size=${mib}M" -machine memory-backend=ram
	boot_in_cgroup "$@"
	must g "/bench/meter touch"
	bytes=$(kernel_bytes) epts=$(ept_bytes) stock=$(huge_pages)

	must g "/bench/meter pauses"
	protect g --mode gates --mitigate none
	pauses=$(ask g "")
	must g "/bench/meter touch && probe processes 20"

	# KVM counts the EPT that the guest has left, and both views. Each has all the memory, so this
	# gives the worse view all that the two have lost.
	record footprint "\"mib\": $mib, \"vcpus\": $vcpus, \"pages\": \"$pages\", $pauses, \"gained_bytes\": $(($(kernel_bytes) - bytes)), \
\"ept_bytes\": $(($(ept_bytes) - epts)), \"stock_huge_pages\": $stock, \"huge_pages\": $(($(huge_pages) - 2 * stock))"
	stop_guest g
}

! $in_lab || echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p $cgroup
for shape in $shapes; do
	# shellcheck disable=SC2046 # one word for each field
	measure $(echo "$shape" | tr - ' ')
done
rmdir $cgroup
