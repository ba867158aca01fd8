# shellcheck shell=dash disable=SC2154
# A whole system under Secure Boot, whose modules DKMS has signed. Takes $modules: ours if its key is enrolled, or else stock.

# The kernel marks a module from outside its tree with O, and one without a known signature with E.
taints() {
	echo "$(cat /sys/module/kvm/taint)/$(cat /sys/module/kvm_amd/taint)"
}

must dmesg
expect_said "[Ss]ecure boot enabled"
must cat /sys/kernel/security/lockdown
expect_said '\[integrity\]'
must louver check --kernel "$(uname -r)"
must journalctl -k -p err -t louver
complaints=$(grep -c "the kernel has refused Louver's KVM modules" /tmp/said || true)
if [ "$modules" = ours ]; then
	expect "the modules' taints" O/O "$(taints)"
	expect "complaints in the kernel's log" 0 "$complaints"
else
	expect "the modules' taints" / "$(taints)"
	expect "complaints in the kernel's log" 1 "$complaints"

	echo "The control, without the fallback:"
	must modprobe -r kvm_amd kvm
	expect "modprobe's status" 1 "$(status_of modprobe -C /dev/null kvm_amd)"
	expect_said "Key was rejected"
	[ ! -e /dev/kvm ] || fail "there is a KVM"

	echo "udev's own way of loading it:"
	must udevadm trigger --action add --subsystem-match cpu --settle
	must modprobe -r --first-time kvm_amd

	echo "The stock modules get the operator's options:"
	echo "options kvm halt_poll_ns=1234" >/etc/modprobe.d/local.conf
	must modprobe kvm_amd nested=0
	expect "they" "1234 0" "$(cat /sys/module/kvm/parameters/halt_poll_ns /sys/module/kvm_amd/parameters/nested | xargs)"
fi
boot_old g 1
expect "a guest's answer" "$PRESENT" "$(in_guest g exposure)"
