# shellcheck shell=bash
# Paths, progress and caching for the lab's build steps.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# What comes from Debian is shared by checkouts; what comes from us is not.
cache=$(realpath -m "${LOUVER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/louver}")
build=$root/build
PATH=$PATH:/usr/sbin:/sbin

say() {
	printf 'lab: %s\n' "$*" >&2
}

die() {
	say "$@"
	exit 125
}

[[ $root$cache != *[[:space:]]* ]] ||
	die "Linux cannot be built under a path with spaces; move the checkout, or set LOUVER_CACHE"
mkdir -p "$cache" "$build"

# Takes the lock on descriptor 9.
take_lock() {
	flock -w 5 9 && return
	say "waiting for another run's build"
	flock 9
}

# digest FILE...: a short name for the files' contents.
digest() {
	cat "$@" | sha256sum | cut -c1-12
}

# step TITLE COMMAND...: shows progress, and the command's output only if it fails.
step() {
	local title=$1 log started=$SECONDS pid status=0 shown=$SECONDS
	shift
	log=$(mktemp)
	say "$title"
	# In the background, so that `set -e` holds inside the command.
	"$@" >"$log" 2>&1 &
	pid=$!
	while kill -0 "$pid" 2>/dev/null; do
		sleep 0.1
		if ((SECONDS - shown >= 15)); then
			shown=$SECONDS
			say "$title ($((SECONDS - started)) s)"
		fi
	done
	wait "$pid" || status=$?
	((status == 0)) || tail -n 60 "$log" >&2
	rm -f "$log"
	((status == 0)) || die "failed: $title"
}

# cached DIRECTORY TITLE COMMAND...: unless DIRECTORY exists, runs COMMAND in
# an empty one that takes its name only on success.
cached() {
	local directory=$1 title=$2
	shift 2
	[[ -d $directory ]] && return
	(
		take_lock
		[[ -d $directory ]] && exit
		rm -rf "$directory.part"
		mkdir "$directory.part"
		cd "$directory.part" || exit
		step "$title" "$@"
		mv "$directory.part" "$directory"
	) 9>"$directory.lock"
}

# exclusively NAME COMMAND...: one run at a time may work on build/NAME.
exclusively() {
	local name=$1
	shift
	(
		take_lock
		"$@"
	) 9>"$build/$name.lock"
}
