# shellcheck shell=dash disable=SC2034
# With MBEC, the processor alone keeps user code out of the kernel view.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh
guest_patience=20

protect_old_without nothing
expect "MBEC, and pages granted" "true 0" "$(status_field g mbec) $(status_field g executable_pages)"
expect "a freed module page, run by a process after VMFUNC" 0x4 "$(in_guest g reuse-module)"
stop_guest g

start_armed g old
checksum=$(in_guest g checksum)
expect "a checksum by a kernel whose pages are all user pages" "$checksum" "$(in_guest g as-loader)"
expect "a user page that the kernel has run, after VMFUNC" 0x4 "$(in_guest g reuse-user-page)"
expect_workers g
stop_guest g

# KVM splits huge pages as it starts to log, and makes the pieces executable if nx_huge_pages kept the whole from
# being so. That must hold for a process too.
faults_after_splitting() {
	without "$1" >&2
	start_test_kernel g old 1 -m 64 -mem-path /tmp/huge
	await_guest g
	must louver vm protect g >&2
	must in_guest g write-far-page >&2
	expect_range "huge pages in the views" 1 1000 "$(kvm_stat g pages_2m)" >&2
	: >$TRACING/trace
	echo 1 >$FAULTS/enable
	ask_monitor g "calc_dirty_rate -b 30" >/dev/null
	eventually "they are split" has_no_huge_page >&2
	must in_guest g run-far-page >&2
	echo 0 >$FAULTS/enable
	grep -c kvm_page_fault $TRACING/trace || true
	stop_guest g
}

has_no_huge_page() {
	[ "$(kvm_stat g pages_2m)" = 0 ]
}

echo force >/sys/module/kvm/parameters/nx_huge_pages
TRACING=/sys/kernel/debug/tracing
FAULTS=$TRACING/events/kvm/kvm_page_fault
# The error code is the exit's qualification, and these are fetches from that page.
echo "error_code & 4 && fault_address == 0x3000000" >$FAULTS/filter
mkdir /tmp/huge
mount -t hugetlbfs none /tmp/huge
echo 32 >/proc/sys/vm/nr_hugepages
faults_after_splitting nothing >/tmp/faults
expect "fetches that faulted" 0 "$(cat /tmp/faults)"
faults_after_splitting split-rights >/tmp/faults
expect_range "the same" 1 100000000 "$(cat /tmp/faults)"
echo off >/sys/module/kvm/parameters/nx_huge_pages

set_tracer counting
protect_old_without mbec
expect "the same page" 0x5 "$(in_guest g reuse-module)"
stop_guest g

# Only with MBEC can a kernel change the mapping of its code without an exit.
swap_stores_without() {
	without "$1"
	# A QEMU that cannot end would hold the run's output open.
	start_test_kernel g hostile 1 >/dev/null 2>&1
	await_guest g
	# The store is to the table that this tracker watches.
	must louver vm protect g --tracking reference
	status=$(status_of in_guest g "swaps 5")
}

swap_stores_without nothing
expect_range "stores that the emulator took for a write to LSTAR" 1 5 "$(number swapped </tmp/said)"
expect_isolated g exposure
stop_guest g

guest_patience=3
swap_stores_without deferring
[ "$status" != 0 ] || fail "the guest went on"
expect "threads of QEMU's that wait for a lock of their own" 1 \
	"$(cat "/proc/$(cat /tmp/g.pid)"/task/*/stack | grep -c louver_catch_up)"
