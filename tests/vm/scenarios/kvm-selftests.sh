# shellcheck shell=dash disable=SC2154
# KVM's own selftests give the same results on our modules as on Debian's. Takes $only, a pattern.

# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

# In the emulated host's seconds. Status 137 means that a test took longer.
PATIENCE=10

# Those that would work on gigabytes, or for minutes, are told to do less.
options_for() {
	case $1 in
	access_tracking_perf_test | demand_paging_test | kvm_page_table_test) echo "-b 8M" ;;
	dirty_log_perf_test | memslot_modification_stress_test) echo "-b 8M -i 2" ;;
	dirty_log_page_splitting_test) echo "-b 8M -s anonymous_thp" ;;
	max_guest_memory_test) echo "-c 1 -m 1 -s 1" ;;
	xapic_ipi_test) echo "-s 1" ;;
	dirty_log_test) echo "-i 2 -I 5" ;;
	memslot_perf_test) echo "-s 4 -l 1 -f 2 -e 3" ;;
	nx_huge_pages_test) echo "-t 887563923 -p 100" ;;
	esac
}

# run_one NAME: sets $status.
run_one() {
	status=0
	# shellcheck disable=SC2046 # the options are words
	timeout -s KILL $PATIENCE "/in/kvm-selftests/$1" $(options_for "$1") >/tmp/out 2>&1 || status=$?
}

# run_all FILE
run_all() {
	local name status
	for name in $names; do
		in_cgroup selftest run_one "$name"
		# The children of a test that was cut short would starve the next ones.
		echo 1 >/sys/fs/cgroup/selftest/cgroup.kill
		echo "$name status=$status $(grep -cE '^ok ' /tmp/out || true) ok, $(grep -cE '^not ok ' /tmp/out || true) not"
	done 2>/dev/null >"$1"
	cat "$1"
}

# report_undecided STATUS WHY
report_undecided() {
	local found
	found=$(awk -v status="status=$1" '$2 == status { print $1 }' /tmp/ours | xargs)
	[ -z "$found" ] || echo "not run: these $2 on Debian's modules too: $found"
}

names=$(cd /in/kvm-selftests && printf '%s\n' * | grep -E "$only")
use_modules /in/stock
[ ! -e /dev/louver ] || fail "these are not the stock modules"
run_all /tmp/stock
expect_range "tests that pass on Debian's modules" $(($(wc -l </tmp/stock) / 3)) 1000 "$(grep -c ' status=0 ' /tmp/stock)"

eventually "nothing holds the module" has_no_vm
rmmod kvm_intel kvm
modprobe kvm_intel
[ -e /dev/louver ] || fail "these are not our modules"
run_all /tmp/ours
diff /tmp/stock /tmp/ours || fail "the results differ"
# One that finishes on neither shows nothing, and status 4 is a skip.
pass "$(grep -cvE ' status=(4|137) ' /tmp/ours) tests give the same results"
report_undecided 4 "skip themselves"
report_undecided 137 "do not finish"
