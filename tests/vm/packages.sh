#!/bin/bash
# Installs, upgrades around and removes the packages in a real Debian. It leaves that system with
# the DKMS modules in build/systems/SUITE-SERIES-dkms, and the prebuilt ones in build/deb.
#
# usage: tests/vm/packages.sh bookworm|trixie SERIES
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
source "$here/../common.sh"
suite=$1 series=$2
tree=$build/systems/$suite-$series.tree said=$build/systems/$suite-$series.said

inside() {
	in_system "$tree" "$@"
}

# must COMMAND...: inside, with its output in $said.
must() {
	inside "$@" >"$said" 2>&1 || die "FAILED: '$*' gave status $?: $(tail -n 40 "$said")"
}

expect_said() {
	grep -m1 -E "$1" "$said" || die "FAILED: expected '$1' in: $(tail -n 40 "$said")"
}

# expect_kvm ours|stock WHEN
expect_kvm() {
	local status=0 expected=0
	[[ $1 == ours ]] || expected=3
	inside louver check --kernel "$release" || status=$?
	((status == expected)) || die "FAILED: $2, check gave status $status"
	[[ $1 == ours ]] || expect_stock_files "$2"
	echo "ok: $1 modules $2"
}

expect_stock_files() {
	[[ $(module_sums) == "$stock_sums" ]] || die "FAILED: $1, the modules are not the stock ones"
}

module_sums() {
	inside sh -c "modinfo -k $release -n kvm kvm_intel kvm_amd | xargs sha256sum"
}

# repack PACKAGE VERSION [COMMAND]: as /tmp/repacked.deb, with another version. The command runs among its files.
repack() {
	local files=$tree/tmp/repacked
	rm -rf "$files" "$tree/tmp/$1"_*
	must sh -c "cd /tmp && apt-get download $1 && dpkg-deb -R $1_*.deb repacked"
	sed -i "s/^Version: .*/Version: $2/" "$files/DEBIAN/control"
	(cd "$files" && eval "${3-}")
	dpkg-deb -Znone --build "$files" "$files.deb" >/dev/null
}

# publish VERSION KEY: to the repository that the system's apt reads.
publish() {
	exclusively deb make -s -C "$root" deb VERSION="$1" DEBS="$tree/debs" REPO_KEY="$2" >"$said" 2>&1 || die "FAILED: $(<"$said")"
}

expect_update_refused() {
	! inside apt-get update --error-on=any >"$said" 2>&1 || die "FAILED: apt has taken $1"
	expect_said "$2"
}

need_tools apt-utils gnupg
export GNUPGHOME
GNUPGHOME=$(mktemp -d)
mkdir -p "$build/systems"
trap 'gpgconf --kill all; rm -rf "$tree" "$GNUPGHOME"' EXIT
copy_system "$suite" "$tree" "$series"
release=$(system_release "$tree")
# shellcheck disable=SC2016 # dpkg expands it
version=$(inside dpkg-query -Wf '${Version}' "linux-image-$release")
stock_sums=$(module_sums)
ours=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
for key in publisher stranger; do
	gpg --quiet --batch --passphrase '' --quick-generate-key $key ed25519 sign
done

echo "DKMS, from a signed repository:"
publish "$ours~before" publisher
install -D -m 644 "$tree/debs/louver.asc" "$tree/etc/apt/keyrings/repository.asc"
echo "deb [signed-by=/etc/apt/keyrings/repository.asc] file:/debs ./" >"$tree/etc/apt/sources.list.d/repository.list"
must apt-get update --error-on=any
# Debian publishes a source some days before its signed kernel.
must apt-get install -y --no-install-recommends --allow-downgrades "linux-source-$series=$version"
must apt-get install -y --no-install-recommends louver-dkms
expect_kvm ours "after the installation"

