//! What the launcher needs of the two back ends on KVM. Their monitor is the program `louver-cell`, in `bin/`.

pub mod handover;
pub mod support;
