# shellcheck shell=dash disable=SC2154,SC2034,SC2119
# The role switches two stock hosts under a running guest, and rolls one back.

# shellcheck source=tests/vm/scenarios/parts/domain.sh
. /in/scenarios/parts/domain.sh
# shellcheck source=lab/host/pair.sh
. /lab/pair.sh

# play [OPTION]...: prints its status.
play() {
	{
		ansible-playbook -i /tmp/inventory.yml /in/ansible/roll-out.yml "$@" 2>&1 && echo 0 >&3 || echo $? >&3
	} | tee /tmp/said | busybox awk '{ sub(/ \*+$/, "") } !/^(skipping|$)/ { print; fflush() }' >&2
} 3>&1

# expect_same_life HOST
expect_same_life() {
	local now
	now=$(($(on "$1" in_guest g rounds)))
	expect_range "rounds, which a reboot would start anew" $((rounds + 1)) 1000000000 $now
	rounds=$now
	expect "its checksum" "$checksum" "$(on "$1" in_guest g checksum)"
	expect "boots that it has announced" "0 0" "$(count_boots) $(on b count_boots)"
}

# A line of our own marks the end of what the guest has said.
count_boots() {
	local line boots=0
	echo end >&0
	while read -r line && [ "${line%end}" = "$line" ]; do
		[ "${line#*guest-status}" = "$line" ] || boots=$((boots + 1))
	done
	echo $boots
} <>/tmp/g.shell.out

export ANSIBLE_PIPELINING=1 ANSIBLE_TIMEOUT=300 LC_ALL=C.UTF-8
export ANSIBLE_SSH_ARGS="-o ControlMaster=auto -o ControlPersist=2h"
# The default exchange takes an emulated processor seconds.
echo "KexAlgorithms curve25519-sha256" >/root/.ssh/config
# Both hosts boot from one image, and libvirt will not migrate to itself.
echo "host_uuid = \"0000000$side-0000-4000-8000-000000000000\"" >>/etc/libvirt/libvirtd.conf
systemctl restart libvirtd
make_pipes
join_hosts

cat >/tmp/inventory.yml <<END
all:
  hosts: {host-a: {ansible_connection: local}, host-b: }
  vars:
    ansible_user: root
    ansible_python_interpreter: /usr/bin/python3
    louver_packages: [$(echo /in/deb/*.deb | tr ' ' ,)]
    louver_policy: "version = 1\n[default]\nprotection = 'required'\n"
END
define_domain
start_domain
checksum=$(in_guest g checksum) rounds=$(($(in_guest g rounds)))
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"

echo "A guest that libvirt does not manage stops it before any change:"
start_qemu stray 1 -S
await_vm stray
expect "status" 2 "$(play)"
expect_said "process $(cat /tmp/stray.pid) .*libvirt does not manage it"
stop_guest stray

echo "A run that fails with the guest away stops at the limit:"
echo "[{fail: {msg: planted}}]" >/tmp/failing.yml
expect "status" 2 "$(play -e louver_return_tasks=/tmp/failing.yml)"
expect "the guest on host b" running "$(on b virsh domstate g)"
on b must test ! -e /usr/bin/louver
bare=$(bare_instructions)

echo "The next goes on:"
expect "status" 0 "$(play --limit host-a --skip-tags preflight)"
expect_gates_and_work
expect_same_life a

echo "Host b switches under the guest too, which is never unprotected on host a:"
must virsh migrate --live --p2p g qemu+ssh://host-b/system
expect "its check on stock modules" "$PRESENT" "$(on b in_guest g exposure)"
expect "status" 0 "$(play --limit host-b -e louver_spare=host-a)"
on b expect_gates_and_work
expect_same_life b
expect "user instructions outside any view, on host a since its switch" "$bare" "$(bare_instructions)"

echo "Rolling host b back:"
expect "status" 0 "$(play --limit host-b -e louver_spare=host-a -e louver_state=absent --skip-tags preflight)"
on b must test ! -e /dev/louver
expect "the guest's own check" "$PRESENT" "$(on b in_guest g exposure)"
expect_same_life b
