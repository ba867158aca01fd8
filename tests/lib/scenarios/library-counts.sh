# shellcheck shell=dash disable=SC2046
# What each back end's gate costs, and a cell. All figures are counted.

# A cell's program runs in the first view, which to the tracer is a kernel's.
set_tracer counting
cp -r /in/libraries /tmp/stage
cd /tmp/stage || exit
# shellcheck source=bench/lib/records.sh
. ./records.sh

# figure NAME RECORD [CALLS]: to the nearest whole number.
figure() {
	echo "$2" | tr ' ' '\n' | awk -F= -v name="$1" -v calls="${3-1}" '$1 == name { printf "%.0f\n", calls * $2 }' |
		grep . || fail "no $1 in the record '$2'"
}

# Only an interrupt of the host's may end a round of 1,000 calls.
expect_no_exit() {
	expect_range "exits in 1,000 of its calls" 0 2 "$(figure exits "$1" 1000)"
}

# instructions COMMAND...: of the whole machine.
instructions() {
	local before
	before=$(traced instructions host-kernel host-user guest-kernel guest-user)
	must "$@"
	echo $(($(traced instructions host-kernel host-user guest-kernel guest-user) - before))
}

plain=$(figure user "$(record call unprotected - ./speed call)")

call=$(record call pku direct.toml ./speed call)
expect_range "instructions that a call of numbers adds under pku" 40 90 $(($(figure user "$call") - plain))
expect "its WRPKRUs" 2 "$(figure wrpkrus "$call")"
expect "user instructions of a system call" "$(figure user "$(record call unprotected - ./speed system_call)")" \
	"$(figure user "$(record call pku direct.toml ./speed system_call)")"

get=$(record get pku lmdb ./workloads get data)
expect_range "instructions that it adds to mdb_get, for a value that it has lent before" 90 440 \
	$(($(figure user "$get") - $(figure user "$(record get unprotected - ./workloads get data)")))

bare=$(figure kib "$(record memory unprotected - ./speed memory)")
for backend in pku process vmfunc pagetable; do
	expect_range "KiB that a domain takes under $backend" 100 2048 \
		$(($(figure kib "$(record memory $backend direct.toml ./speed memory)") - bare))
done

call=$(record call vmfunc direct.toml ./speed call)
expect_range "instructions that it adds under vmfunc" 40 90 $(($(figure user "$call") - plain))
expect "its VMFUNCs" 2 "$(figure vmfuncs "$call")"
expect_no_exit "$call"

call=$(record call pagetable direct.toml ./speed call)
expect "CR3 writes under pagetable" 2 "$(figure cr3_writes "$call")"
expect_no_exit "$call"

work='BEGIN { for (i = 0; i < 1500000; i++) table[i % 50000] += i * i }'
must awk BEGIN{}
native=$(instructions awk "$work") bare=$(instructions awk BEGIN{})
for backend in vmfunc pagetable; do
	must $(launcher $backend direct.toml) awk BEGIN{}
	start=$(($(instructions $(launcher $backend direct.toml) awk BEGIN{}) - bare))
	expect_range "instructions that the launcher and a $backend cell add to a start" 1000000 50000000 $start
	expect_range "instructions of a busy program in it, start and all, for 10,000 of the $native outside" 10000 10200 \
		$((10000 * $(instructions $(launcher $backend direct.toml) awk "$work") / native))
done
