# shellcheck shell=dash
# What /lab/ghosts.sh runs inside a guest, as root.

set_up() {
	load_modules /tools/in/ghosts/modules
	rm /etc
	mkdir -p /etc /home /run/sshd /dev/pts
	ln -s /tools/in /in
	ln -s /proc/self/fd /dev/fd
	mount -t devpts pts /dev/pts
	chmod 1777 /tmp
	chmod 755 /
	printf '%s\n' root:x:0:0::/:/bin/sh sshd:x:100:100::/:/bin/false 'alice:*:1000:1000::/home/alice:/bin/sh' >/etc/passwd
	echo alice:x:1000: >/etc/group
	echo 127.0.0.1 localhost >/etc/hosts
	ip link set lo up
	mount -t ext4 /dev/vdb /home
	mkdir /home/alice
	chown 1000:1000 /home/alice
	ln -s /in/ghosts/lib/louver/louver-proxy /bin/louver
	ln -s /in/ghosts/toys/usr/bin/toy /bin/toy
}

# start_sshd: for the keys in /etc/authorized.
start_sshd() {
	/usr/bin/ssh-keygen -q -t ed25519 -N '' -f /etc/host-key
	/usr/sbin/sshd -f /dev/null -h /etc/host-key -o AuthorizedKeysFile=/etc/authorized -o StrictModes=no -o PidFile=none \
		-o 'Subsystem sftp internal-sftp'
}

# watch_steps COMMAND: alice runs it, and it says "ready" before each line that it reads.
watch_steps() {
	local line
	rm -f /tmp/to /tmp/from
	mkfifo /tmp/to /tmp/from
	su alice -c "cd; exec $1" </tmp/to >/tmp/from &
	echo $! >/proc/watcher
	while read -r line && [ "$line" = ready ]; do
		# Until all its threads sleep again.
		sleep 0.1
		echo step
		cat /proc/watcher
		echo >&3
	done 3>/tmp/to </tmp/from
	wait $!
}
