# shellcheck shell=dash
# On a whole system with the packages, a guest is protected with no command.

expect "the daemon" active "$(systemctl is-active louver)"
must louver check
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

echo "Removing the package stands the host down:"
echo Y >/sys/module/kvm_intel/parameters/arm
must dpkg --remove --force-depends louver
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
expect "new VMs are armed" N "$(cat /sys/module/kvm_intel/parameters/arm)"
