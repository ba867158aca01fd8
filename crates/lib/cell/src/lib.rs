//! What the launcher needs of `pagetable` and `vmfunc`, the two back ends that run the program in a *cell*: a VM
//! without a kernel. `support` says whether this machine can, and `handover` then starts the cell's monitor, which is
//! the program `louver-cell` in `bin/`.

pub mod handover;
pub mod support;
