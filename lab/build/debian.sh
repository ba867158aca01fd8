# shellcheck shell=bash disable=SC2154
# Fetches Debian's packages from this machine's mirrors, without installing them.

# private_apt COMMAND ARG...: apt with its own state, in which nothing is installed.
private_apt() {
	local command=$1 state=${apt_state:-$cache/apt}
	shift
	[[ ! -e $state/sources.list ]] ||
		set -- -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- \
			-o APT::Architecture="$(<"$state/architecture")" -o APT::Architectures::=all "$@"
	mkdir -p "$state/lists/partial" "$state/archives/partial"
	touch "$state/status"
	flock "$state/busy" "$command" -q \
		-o Dir::State::Lists="$state/lists" -o Dir::State::Status="$state/status" \
		-o Dir::State::Extended_States="$state/extended" -o Dir::Cache="$state" \
		-o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 -o Acquire::Retries=3 \
		-o Acquire::Languages=none "$@"
}

# Mirrors drop superseded versions, so lists more than a few hours old mislead.
refresh_lists() {
	local stamp=${apt_state:-$cache/apt}/refreshed
	[[ -n $(find "$stamp" -mmin -240 2>/dev/null) ]] && return
	private_apt apt-get update >&2
	touch "$stamp"
}

# kernel_behind META: the release of the kernel that a meta-package stands for.
kernel_behind() {
	refresh_lists
	private_apt apt-cache depends "$1" | sed -n 's/^ *Depends: linux-image-//p' | grep . ||
		die "apt does not know $1; its sources need Debian 12's bookworm and bookworm-security"
}

# unpack DIRECTORY PACKAGE...: the packages' files, without their dependencies.
unpack() {
	local directory=$1 debs
	shift
	refresh_lists
	debs=$(mktemp -d)
	(cd "$debs" && private_apt apt-get download "$@")
	for deb in "$debs"/*.deb; do
		dpkg-deb -x "$deb" "$directory"
	done
	rm -r "$debs"
}

# unpack_with_dependencies DIRECTORY PACKAGE...
unpack_with_dependencies() {
	local directory=$1 plan packages
	shift
	refresh_lists
	plan=$(private_apt apt-get install --simulate --no-install-recommends "$@" usr-is-merged)
	mapfile -t packages < <(awk '$1 == "Inst" { print $2 }' <<<"$plan")
	unpack "$directory" "${packages[@]}"
	rm -rf "$directory"/usr/share/{doc,man,info,locale}
}

# from_suite deb|deb-src SUITE ARCHITECTURE COMMAND...: the functions here then use that suite.
from_suite() {
	local mirror apt_state keyring=/usr/share/keyrings/debian-archive-keyring.gpg
	refresh_lists
	# shellcheck disable=SC2016 # apt expands it
	mirror=$(private_apt apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | sed -n 1p)
	[[ -n $mirror ]] || die "apt has no Debian 12 mirror; the lab is built on Debian 12"
	apt_state=$cache/apt-$1-$2-$3
	mkdir -p "$apt_state"
	echo "$3" >"$apt_state/architecture"
	echo "$1 [arch=$3 signed-by=$keyring] $mirror $2 main" >"$apt_state/sources.list"
	refresh_lists
	"${@:4}"
}

# fetch_source SUITE PACKAGE: its tarballs, into the current directory.
fetch_source() {
	from_suite deb-src "$1" amd64 private_apt apt-get source --download-only --tar-only "$2"
}

# install_tools PACKAGE...: the one thing that changes this machine.
install_tools() {
	local package missing=()
	for package; do
		[[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0
	((EUID == 0)) || sudo -v || die "install these packages as root, then try again: ${missing[*]}"
	step "updating apt's lists" as_root apt-get update
	step "installing ${missing[*]}" as_root DEBIAN_FRONTEND=noninteractive \
		apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "${missing[@]}"
}

# need_compiler [PACKAGE]...
need_compiler() {
	exclusively tools install_tools build-essential "$@"
}

# need_tools [PACKAGE]...: and all that the lab itself is built with.
need_tools() {
	need_compiler gcc-12 binutils patch cpio xz-utils zstd kmod libelf1 erofs-utils xorriso isolinux \
		syslinux-common bochsbios vgabios debian-archive-keyring bubblewrap "$@"
}

# The number in the names of DPDK's packages and libraries.
dpdk_version() {
	if grep -qx VERSION_CODENAME=trixie /etc/os-release; then echo 25; else echo 23; fi
}

# read_packages FILE: sets $packages to the names in it.
read_packages() {
	# shellcheck disable=SC2034
	read -rd '' -a packages < <(sed "s/#.*//; s/@DPDK@/$(dpdk_version)/g" "$1") || true
}
