# shellcheck shell=dash disable=SC2034
# The old test kernel as libvirt's domain g, on a whole system.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

export LIBVIRT_DEFAULT_URI=qemu:///system
UUID=0123abcd-0000-4000-8000-00000000beef

# Busy vCPUs would take half of a lone processor.
systemctl set-property --runtime machine.slice CPUWeight=2
# Two emulated clocks drift far apart.
echo "keepalive_interval = -1" | tee -a /etc/libvirt/qemu.conf >>/etc/libvirt/libvirtd.conf

make_pipes() {
	# libvirt gives them to its own user.
	echo 0 >/proc/sys/fs/protected_fifos
	rm -f /tmp/g.shell.*
	mkfifo -m 666 /tmp/g.shell.in /tmp/g.shell.out
}

# define_domain [METADATA [DEVICES]]
define_domain() {
	cat >/tmp/g.xml <<-END
		<domain type='kvm'>
		<name>g</name><uuid>$UUID</uuid><metadata>${1-}</metadata>
		<memory unit='MiB'>256</memory>
		<os><type machine='pc'>hvm</type><kernel>/in/guests/old/kernel</kernel></os>
		<features><acpi/></features><cpu mode='host-passthrough'/>
		<clock offset='utc'><timer name='pit' tickpolicy='discard'/></clock>
		<devices>
		<serial type='pipe'><source path='/tmp/g.shell'/></serial>
		<controller type='usb' model='none'/><memballoon model='none'/>${2-}
		</devices>
		</domain>
	END
	must virsh define /tmp/g.xml
}

start_domain() {
	make_pipes
	must virsh start g
	await_guest g
}

set_policy() {
	write_policy "$@"
	must systemctl reload louver
}

qemu_pid() {
	cat /run/libvirt/qemu/g.pid
}

expect_gates_and_work() {
	eventually "it has gates" has_field g mode gates
	expect_isolated g exposure
	expect_workers g
}
