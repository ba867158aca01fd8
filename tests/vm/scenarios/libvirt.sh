# shellcheck shell=dash disable=SC2154,SC2034
# Under the real libvirtd and AppArmor, a required guest never runs unprotected, and is never killed.

# shellcheck source=tests/vm/scenarios/parts/domain.sh
. /in/scenarios/parts/domain.sh

wish() {
	echo "<louver:protection xmlns:louver='urn:louver:1'>$1</louver:protection>"
}

expect_never_bare() {
	expect_gates_and_work
	expect "user instructions outside any view" "$bare" "$(bare_instructions)"
}

must qemu-img create -f qcow2 /var/lib/libvirt/images/g.qcow2 1M
DISK="<disk type='file'><driver type='qcow2'/><source file='/var/lib/libvirt/images/g.qcow2'/><target dev='hda'/></disk>"

echo "Metadata strengthens the host's default, even with the daemon stopped:"
set_policy off
must systemctl stop louver
define_domain "$(wish required)" "$DISK"
rm -rf /var/lib/louver/self-test
make_pipes
must virsh start g --paused
must louver check
expect_said "^self-test  passed"
# The self-test's own guests have run unprotected.
bare=$(bare_instructions)
must virsh resume g
await_guest g
expect "QEMU's confinement" "libvirt-$UUID (enforce)" "$(cat "/proc/$(qemu_pid)/attr/current")"
expect "libvirtd's" "libvirtd (enforce)" "$(cat "/proc/$(pidof libvirtd)/attr/current")"
must systemctl start louver
expect_never_bare

echo "Save and restore, and a snapshot:"
must virsh save g /var/lib/libvirt/images/g.saved
must virsh restore /var/lib/libvirt/images/g.saved
expect_never_bare
must virsh snapshot-create-as g first
expect_workers g
survive_nmis g 10
must virsh snapshot-revert g first
expect "its count of NMIs, which is back to the snapshot's" 0 $(($(answer g nmis-off)))
expect_never_bare

echo "libvirtd restarts while the command is broken:"
pid=$(qemu_pid)
mv /usr/bin/louver /tmp
printf '#!/bin/sh\nexit 1\n' >/usr/bin/louver
chmod +x /usr/bin/louver
must systemctl restart libvirtd
expect "the domain, and its process" "running $pid" "$(virsh domstate g) $(qemu_pid)"
mv /tmp/louver /usr/bin
expect_never_bare
must virsh save g /var/lib/libvirt/images/g.saved

echo "Metadata cannot weaken the default, and a stock host refuses:"
set_policy required
define_domain "$(wish off)" "$DISK"
eventually "the modules are free" rmmod kvm_intel kvm
insmod "/lib/modules/$(uname -r)/kernel/arch/x86/kvm/kvm.ko.xz"
insmod "/lib/modules/$(uname -r)/kernel/arch/x86/kvm/kvm-intel.ko.xz"
must udevadm settle
expect "status of the start" 1 "$(status_of virsh start g)"
expect_said "protection is required, and the loaded KVM modules are the stock ones"
expect "status of an arrival from a file" 1 "$(status_of virsh restore /var/lib/libvirt/images/g.saved)"
expect_said "protection is required, and the loaded KVM modules are the stock ones"

echo "The control: when only preferred, it starts there, unprotected."
set_policy preferred
start_domain
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
expect_range "user instructions outside any view" $((bare + 1000)) 100000000000 "$(bare_instructions)"
must journalctl -b
expect "AppArmor's denials that name Louver" 0 "$(grep DENIED /tmp/said | grep -c louver)"
