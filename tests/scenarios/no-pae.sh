# shellcheck shell=dash
# A 32-bit kernel without PAE is refused.

boot_linux g no-pae 1
expect_refusal 3 "without PAE" louver vm protect g
expect "state after the refusal" unprotected "$(status_field g state)"
expect "the guest's own check" "$PRESENT" "$(in_guest g "probe exposure")"