echo "An upgrade from there:"
publish "$ours" stranger
expect_update_refused "another key's repository" "NO_PUBKEY|Missing key"
publish "$ours" publisher
echo >>"$tree/debs/Packages"
expect_update_refused "a changed index" "[Hh]ash [Ss]um mismatch|unexpected size"
publish "$ours" publisher
must apt-get update --error-on=any
must apt-get install -y --only-upgrade louver louver-dkms
expect_kvm ours "after the upgrade"
must dkms status louver
expect_said "^louver/$ours, .*: installed$"
(($(grep -c ^louver/ "$said") == 1)) || die "FAILED: the earlier build is left: $(<"$said")"
must sh -c "cd /lib/modules/$release/kernel/arch/x86/kvm && ls kvm.ko* kvm-intel.ko* kvm-amd.ko*"
rm "$tree"/debs/*~before*
must sh -c "test -L /etc/systemd/system/multi-user.target.wants/louver.service && louver daemon --check"
must sh -c "zcat /usr/share/man/man1/louver-vm-protect.1.gz /usr/share/man/man1/louver-daemon.1.gz"
expect_said mitigate
must bash -c ". /usr/share/bash-completion/completions/louver && complete -p louver"
pack_system "$tree" "$build/systems/$suite-$series-dkms"
cp "$tree/var/lib/dkms/mok.pub" "$build/systems/$suite-$series-dkms/dkms.der"

echo "Prebuilt and signed:"
mkdir "$tree/checkout"
cp -r "$root"/{Cargo.toml,kernel,packaging} "$tree/checkout"
must openssl req -new -x509 -newkey rsa:2048 -nodes -subj /CN=louver-test -keyout /tmp/key -outform DER -out /tmp/cert
must env SIGN_KEY=/tmp/key SIGN_CERT=/tmp/cert /checkout/packaging/build "$release"
cp "$tree"/checkout/build/deb/*.deb "$build/deb"
must apt-get remove -y louver-dkms
expect_kvm stock "without louver-dkms"
must sh -c "apt-get install -y /checkout/build/deb/*.deb"
expect_kvm ours "from the prebuilt package"
must modinfo -k "$release" -F signer kvm_intel
expect_said louver-test

echo "A security update that keeps the kernel's name:"
repack "linux-image-$release" "$version+1"
must dpkg -i /tmp/repacked.deb
expect_said "warning: $series.* keeps its stock KVM"
expect_kvm stock "once the kernel is newer than they"
must sh -c "dpkg -i /debs/louver-dkms_*.deb"
expect_said "keeps its stock KVM: install linux-headers"
expect_kvm stock "while the headers and source are older"

echo "A source that Louver's patch does not fit:"
must dpkg -r "louver-modules-$release"
sed -i 's/kvm_arch_pre_destroy_vm/no_such_call/' "$tree"/usr/src/louver-*/hooks/common.patch
must apt-get install -y --allow-downgrades "linux-image-$release=$version"
expect_said "keeps its stock KVM: the build failed"
must sh -c "cat /var/lib/dkms/louver/*/build/make.log"
expect_said "the hook destroy-vm does not fit"
expect_kvm stock "after a failed build"
must dpkg --audit
[[ ! -s $said ]] || die "FAILED: $(<"$said")"

if [[ $suite == bookworm ]]; then
	echo "Another series:"
	must apt-get install -y --no-install-recommends linux-image-cloud-amd64
	expect_said "warning: 6.1.0-.* keeps its stock KVM"
fi

echo "Removal:"
must sh -c "apt-get install -y /checkout/build/deb/*.deb"
expect_kvm ours "before the removal"
must apt-get remove -y louver
expect_stock_files "after the removal"
[[ -z $(inside sh -c "echo | /etc/libvirt/hooks/qemu.d/louver g prepare begin - 2>&1 || echo refused") ]] ||
	die "FAILED: the hook that is left behind is in the way"
rm "$tree/etc/apt/sources.list.d/repository.list"
must apt-get purge -y 'louver*'
left=$(inside find /etc /usr /var -name '*louver*')
[[ -z $left ]] || die "FAILED: left behind: $left"
echo "ok: nothing is left"
