//! The x86-64 structures of a guest. Everything read here may be hostile.

pub mod idt;
pub mod paging;
pub mod testing;
