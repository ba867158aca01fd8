//! Reads the x86 structures in a guest's memory, for `louver vm`: page tables (`paging`, the place to start) and the
//! interrupt descriptor table (`idt`). `testing` builds such memory for tests.
//!
//! The guest writes all of these, so everything that is read here may be hostile.

pub mod idt;
pub mod paging;
pub mod testing;
