# shellcheck shell=dash
# A host that cannot run a cell says so, and `louver vm` and cells keep out of each other's way.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

set_tracer counting
cp -r /in/libraries /tmp/stage
cd /tmp/stage || exit

# in_cell BACKEND COMMAND...
in_cell() {
	local backend="$1"
	shift
	timeout 100 bin/louver lib run --quiet --backend "$backend" --user nobody --protect direct.toml -- "$@"
}

# expect_unavailable BACKEND PATTERN
expect_unavailable() {
	expect "status" 3 "$(status_of in_cell "$1" ./calls add)"
	expect_said "the $1 back end is not available: $2"
}

for backend in vmfunc pagetable; do
	expect "a call under $backend" 42 "$(in_cell $backend ./calls add)"
done

mkfifo -m 666 /tmp/line
in_cell vmfunc sh -c 'echo $$ >/tmp/line; read -r _ </tmp/line; exec ./calls add' >/tmp/result &
read -r cell </tmp/line
expect "status of protecting a cell" 3 "$(status_of louver vm protect "$cell")"
expect_said "it is a cell"
echo >/tmp/line
wait $!
expect "its call afterwards" 42 "$(cat /tmp/result)"

echo 1 >/sys/module/kvm_intel/parameters/arm
expect_unavailable vmfunc ".* this host gives each new VM the views of"
expect "a call under pagetable, on a host that arms each VM" 42 "$(in_cell pagetable ./calls add)"

write_policy required
start_daemon
in_cell pagetable sh -c 'read -r _ </tmp/line; exec ./calls add' >/tmp/result &
await_event "event=(protected|exposed|held) "
eventually "the daemon has been round" has_metric 'louver_vm_held{' 0
expect "cells that the daemon holds" 0 "$(louver vm list --json | fields state | grep -c held)"
echo >/tmp/line
wait $!
expect "a call under pagetable, where every VM requires protection" 42 "$(cat /tmp/result)"
stop_daemon

mount --bind /dev/null /dev/kvm
expect_unavailable pagetable "/dev/kvm does not answer as KVM"
umount /dev/kvm

until rmmod kvm_intel 2>/dev/null; do sleep 0.1; done
expect_unavailable pagetable "there is no /dev/kvm"
modprobe kvm_intel ept=0
expect_unavailable pagetable "/dev/kvm cannot run a cell"
