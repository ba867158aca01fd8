# shellcheck shell=dash disable=SC2154,SC2034,SC2016
# The daemon keeps guests as its policy says, and they stay isolated without it.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

UUID=0123abcd-0000-4000-8000-00000000beef
ODD_NAME='a"} 1\
event=protected $(reboot)'

# boot [QEMU-ARG]...
boot() {
	start_test_kernel g old 1 "$@"
	await_guest g
	make_nice g
}

reader() {
	cat /proc/"$daemon"/task/*/children | xargs
}

reader_field() {
	sed -n "s/^$1:\t//p" "/proc/$(reader)/status" | xargs
}

# hook OPERATION WISH: as libvirt calls it. Prints its status.
hook() {
	echo "<domain type='kvm'><name>g</name><uuid>$UUID</uuid><metadata>
		<protection xmlns='urn:louver:1'>$2</protection></metadata></domain>" |
		status_of start-stop-daemon -S -c "${as_user:-root}" -n none -a /in/libvirt-hook -- g "$1" begin -
}

guest_patience=20
pass_self_test
dmesg -c >/dev/null

echo "A wrong policy, on a host that has had none:"
write_policy sometimes
expect_refusal 1 "policy.toml, line 3: .*sometimes" louver daemon --check
expect_refusal 1 "policy.toml, line 3: .*sometimes" louver daemon

echo "The control: with no daemon, a guest starts unprotected."
boot -uuid $UUID
expect_range "user instructions outside any view" 1000 100000000000 "$(bare_instructions)"

echo "A guest that runs already:"
printf '\357\273\277version = 1\r\n[default]\r\nprotection = "preferred"\r\n' >$POLICY
start_daemon
await_event 'event=protected vm="g" .* mode="gates"'
must grep -q "^event=unprotected_interval vm=\"g\" uuid=\"$UUID\" .* seconds=" /tmp/events
expect_isolated g exposure
expect_refusal 1 "another daemon" louver daemon
expect "the reader's user, capabilities and seccomp" "65533 65533 65533 65533 0000000000000000 2" \
	"$(reader_field Uid) $(reader_field CapPrm) $(reader_field Seccomp)"

echo "Its evidence:"
began=$(date +%s)
must louver vm audit g --json
expect "the audit's VM and first verdict" "$UUID CVE-2017-5754 mitigated" \
	"$(field uuid </tmp/said) $(field id </tmp/said) $(field verdict </tmp/said)"
expect_range "its date" "$began" "$(date +%s)" "$(date -ud "$(field date </tmp/said | tr T ' ' | cut -c1-19)" +%s)"
expect "its module" "$(tail -c 20 /sys/module/kvm_intel/notes/.note.gnu.build-id | xxd -p)" \
	"$(field module_build </tmp/said)"
expect "its microcode, of which Bochs has none, and SMT" "null $(cat /sys/devices/system/cpu/smt/control)" \
	"$(field microcode </tmp/said) $(field smt </tmp/said)"
expect "Meltdown, among what remains" 0 "$(fields remaining </tmp/said | grep -c CVE-2017-5754)"
must louver vm report g
# A guest that ran before its gates were placed has trapped, and so gets a second plan.
expect "the report's events" "protected gates_placed" "$(sed -n 's/^  20.*Z  //p' /tmp/said | uniq | xargs)"
expect "its gates" "$(status_field g vectors) $(status_field g returns)" \
	"$(grep -c ' vector ' /tmp/said) $(sed -n '/^Gates/,$p' /tmp/said | grep -c ' return$')"
expect_range "its hottest addresses" 1 20 "$(sed -n '/^Hottest/,/^Gates/p' /tmp/said | grep -c 0x)"

echo "Changes by hand, and a reader that dies:"
kill -9 "$(reader)"
must louver vm unprotect g
await_event "event=unprotected_interval"
must louver vm protect g --mode trap
eventually "the gates are back" has_field g mode gates
must louver vm protect g --mode trap --tracking cr3
eventually "the default tracker is back" has_field g tracking roots

echo "Changes of policy:"
change_policy required "[[vm]]" "uuid = '$UUID'" "protection = 'off'"
await_event 'event=unprotected .*its policy is off'
expect_exposed g exposure
expect "the audit's verdict" exposed "$(field verdict </tmp/said)"
eventually "the metrics count it" has_metric 'louver_unprotected_vms{policy="off"}' 1
change_policy required "exit_budget = 0"
await_event 'event=protected .*policy="required" mode="gates"'
change_policy off "oops"
await_event 'event=policy_refused .*line 4'
must has_metric louver_policy_valid 0
expect "state under the wrong policy" protected "$(status_field g state)"

echo "With the daemon dead:"
kill_daemon
expect_isolated g exposure
bare=$(bare_instructions)
stop_guest g
boot -name "guest=$ODD_NAME" -uuid $UUID
expect_workers g
expect "user instructions outside any view, in a new guest" "$bare" "$(bare_instructions)"
expect "its mode" trap "$(status_field $UUID mode)"

echo "The policy file is still wrong, so the last good one holds:"
start_daemon
await_event 'event=protected .*policy="required" mode="gates"'
must grep -qF 'vm="a\"} 1\\\nevent=protected $(reboot)"' /tmp/events
expect "unprotected intervals" 0 "$(grep -c ^event=unprotected /tmp/events)"
expect "lines of the list, which has the name as text" 2 "$(louver vm list | wc -l)"
eventually "the name is text in the metrics" has_metric 'louver_vm_isolated{name="a\"} 1\\\nevent=protected' 1
metrics | sed 's/^/metrics: /'
monitor g system_reset
await_guest g
eventually "the gates are back after a reset" has_field $UUID mode gates
expect "user instructions outside any view" "$bare" "$(bare_instructions)"

echo "A guest that has to trap:"
must in_guest g split-root
change_policy required "exit_budget = 100" "budget_seconds = 2"
await_event 'event=over_budget .*policy="required"'
eventually "the metrics show it" has_metric 'louver_vm_over_budget{' 1
expect "its state, when required" protected "$(status_field $UUID state)"
change_policy preferred "exit_budget = 100" "budget_seconds = 2"
await_event 'event=over_budget .*policy="preferred"'
expect "its state, when preferred" protected "$(status_field $UUID state)"
change_policy off
await_event 'event=unprotected .*its policy is off'
expect "new VMs are armed" N "$(cat /sys/module/kvm_intel/parameters/arm)"

echo "libvirt's hook:"
expect "a start that metadata requires protection for" 0 "$(hook prepare required)"
expect "new VMs are armed" Y "$(cat /sys/module/kvm_intel/parameters/arm)"
await_event 'event=protected .*policy="required"'
expect "a misspelt wish, on a start and on a reconnect" "1 0" "$(hook prepare always) $(hook reconnect always)"
expect "the domain's release" 0 "$(hook release required)"
await_event 'event=unprotected .*its policy is off'
expect "a start by a user's own libvirt, which can write nothing of the host's" 0 \
	"$(as_user=nobody hook prepare off)"
expect "the same with a wish that no daemon would learn of" 1 "$(as_user=nobody hook prepare required)"

echo "The daemon holds on to nothing:"
stop_guest g
await_event "event=ended"
must grep -q ^event=unprotected_interval /tmp/events
eventually "the module can be unloaded" rmmod kvm_intel
must has_metric louver_host_ready 0
expect "lapses in the kernel's own log" 4 "$(dmesg | grep -c 'louver: kvm-.*: protection is off')"
expect "a required start and one that is off, on this host now" "3 0" "$(hook prepare required) $(hook prepare off)"
