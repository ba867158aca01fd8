//! Carries a thread's floating-point mode into a call and back, since the library may run on another thread.

use std::arch::asm;

/// MXCSR's flags of exceptions, its rounding, and its two ways to treat tiny numbers as zero.
const SSE_BITS: u32 = 0xe07f;
/// The x87's precision and rounding.
const X87_BITS: u16 = 0x0f00;

/// MXCSR, and above it the x87's control word. Which exceptions trap is left out, so that neither side can make the
/// other fault.
#[derive(Clone, Copy)]
pub struct FloatMode(pub u32);

fn registers() -> (u32, u16) {
    let (mut sse, mut x87) = (0u32, 0u16);
    // SAFETY: each instruction only stores a register in the local that has its size.
    unsafe {
        asm!("stmxcsr [{}]", "fnstcw [{}]", in(reg) &mut sse, in(reg) &mut x87, options(nostack))
    };
    (sse, x87)
}

impl FloatMode {
    pub fn current() -> Self {
        let (sse, x87) = registers();
        Self(sse & SSE_BITS | u32::from(x87 & X87_BITS) << 16)
    }

    pub fn adopt(self) {
        if self.0 == Self::current().0 {
            return;
        }
        let (sse, x87) = registers();
        let sse = sse & !SSE_BITS | self.0 & SSE_BITS;
        let x87 = x87 & !X87_BITS | (self.0 >> 16) as u16 & X87_BITS;
        // SAFETY: a reserved bit would fault, and none is among the bits that change. Rust's own arithmetic assumes the
        // default mode, but the code that carries a call does none on floats.
        unsafe { asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &sse, in(reg) &x87, options(nostack)) };
    }
}
