# shellcheck shell=dash disable=SC2034
# Has the tracer count a guest's crossings, and those that lack each mitigation.

read_crossings() {
	local counter
	for counter in entries entries-without-fence entries-without-bhb returns returns-without-verw; do
		traced $counter guest-kernel guest-user
	done
}

# watch_crossings COMMAND...: sets $entries, $returns and $without_*.
watch_crossings() {
	local before
	before=$(read_crossings)
	set_watching on
	"$@"
	set_watching off
	# shellcheck disable=SC2046,SC2086 # one word for each counter
	set -- $before $(read_crossings)
	entries=$(($6 - $1)) without_fence=$(($7 - $2)) without_bhb=$(($8 - $3))
	returns=$(($9 - $4)) without_verw=$((${10} - $5))
	expect_range "entries" 500 100000000 $entries
	expect_range "returns" 500 100000000 $returns
}

# mitigation NAME FIELD: of the report in /tmp/said.
mitigation() {
	field "$2" "name=$1" </tmp/said
}
