# shellcheck shell=dash disable=SC2154,SC2016,SC2119
# A real guest's stock clients use the three agents over vsock, and its memory then holds no piece of a key. The control
# is a second guest, in which the keys are made and the same agents run.

# shellcheck source=lab/host/ghosts.sh
. /lab/ghosts.sh

softhsm=/usr/lib/softhsm/libsofthsm2.so

take() {
	as_alice plain "base64 $1" | base64 -d
}

# give FILE: from the control to the other guest.
give() {
	must as_alice g "echo $(as_alice plain "base64 -w0 $1; echo") | base64 -d >$1"
}

both() {
	local guest
	for guest in g plain; do
		expect "$1, in $guest" "$2" "$(as_alice $guest "export SSH_AUTH_SOCK=\$HOME/ssh-agent; set -e; $3" | xargs)"
	done
}

# found FILE...: how many of them the dump holds.
found() {
	$toy find /tmp/dump "$@"
}

for group in ssh-agent gpg-agent p11-kit; do
	must louver ghost enroll g $group
done
start_ghost_daemon
boot_for_ghosts g 3
boot_for_ghosts plain 4

must as_alice plain 'set -e; mkdir -m 700 .ssh .softhsm; ssh-keygen -q -t ed25519 -N "" -f .ssh/id_ed25519;
	gpg -q --batch --passphrase "" --quick-gen-key "a <a@example.org>" future-default; gpg --export >public;
	gpg --export-ownertrust >trust; cp .ssh/id_ed25519.pub id.pub;
	openssl req -config /dev/null -x509 -newkey rsa -nodes -subj /CN=web -keyout key -out certificate 2>/dev/null;
	echo directories.tokendir = $HOME/.softhsm >softhsm.conf; export SOFTHSM2_CONF=softhsm.conf;
	softhsm2-util --init-token --free --label web --pin 1234 --so-pin 1234;
	softhsm2-util --import key --token web --label tls --id 01 --pin 1234;
	tar cf keys.tar .ssh/id_ed25519 .gnupg/private-keys-v1.d .softhsm; openssl rsa -in key -noout -text >numbers'
mkdir /tmp/keys
take keys.tar | tar x -C /tmp/keys
for pair in ssh-agent:.ssh gpg-agent:.gnupg p11-kit:.softhsm; do
	louver ghost import g "${pair%:*}" --uid 1000 --from "/tmp/keys/${pair#*:}" 2>/dev/null |
		sed -n 's/.*LOUVER_GHOST_CLAIM=//p' | tr '\n' , >>/tmp/claims
done
for file in id.pub public trust certificate; do
	give $file
done

must as_alice g 'mkdir -m 700 .gnupg; for pair in ssh-agent:ssh-agent gpg-agent:.gnupg/S.gpg-agent p11-kit:p11-kit; do
	louver ghost serve --listen $HOME/${pair#*:} -- ${pair%:*} </dev/null >>log 2>&1 &
	until [ -S ${pair#*:} ]; do sleep 0.1; done; done; gpg -q --import public; gpg --import-ownertrust trust'
must as_alice plain 'ssh-agent -a $HOME/ssh-agent >/dev/null; SSH_AUTH_SOCK=ssh-agent ssh-add -q;
	SOFTHSM2_CONF=softhsm.conf /usr/libexec/p11-kit/p11-kit-server --provider '$softhsm' -n $HOME/p11-kit pkcs11: >/dev/null'
for guest in g plain; do
	must in_guest $guest "cp /home/alice/id.pub /etc/authorized && . /tools/lab/ghost-guest.sh && start_sshd"
done

both "a login" alice 'ssh -q -oStrictHostKeyChecking=accept-new localhost id -un'
both "scp" 0 'seq 9999 >a; scp -q a localhost:b; cmp a b; echo $?'
both "commits signed by gpg and by ssh" "G G" 'git config --global user.name a; git config --global user.email a@example.org;
	git init -q work; cd work; git commit -qS --allow-empty -m gpg; git log -1 --format=%G? 2>/dev/null;
	echo a@example.org $(cat ~/id.pub) >~/signers; git config gpg.ssh.allowedSignersFile ~/signers;
	git -c gpg.format=ssh -c user.signingKey=~/id.pub commit -qS --allow-empty -m ssh; git log -1 --format=%G?'
both "git push and git clone" "ssh gpg" 'git init -q --bare bare; git -C work push -q localhost:bare HEAD;
	git clone -q localhost:bare copy; git -C copy log --format=%s'
both "decryption" text 'echo text | gpg -qer a@example.org | gpg -qd'
both "nginx's handshake" "Verification: OK" 'for kind in client_body proxy fastcgi uwsgi scgi; do T="$T ${kind}_temp_path .;"; done;
	echo "ssl_engine pkcs11; pid pid; error_log errors; env P11_KIT_SERVER_ADDRESS; events {} http { access_log off; $T
	server { listen unix:$HOME/web ssl; ssl_certificate certificate;
	ssl_certificate_key \"engine:pkcs11:pkcs11:token=web;object=tls;type=private;pin-value=1234\"; } }" >nginx.conf;
	P11_KIT_SERVER_ADDRESS=unix:path=$HOME/p11-kit PKCS11_MODULE_PATH=/usr/lib/x86_64-linux-gnu/pkcs11/p11-kit-client.so
	/in/ghosts/bin/nginx -e errors -p $HOME -c nginx.conf; openssl s_client -brief -unix web -CAfile certificate </dev/null 2>&1 | grep ^Verif'
expect "uses in the audit log" "6 sign 1 decrypt 1 sign" "$(sed -n 's/.*event=used.* action="\([a-z]*\)".*/\1/p' /tmp/ghosts.console | uniq -c | xargs)"

cp /tmp/keys/.gnupg/private-keys-v1.d/*.key /tmp/keys/.ssh
key_forms /tmp/keys/.ssh
take key | sed -n 12p | head -c 40 >/tmp/form.5
take numbers | sed -n '/^prime1/{n;n;N;p}' | tr -d ' :\n' >/tmp/digits
xxd -r -p /tmp/digits >/tmp/form.6
# A number in OpenSSL's memory has its bytes the other way round.
fold -w2 /tmp/digits | awk '{ all = $0 all } END { print all }' | xxd -r -p >/tmp/form.7
ask_monitor g "dump-guest-memory /tmp/dump" >/dev/null
expect "pieces of keys in the guest's memory" 0 "$(found /tmp/form.*)"
rm /tmp/dump
ask_monitor plain "dump-guest-memory /tmp/dump" >/dev/null
expect_range "pieces of ssh's key in the control's" 1 2 "$(found /tmp/form.[12])"
expect_range "of gpg's" 1 2 "$(found /tmp/form.[34])"
expect_range "of nginx's" 1 3 "$(found /tmp/form.[567])"
