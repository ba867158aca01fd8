# shellcheck shell=dash
# For scripts on the emulated host: reads the tracer in Bochs, whose report.cc numbers these MSRs.

# position_of WORD WORD...: where the first recurs among the others, from 0.
position_of() {
	local wanted=$1 position=0 word
	shift
	for word; do
		[ "$word" != "$wanted" ] || { echo $position && return; }
		position=$((position + 1))
	done
	echo "'$wanted' is none of: $*" >&2
	return 2
}

# read_tracer MSR INDEX
read_tracer() {
	dd if=/dev/cpu/0/msr bs=8 count=1 skip=$(($1 / 8 + $2)) 2>/dev/null | od -An -td8 | tr -d ' ' | grep . ||
		echo 'the tracer does not answer'
}

# write_tracer MSR VALUE: below 65536.
write_tracer() {
	printf '%b\0\0\0\0\0\0' "$(printf '\\0%o' $(($2 & 255)) $(($2 >> 8)))" |
		dd of=/dev/cpu/0/msr bs=8 iflag=fullblock seek=$(($1 / 8)) conv=notrunc 2>/dev/null
}

# traced COUNTER MODE...: the sum so far, over all processors.
traced() {
	local counter mode sum=0
	counter=$(position_of "$1" instructions exits vmfuncs cr3-writes string-bytes tlb-refills tlb-walks \
		entries entries-without-fence entries-without-bhb returns returns-without-verw \
		instructions-until-guest bare-instructions wrpkrus cache-misses entries-with-pebs \
		instructions-without-bits host-value-lapses) || return
	shift
	for mode; do
		mode=$(position_of "$mode" host-kernel host-user guest-kernel guest-user) || return
		sum=$((sum + $(read_tracer 0x4c560000 $((4 * counter + mode)))))
	done
	echo $sum
}

vmfuncs() {
	traced vmfuncs guest-kernel guest-user
}

# findings KIND: how many so far.
findings() {
	local kind
	kind=$(position_of "$1" user-in-kernel-view stale-frame stale-execute stale-table flag-write) &&
		read_tracer 0x4c561000 "$kind"
}

# set_tracer fatal|counting|careless: whether a finding fails the run. The last also has Bochs
# set flags through a read-only EPT entry.
set_tracer() {
	local bits
	bits=$(position_of "$1" fatal counting - careless) && write_tracer 0x4c562000 "$bits"
}

# set_watching off|on: whether the counters after `cr3-writes` count.
set_watching() {
	local bits
	bits=$(position_of "$1" off on) && write_tracer 0x4c563000 "$bits"
}

# set_cache_model off|all|window|window-without-flushes: which accesses it sees. It starts empty.
set_cache_model() {
	local bits
	bits=$(position_of "$1" off all window - - - window-without-flushes) && write_tracer 0x4c564000 "$bits"
}

# watch_spec_ctrl GUEST-BITS [HOST-VALUE]: what IA32_SPEC_CTRL should have in each guest, and be in the host. That is
# otherwise what it is now.
watch_spec_ctrl() {
	write_tracer 0x4c566000 "$1" && write_tracer 0x4c567000 "${2:-$(read_tracer 0x48 0)}"
}
