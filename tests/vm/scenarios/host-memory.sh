# shellcheck shell=dash disable=SC2154,SC2034
# Whatever the host does with a guest's memory, it stays whole and isolated. Takes $vcpus, perhaps $tracking,
# and $backing: anonymous or hugetlbfs. Each step first shows that the host has really done it.

KSM=/sys/kernel/mm/ksm CGROUP=/sys/fs/cgroup/g

at_least() {
	[ "$(cat "$2")" -ge "$1" ]
}

kvm_stat() {
	echo "/sys/kernel/debug/kvm/$(cat /tmp/g.pid)"-*/"$1"
}

monitor_says() {
	ask_monitor g "$1" | grep -qE "$2"
}

# The loads check their own memory, and stop if it is wrong.
expect_whole() {
	expect "$1: the file" "$sum" "$(in_guest g "md5sum </tmp/file")"
	expect_progress g
	expect_isolated g "probe exposure"
	expect "mode" gates "$(status_field g mode)"
}

merge() {
	echo 5000 >$KSM/pages_to_scan
	echo 1 >$KSM/run
	eventually "KSM has merged 4 MiB" at_least 1024 $KSM/pages_sharing
	echo 0 >$KSM/run
	expect_whole "merged"
	echo 2 >$KSM/run
}

swap_out() {
	modprobe brd rd_nr=1 rd_size=400000
	must mkswap /dev/ram0
	swapon /dev/ram0
	# It fails once nothing is left to take.
	echo 256M >$CGROUP/memory.reclaim 2>/dev/null || true
	expect_range "MiB in swap" 32 400 $(($(cat $CGROUP/memory.swap.current) >> 20))
	expect_whole "swapped"
}

balloon() {
	must in_guest g "insmod /spare/*virtio_balloon.ko"
	# Much more, and the guest kills one of its loads for want of memory.
	monitor g "balloon 208"
	eventually "the balloon has taken 48 MiB" monitor_says "info balloon" actual=208
	must in_guest g "insmod /spare/*dummy.ko && rmmod dummy"
	monitor g "balloon 256"
	eventually "and given them back" monitor_says "info balloon" actual=256
	expect_whole "ballooned"
}

# log_dirty_pages -b|-r: by bitmap, or by ring.
log_dirty_pages() {
	monitor g "calc_dirty_rate $1 1"
	must louver vm audit g
	eventually "dirty pages were logged" monitor_says "info dirty_rate" "Dirty rate: [1-9]"
	expect_whole "logged"
}

change_memslots() {
	for _ in 1 2; do
		ask_monitor g "object_add memory-backend-ram,id=more,size=128M" >/dev/null
		ask_monitor g "device_add pc-dimm,id=dimm,memdev=more" >/dev/null
		eventually "a DIMM has come" has_dimm
		monitor g "device_del dimm"
		eventually "and gone" monitor_says "info memory_size_summary" "plugged memory: 0"
		ask_monitor g "object_del more" >/dev/null
	done
	expect_whole "replugged"
}

has_dimm() {
	in_guest g "test -e /sys/devices/system/memory/memory32"
}

recover_huge_pages() {
	expect "nx_huge_pages" Y "$(cat /sys/module/kvm/parameters/nx_huge_pages)"
	expect "the host's own isolation" "Mitigation: PTI" "$(cat /sys/devices/system/cpu/vulnerabilities/meltdown)"
	eventually "huge pages were split for code" at_least 1 "$(kvm_stat nx_lpage_splits)"
	echo 1 >/sys/module/kvm/parameters/nx_huge_pages_recovery_ratio
	echo 500 >/sys/module/kvm/parameters/nx_huge_pages_recovery_period_ms
}

guest_options="pti=off memhp_default_state=offline"
set -- -m 256,slots=1,maxmem=1G -device virtio-balloon
if [ "$backing" = hugetlbfs ]; then
	echo 128 >/proc/sys/vm/nr_hugepages
	mkdir /tmp/huge
	mount -t hugetlbfs huge /tmp/huge
	set -- "$@" -mem-path /tmp/huge
	guest_accelerator=kvm,dirty-ring-size=1024
fi
in_cgroup g start_linux g 6.1 "$vcpus" "$@"
await_guest g
mark_log g
sum=$(in_guest g "head -c 2000000 /dev/urandom | dd bs=4096 conv=sync 2>/dev/null >/tmp/part; \
	cat /tmp/part /tmp/part /tmp/part /tmp/part | tee /tmp/file | md5sum")
expect_exposed g "probe exposure"
huge_pages=$(cat "$(kvm_stat pages_2m)")
must louver vm protect g --mode gates --tracking "${tracking:-auto}"
start_load g
! grep -q nx_huge_pages=force /proc/cmdline || recover_huge_pages
expect_whole "on huge pages"
expect_range "huge pages in the views" 1 256 $(($(cat "$(kvm_stat pages_2m)") - huge_pages))

if [ "$backing" = hugetlbfs ]; then
	expect "hugetlbfs pages in use" 1 $(($(cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages) < 100))
	log_dirty_pages -r
	change_memslots
else
	log_dirty_pages -b
	change_memslots
	merge
	swap_out
	balloon
fi
expect_clean_log g
