# shellcheck shell=dash disable=SC2154,SC2034
# Programs give the same result protected as not. Takes $kernel, $vcpus, $passes and $suite, and
# perhaps $mitigate, $tracking, and $only, a pattern for the names.
# A pass is a mode, with `+nmi` for a storm of NMIs.

NMIS_A_SECOND=250
# Stressors that look at the clock only between operations get small ones.
SMALL="--jpeg-width 256 --jpeg-height 256 --judy-size 1024 --l1cache-sets 4 --l1cache-ways 2 \
--l1cache-line-size 64 --l1cache-size 512 --matrix-3d-size 16 --memrate-bytes 256K --memthrash-method spinread \
--mmap-bytes 1M --mremap-bytes 1M --prefetch-l3-size 64K --stream-l3-size 64K --vm-bytes 1M --vm-rw-bytes 1M \
--heapsort-size 1024 --mergesort-size 1024 --qsort-size 1024 --radixsort-size 1024 --shellsort-size 1024 --tree-size 1024 \
--tsearch-size 1024 --skiplist-size 1024 --sparsematrix-size 100 --sparsematrix-items 100"

list_selftests() {
	in_guest g "ls /tools/selftests"
}

# The exit status, and how many checks passed, failed and were skipped.
run_selftests() {
	local pin=
	# Its tracer and tracee take turns all the time, which is slow across vCPUs that share a processor.
	[ "$1" != syscall_numbering_64 ] || pin="taskset 1"
	in_guest g "cd /tmp; $pin /tools/selftests/$1 >out 2>&1; echo status=\$? \
		\$(grep -oE '^(\[(OK|FAIL|SKIP)\]|ok |not ok )' out | sort | uniq -c)"
}

list_stressors() {
	in_guest g "stress-ng --stressors" | tr ' ' '\n'
}

# The exit status, and whether it was skipped or complained.
run_stressors() {
	local work="--$1-ops 2"
	# If it is done while it still starts threads, it leaves the last one to race with its own check.
	[ "$1" != loadavg ] || work="--loadavg-max 8"
	in_guest g "cd /tmp; stress-ng --$1 1 $work --timeout 1 --verify $SMALL >out 2>&1; echo status=\$? \
		\$(grep -oE 'skipp|fail:|unexpected' out | sort -u); sed -n '/fail:/p' out >/dev/console"
}

nmis() {
	in_guest g "awk '/^ *NMI:/ { print \$2 }' /proc/interrupts"
}

# run_all FILE
run_all() {
	local name
	for name in $names; do
		echo "$name $("run_$suite" "$name" | tail -n 1)"
	done | tee "$1"
}

guest_options="pti=off vsyscall=emulate iomem=relaxed"
boot_with_tools g "$kernel" "$vcpus" -m 512 -no-hpet -global kvm-pit.lost_tick_policy=discard
# The kernel reports each NMI of unknown cause.
must in_guest g "echo 0 >/proc/sys/kernel/printk && insmod /spare/*msr.ko && ip link set lo up"
must in_guest g "mkdir /dev/pts /dev/shm && mount -t devpts pts /dev/pts && mount -t tmpfs shm /dev/shm"
names=$("list_$suite" | grep -E "${only:-.}")
run_all /tmp/unprotected
expect_range "$suite that pass unprotected" $(($(wc -l </tmp/unprotected) / 2 + 1)) 1000 \
	"$(grep -c ' status=0' /tmp/unprotected)"
undecided=$(awk '/ skipp|\[SKIP\]/ || $2 != "status=0" { print $1 }' /tmp/unprotected | xargs)
[ -z "$undecided" ] || echo "not run: in part or whole, since they skip or fail unprotected too: $undecided"

for this in $passes; do
	must louver vm protect g --mode "${this%+nmi}" --mitigate "${mitigate:-none}" --tracking "${tracking:-auto}"
	before=$(nmis)
	[ "$this" = "${this%+nmi}" ] || must in_guest g "probe nmis $NMIS_A_SECOND"
	run_all /tmp/protected
	if [ "$this" != "${this%+nmi}" ]; then
		must in_guest g "probe nmis 0"
		expect_range "NMIs meanwhile" 100 100000000 $(($(nmis) - before))
	fi
	diff /tmp/unprotected /tmp/protected || fail "$this: the results differ"
	pass "$this: $(wc -l </tmp/protected) $suite give the same results"
	expect "mode after them" "${this%+nmi}" "$(status_field g mode)"
	expect_isolated g "probe exposure"
done
