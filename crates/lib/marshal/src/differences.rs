//! Finds the first and the last byte in which two buffers of one size differ. A caller often passes a large `out`
//! buffer of which the library fills a little, so most of a call's time can go into finding that the rest is as it was.

use std::arch::asm;

/// Compared without a branch, so that the compiler uses the widest registers.
const BLOCK: usize = 1024;
const WORD: usize = size_of::<u64>();

#[inline(always)]
fn differs<const SIZE: usize>(one: &[u8; SIZE], other: &[u8; SIZE]) -> bool {
    let words = one
        .as_chunks::<WORD>()
        .0
        .iter()
        .zip(other.as_chunks::<WORD>().0);
    words.fold(0, |all, (one, other)| {
        all | u64::from_ne_bytes(*one) ^ u64::from_ne_bytes(*other)
    }) != 0
}

/// The same, in two instructions for each 64 bytes.
///
/// # Safety
/// The processor must have AVX-512.
#[inline(always)]
unsafe fn differs_by_avx512(one: &[u8; BLOCK], other: &[u8; BLOCK]) -> bool {
    let lanes: u32;
    // SAFETY: this function's contract says that the instructions exist. They read only the two blocks.
    unsafe {
        asm!(
            "vmovdqu64 zmm16, [{one}]", "vpxorq zmm16, zmm16, [{other}]",
            ".irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
            // ZMM16 |= ZMM17 ^ memory.
            "vmovdqu64 zmm17, [{one} + 64 * \\n]", "vpternlogq zmm16, zmm17, [{other} + 64 * \\n], 0xf6",
            ".endr",
            "vptestmq k1, zmm16, zmm16", "kmovw {lanes:e}, k1",
            one = in(reg) one, other = in(reg) other, lanes = out(reg) lanes,
            out("zmm16") _, out("zmm17") _, out("k1") _,
            options(pure, readonly, nostack),
        );
    }
    lanes != 0
}

/// The size that is left without the chunks at the end that are the same.
#[inline(always)]
fn trim<const SIZE: usize>(
    one: &[u8],
    other: &[u8],
    size: usize,
    differs: impl Fn(&[u8; SIZE], &[u8; SIZE]) -> bool,
) -> usize {
    let chunks = one[..size]
        .as_rchunks()
        .1
        .iter()
        .zip(other[..size].as_rchunks().1);
    size - SIZE
        * chunks
            .rev()
            .take_while(|(one, other)| !differs(one, other))
            .count()
}

#[target_feature(enable = "avx2")]
fn trim_by_avx2(one: &[u8], other: &[u8]) -> usize {
    trim::<BLOCK>(one, other, one.len(), differs)
}

pub fn first(one: &[u8], other: &[u8]) -> Option<usize> {
    let words = one
        .as_chunks::<WORD>()
        .0
        .iter()
        .zip(other.as_chunks::<WORD>().0);
    let start = WORD * words.take_while(|(one, other)| one == other).count();
    (start..one.len()).find(|at| one[*at] != other[*at])
}

pub fn last(one: &[u8], other: &[u8]) -> Option<usize> {
    let size = match one.len() {
        size if size < BLOCK => size,
        size if is_x86_feature_detected!("avx512f") => {
            // SAFETY: the processor has AVX-512, as tested here.
            let differs = |one: &_, other: &_| unsafe { differs_by_avx512(one, other) };
            trim(one, other, size, differs)
        }
        // SAFETY: it has AVX2, as tested here.
        _ if is_x86_feature_detected!("avx2") => unsafe { trim_by_avx2(one, other) },
        size => trim::<BLOCK>(one, other, size, differs),
    };
    let size = trim::<128>(one, other, size, differs);
    let size = trim::<32>(one, other, size, differs);
    let size = trim::<WORD>(one, other, size, |one, other| one != other);
    (0..size).rfind(|at| one[*at] != other[*at])
}

#[test]
fn each_difference_is_found() {
    let one = [7; 3 * BLOCK + 77];
    assert_eq!((first(&one, &one), last(&one, &one)), (None, None));
    for at in 0..one.len() {
        let mut other = one;
        other[at] = 8;
        assert_eq!(
            (first(&one, &other), last(&one, &other)),
            (Some(at), Some(at))
        );
    }
}
