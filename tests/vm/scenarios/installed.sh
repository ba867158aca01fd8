# shellcheck shell=dash
# On a whole system with the packages, a guest is protected with no command.

expect "the daemon" active "$(systemctl is-active louver)"
eventually "it has had the host pass its self-test" sh -c 'louver check | grep -q "^self-test  passed"'
must louver check --kernel "$(uname -r)"
boot_old g 1
make_nice g
eventually "the guest has gates" has_field g mode gates
expect_isolated g exposure
eventually "the journal has the interval before that" \
	sh -c 'journalctl -u louver -p warning | grep -q "event=unprotected_interval vm=\"g\""'

echo "The ghosts' service runs a shipped manifest's program:"
must louver ghost enroll here bzip2
echo "OPTIONS=--socket=here=/var/lib/louver-ghost/socket" >/etc/default/louver-ghost
must systemctl start louver-ghost
ghost="/usr/lib/louver/louver-proxy ghost run --socket /var/lib/louver-ghost/socket --"
expect "a round trip" words "$(echo words | $ghost bzip2 | $ghost bzcat)"
echo "OPTIONS=" >/etc/default/louver-ghost
must systemctl restart louver-ghost
must systemctl stop louver-ghost
expect "how it has ended" success "$(systemctl show --value -p Result louver-ghost)"

echo "A kernel that refuses the modules gets its own:"
stop_guest g
eventually "the modules can be unloaded" modprobe -r kvm_intel kvm
mv /lib/modules/"$(uname -r)"/updates/dkms/kvm-intel.ko* /tmp/intel
echo damaged >"$(modinfo -n kvm | sed 's/kvm\.ko/kvm-intel.ko/')"
must modprobe kvm_intel
expect "check's status" 3 "$(status_of louver check)"
expect_said "the kernel has refused Louver's modules, so the stock ones are loaded"
must modprobe -r kvm_intel kvm
mv /tmp/intel "$(modinfo -n kvm | sed 's/kvm\.ko/kvm-intel.ko/')"
expect "modprobe's status for a wrong option" 1 "$(status_of modprobe kvm_intel ept=maybe)"
must modprobe kvm_intel
boot_old g 1
make_nice g
eventually "the guest has gates" has_field g mode gates

echo "Removing the package stands the host down:"
echo Y >/sys/module/kvm_intel/parameters/arm
must dpkg --remove --force-depends louver
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
expect "new VMs are armed" N "$(cat /sys/module/kvm_intel/parameters/arm)"
