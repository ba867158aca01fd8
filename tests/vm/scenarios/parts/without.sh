# shellcheck shell=dash disable=SC2034
# Loads the modules that were built with controls.patch.

use_modules /in/controls

without() {
	echo "$1" >/sys/module/kvm/parameters/without
	echo "without $1:"
}

# protect_old_without DEFENCE [MODE [TRACKER]]
protect_old_without() {
	without "$1"
	boot_old g 1
	checksum=$(in_guest g checksum)
	must louver vm protect g --mode "${2:-gates}" --tracking "${3:-reference}"
}
