# shellcheck shell=dash
# The command that `cargo install --git` builds does the main job.

PATH=/in/from-git/bin:$PATH
rm /usr/bin/louver
boot_old g 1
make_nice g
expect_exposed g exposure
must louver vm protect g --mode gates
expect_isolated g exposure
