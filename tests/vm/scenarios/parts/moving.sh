# shellcheck shell=dash disable=SC2154,SC2034
# Moves the Linux guest g between the hosts of a pair, from $here to $there.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh
# shellcheck source=lab/host/pair.sh
. /lab/pair.sh

# QEMU carries the TSC and kvmclock over at different moments, which a slow host sets far apart.
guest_options="pti=off tsc=nowatchdog"
here=a there=b

is_arming() {
	grep -qx Y /sys/module/kvm_intel/parameters/arm
}

is_unused() {
	grep -qx 0 /sys/module/kvm_intel/refcnt
}

# load_kvm stock|ours
load_kvm() {
	eventually "no VM is left" is_unused >/dev/null
	if [ "$1" = stock ] && [ -e /dev/louver ]; then
		use_modules /in/stock
	elif [ "$1" = ours ] && [ ! -e /dev/louver ]; then
		rmmod kvm_intel kvm
		modprobe kvm_intel
	fi
	[ "$1" = stock ] || eventually "new VMs are armed" is_arming >/dev/null
}

migration_field() {
	ask_monitor g "info migrate" | sed -n "s/^$1: \([^ ]*\).*/\1/p"
}

migration_is() {
	migration_field "Migration status" | grep -qxE "$1"
}

has_arrived() {
	! ask_monitor g "info status" | grep -q inmigrate && migration_is completed
}

# listen on|off [QEMU-ARG]...: the first says whether post-copy is.
listen() {
	bare=$(bare_instructions) postcopy=$1
	shift
	start_linux g 6.1 1 -m 128 -incoming defer "$@"
	await_vm g
	monitor g "migrate_set_capability postcopy-ram $postcopy"
	ask_monitor g "migrate_incoming tcp:0:4444" >/dev/null
}

# send HOST on|off [BYTES-A-SECOND]
send() {
	monitor g "migrate_set_capability postcopy-ram $2"
	monitor g "migrate_set_parameter max-bandwidth ${3:-1G}"
	monitor g "migrate_set_parameter downtime-limit ${downtime_limit:-300}"
	ask_monitor g "migrate -d tcp:host-$1:4444" >/dev/null
	[ "$2" = off ] || ask_monitor g migrate_start_postcopy >/dev/null
}

await_departure() {
	until migration_is "completed|failed|cancelled"; do sleep 0.5; done
	migration_is completed || fail "the migration did not complete: $(ask_monitor g "info migrate")"
}

expect_protected() {
	expect "the guest's own check" "$ABSENT" "$(in_guest g "probe exposure")"
	expect "user instructions outside any view" "$bare" "$(bare_instructions)"
	eventually "it has gates" has_field g mode gates
	expect "its state" protected "$(status_field g state)"
}

swap_hosts() {
	local was=$here
	here=$there there=$was
}
