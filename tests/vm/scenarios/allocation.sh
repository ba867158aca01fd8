# shellcheck shell=dash disable=SC2154,SC2034
# On the debug host, allocations fail: first Louver's, and then those of KVM's for the views.

# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

# fail_in RANGE N: every Nth allocation whose near callers lie in that range.
fail_in() {
	local injector
	for injector in /sys/kernel/debug/failslab /sys/kernel/debug/fail_page_alloc; do
		echo "0x${1% *}" >$injector/require-start
		echo "0x${1#* }" >$injector/require-end
		echo "0x${profiler% *}" >$injector/reject-start
		echo "0x${profiler#* }" >$injector/reject-end
		echo 8 >$injector/stacktrace-depth
		echo 0 >$injector/verbose
		echo N >$injector/ignore-gfp-wait
		echo 1000000 >$injector/times
		echo "$2" >$injector/interval
		echo 100 >$injector/probability
	done
	echo 0 >/sys/kernel/debug/fail_page_alloc/min-order
	echo N >/sys/kernel/debug/fail_page_alloc/ignore-gfp-highmem
}

stop_failing() {
	echo 0 >/sys/kernel/debug/failslab/probability
	echo 0 >/sys/kernel/debug/fail_page_alloc/probability
}

failures() {
	echo $((2000000 - $(cat /sys/kernel/debug/failslab/times) - $(cat /sys/kernel/debug/fail_page_alloc/times)))
}

# functions PATTERN: the first address and the last.
functions() {
	grep -E " [tT] $1" /tmp/symbols | cut -d' ' -f1 | sort | sed -n '1p; $p' | xargs
}

grep -A1 -F -e '[kvm' -e alloc_slab_obj_exts /proc/kallsyms >/tmp/symbols
in_kvm_intel=$(functions "louver_.*kvm_intel") in_kvm=$(functions "(__)?(louver_|load_user_view).*\[kvm\]")
# The kernel's allocation profiler warns if its own allocation fails. This function makes that one.
profiler=$(grep -A1 " T alloc_slab_obj_exts$" /tmp/symbols | cut -d' ' -f1 | xargs)
placing_gates=$(grep " [tT] .*kvm_intel" /tmp/symbols | sort | grep -A1 " place_gates[[:space:]]" | cut -d' ' -f1 | xargs)

mark_memory
boot_old g 1
make_nice g
checksum=$(in_guest g checksum)
fail_in "$placing_gates" 1
must louver vm protect g
stop_failing
expect_said "Cannot allocate memory"
expect "mode, without memory for gates" trap "$(status_field g mode)"
expect_isolated g exposure

refused=0 injected=0
for round in $(seq 12); do
	# In every third round protect is spared, so that the failures meet a guest with gates.
	[ $((round % 3)) != 0 ] || must louver vm protect g --mode gates
	fail_in "$in_kvm_intel" $((4 + round % 3 * 6))
	if [ $((round % 3)) != 0 ] && ! louver vm protect g >/tmp/said 2>&1; then
		expect_said "Cannot allocate memory"
		refused=$((refused + 1))
	fi
	# The module places the gates again after this write.
	must in_guest g rewrite
	[ $((round % 2)) = 0 ] || louver vm unprotect g >/dev/null 2>&1 || true
	stop_failing
	injected=$((injected + $(failures)))
	case "$(status_field g state) $(in_guest g exposure)" in
	"protected $ABSENT" | "unprotected $PRESENT") pass "round $round, after $injected failures" ;;
	*) fail "half-protected: $(louver vm status g)" ;;
	esac
done
expect_range "allocations that failed" 12 1000000 $injected
[ $refused != 0 ] || fail "protect never met a failure"
must louver vm protect g --mode gates
expect "the checksum of its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
expect_isolated g exposure
expect_workers g
stop_guest g

# As on stock KVM, QEMU stops a VM whose EPT cannot be filled.
for interval in 3 1; do
	boot_old g 1
	make_nice g
	must louver vm protect g
	must in_guest g exposure
	fail_in "$in_kvm" $interval
	for _ in $(seq 4); do
		! louver vm unprotect g || louver vm protect g || true
	done >/dev/null 2>&1
	stop_failing
	expect_range "allocations of KVM's that failed" 1 1000000 "$(failures)"
	must louver vm protect g
	expect "audit's status" 0 "$(status_of louver vm audit g)"
	if ask_monitor g "info status" | grep -q running; then
		expect "the own check of a guest that goes on" "$ABSENT" "$(in_guest g exposure)"
	else
		must grep "kvm run failed Cannot allocate memory" /tmp/g.console
		pass "QEMU has stopped the VM, and says why"
	fi
	stop_guest g
done
expect_no_leak
