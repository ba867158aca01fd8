# shellcheck shell=dash disable=SC2119
# `make demo-ghost`: a guest's kernel reads a secret off a program's page tables, and cannot once it is a ghost.
set -eu
# shellcheck source=lab/host/guest.sh
. /lab/guest.sh
# shellcheck source=lab/host/ghosts.sh
. /lab/ghosts.sh

# score GUESS: how many of its digits are right.
score() {
	awk -v a="$secret" -v b="$1" 'BEGIN { for (i = 1; i <= length(a); i++) n += substr(a, i, 1) == substr(b, i, 1); print n + 0 }'
}

secret=2718281828459045235360287471352662497757
echo "A toy program looks each digit of its secret up in a table, which has a page for each."
echo "A module in the guest's kernel notes which pages it has used."
enroll_toy g
printf %s "$secret" | seal g toy secret
start_ghost_daemon
boot_for_ghosts g 3
as_alice g "printf $secret >secret"

plain=$(watch_look_up g "toy look_up secret" | digits_seen)
ghost=$(watch_look_up g "louver ghost run --quiet -- sealed-toy look_up sealed/secret" | digits_seen)
echo
echo "The secret:            $secret"
echo "Guessed, unshielded:   $plain  $(score "$plain") of 40 right"
echo "Guessed, from a ghost: $ghost  $(score "$ghost") of 40 right; chance gives 4"
# A guess that knows nothing gets more than 16 right for one secret in a million.
[ "$plain" = "$secret" ] && [ ${#ghost} = 40 ] && [ "$(score "$ghost")" -le 16 ]
