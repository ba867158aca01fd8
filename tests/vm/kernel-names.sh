#!/bin/bash
# Checks which kernels sync-modules takes for Debian's own, by what it says of each on a mock of dpkg.
set -euo pipefail
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# shellcheck disable=SC2016 # the copy expands it
sed 's|^PATH=.*|PATH='"$stage"':$PATH|; s/@VERSION@/no-such-version/' "$(dirname "$0")/../../packaging/sync-modules" >"$stage/sync-modules"
printf '#!/bin/sh\necho installed 6.12.57-1\n' >"$stage/dpkg-query"
chmod +x "$stage"/*

# expect PATTERN RELEASE...
expect() {
	local release said
	for release in "${@:2}"; do
		said=$("$stage/sync-modules" "$release" 2>&1)
		[[ $said == *"$1"* ]] || { echo "FAILED: $release: $said" && exit 1; }
	done
}

expect "install louver-dkms" {6.12,7.2,7.3}.999{+deb13,+deb13.1,+deb13+1,+deb12,+bpo,-1}-{,cloud-}amd64
expect "only Debian's own" 6.12.999+deb13-rt-amd64 6.12.999+deb13.1-arm64 6.1.0-999-amd64 6.120.1+deb13-amd64 6.12.999-2-pve 7.1.9+deb13-amd64 7.30.1+deb14-amd64
echo "pass kernel-names"
