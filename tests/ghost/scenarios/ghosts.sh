# shellcheck shell=dash disable=SC2154,SC2016
# Debian's programs as ghosts of a real guest, over vsock, and what that guest's memory and disk then hold.

# shellcheck source=lab/host/ghosts.sh
. /lab/ghosts.sh

G="louver ghost run --quiet --"
uuid=0123abcd-0000-4000-8000-00000000beef

# same WHAT EXPECTED COMMAND: $R is empty for the unshielded run, which has its own home.
same() {
	expect "$1, as a ghost" "$2" "$(as_alice g "R=\"$G \"; P=; $3" | xargs)"
	expect "$1, unshielded" "$2" "$(as_alice "$control" "R=; P=/usr/bin/; $3" | xargs)"
}

# expect_forms GUEST IN-MEMORY ON-DISK FILE...
expect_forms() {
	local guest=$1 in_memory=$2 on_disk=$3
	shift 3
	must in_guest "$guest" sync
	ask_monitor "$guest" "dump-guest-memory /tmp/dump" >/dev/null
	expect_range "secrets in the memory of $guest" "$in_memory" $((in_memory ? $# : 0)) "$($toy find /tmp/dump "$@")"
	expect_range "secrets on its disk" "$on_disk" $((on_disk ? $# : 0)) "$($toy find "/tmp/$guest-home.img" "$@")"
	rm /tmp/dump
}

for group in bzip2 gpg ssh cc; do
	must louver ghost enroll $uuid $group
done
enroll_toy $uuid
boot_for_ghosts g 3 -uuid $uuid
expect "with no daemon" 3 "$(status_of as_alice g "$G bzip2 --version")"
expect_said "no daemon answers at the host's vsock port"
echo "+memory +pids" >/sys/fs/cgroup/cgroup.subtree_control
ghost_cgroup=/sys/fs/cgroup/ghosts start_ghost_daemon --cgroups
# It takes the other's UUID as its name.
control=$uuid
boot_for_ghosts $control 4
expect "from another VM" 1 "$(status_of as_alice $control "$G bzip2 --version")"
expect_said "no program is enrolled for this VM"
must louver ghost enroll g bzip2
expect "enrolled in two ways" 1 "$(status_of as_alice g "$G bzip2 --version")"
expect_said "both by UUID and by name"
must louver ghost withdraw g bzip2

same "compression" "0 0 2" 'seq 30000 >a; cp a b; B=${P:+/tools/bin/}bzip2; $R$B b; $R$B -dc b.bz2 | cmp - a; echo $?;
	/tools/bin/bzip2 <a | cmp - b.bz2; echo $?; $R$B -t a 2>/dev/null; echo $?'
same "a compilation" "7 1" 'echo "int main(void) { return 7; }" >a.c; $R${P}gcc -O2 a.c; ./a.out; echo $?;
	$R${P}gcc -c b.bz2 none.c 2>/dev/null; echo $?'
same "gpg" "0 1 0 1" 'exec 2>/dev/null; X=$R${P}gpg; $X --batch --passphrase "" --quick-gen-key a@example.org future-default;
	echo $?; $X -b a; $X --status-fd 1 --verify a.sig a | grep -c GOODSIG; $X -er a@example.org <a | $X -d | cmp - a; echo $?;
	$X --verify a.sig a.c; echo $?'
same "ssh-keygen" "0 1" '$R${P}ssh-keygen -q -t ed25519 -N "" -f ~/.ssh/id_ed25519; echo $?;
	$R${P}ssh-keygen -y -f .ssh/id_ed25519 | tee public | grep -c ssh-ed25519'
for guest in g $control; do
	must in_guest "$guest" "cp /home/alice/public /etc/authorized && . /tools/lab/ghost-guest.sh && start_sshd"
done
same "ssh" "alice 7 0" 'S="$R${P}ssh -q -oStrictHostKeyChecking=accept-new localhost"; $S "id -un; exit 7"; echo $?;
	$S cat a | cmp - a; echo $?'

echo "What would bring a secret out:"
echo secret | seal $uuid bzip2 a
echo '#define SECRET 1' | seal $uuid cc a.h
expect "exporting a key" 1 "$(status_of as_alice g "$G gpg --export-secret-keys")"
expect_said "is not allowed"
expect "bzip2 -c" 1 "$(status_of as_alice g "$G bzip2 -c sealed-bzip2/a")"
expect_said "is sealed"
expect "an #include" 1 "$(status_of as_alice g 'echo "#include \"sealed-cc/a.h\"" >i.c; '"$G cc -E i.c")"
expect_said "refused: .*a.h\" is sealed"

echo "The keys, and a canary of a ghost that is running:"
canary='nc -l -p 7000 >/dev/null & until grep -q ":1B58 .* 0A " /proc/net/tcp*; do sleep 0.1; done;
	touch plain; mkdir -p sealed; mkfifo in out; exec 3<>in;
	{ $R canary sealed/canary 7000 <in >out & } ; read -r _ <out'
as_alice g "R=\"$G sealed-toy\"; $canary"
for group in gpg ssh toy; do
	must louver ghost export $uuid $group --uid 1000 --to /tmp/$group
done
cp /tmp/gpg/private-keys-v1.d/*.key /tmp/ssh
key_forms /tmp/ssh
expect_forms g 0 0 /tmp/form.* /tmp/toy/canary
as_alice $control "R=toy; $canary"
mkdir /tmp/plain
as_alice $control "cat .ssh/id_ed25519" >/tmp/plain/id_ed25519
as_alice $control "cat .gnupg/private-keys-v1.d/*" >/tmp/plain/all.key
as_alice $control "base64 sealed/canary" | base64 -d >/tmp/plain/canary
key_forms /tmp/plain
expect_forms $control 3 3 /tmp/form.* /tmp/plain/canary

echo "What the guest's kernel records of a program that is led by a secret:"
must in_guest g "killall louver"
# Timing moves the proxy's threads, and with them a few records. So the two secrets take turns in one run.
secret=07707007700707707007077007707007

# The kinds of record that come at least 12 times more often with one digit than with the other.
telling() {
	awk -v secret=$secret '/^step/ { digit = substr("-" secret, ++step, 1) }
		digit != "-" && !seen[step, $0]++ { lead[$0] += digit == 7 ? 1 : -1 }
		END { for (line in lead) if (lead[line] >= 12 || lead[line] <= -12) print line }' | cut -d' ' -f1 | sort -u | xargs
}

printf %s $secret | seal $uuid toy secret
as_alice $control "printf $secret >secret"
watch_look_up g "$G sealed-toy look_up sealed/secret" >/tmp/ghost
watch_look_up $control "toy look_up secret" >/tmp/records
expect "digits from the unshielded program's pages" $secret "$(digits_seen </tmp/records)"
expect "its records that follow the secret" "page registers" "$(telling </tmp/records)"
for kind in registers faults page; do
	expect_range "the proxy's records of $kind" 33 100000 "$(grep -c "^$kind" /tmp/ghost)"
done
expect "those that follow the secret" "" "$(telling </tmp/ghost)"

echo "A rolled-back disk, and a dead guest:"
as_alice g "cp .louver-toy.sealed old; $G sealed-toy can_write sealed/new >/dev/null; cp old .louver-toy.sealed"
expect "status" 1 "$(status_of as_alice g "$G sealed-toy can_read sealed/new")"
expect_said "has been rolled back"
as_alice g "mkfifo spinning; $G toy spin >spinning & read -r _ <spinning"
expect "ghosts at work" true "$(louver ghost list --json | field running)"
expect "its cgroup" "0::/ghosts/vm-$uuid" "$(cat "/proc/$(pidof toy)/cgroup")"
expect "MiB that it may take" 5632 $(($(cat /sys/fs/cgroup/ghosts/vm-$uuid/memory.max) >> 20))
stop_guest g
has_no_worker() { [ "$(louver ghost list --json | field running)" = false ] && ! pidof toy gpg-agent >/dev/null; }
eventually "its workers have ended, the agent's too" has_no_worker
