//! Finds the first and the last byte in which two buffers of one size differ. A caller often passes a large `out` buffer of
//! which the library fills a little, so most of a call's time can go into finding that the rest is as it was.

/// Compared without a branch, so that the compiler uses the widest registers.
const BLOCK: usize = 512;
const WORD: usize = size_of::<u64>();

#[inline(always)]
fn differs(one: &[u8; BLOCK], other: &[u8; BLOCK]) -> bool {
    let words = one
        .as_chunks::<WORD>()
        .0
        .iter()
        .zip(other.as_chunks::<WORD>().0);
    words.fold(0, |all, (one, other)| {
        all | u64::from_ne_bytes(*one) ^ u64::from_ne_bytes(*other)
    }) != 0
}

/// How many bytes at the end lie in whole blocks that are the same.
#[inline(always)]
fn same_at_end(one: &[u8], other: &[u8]) -> usize {
    let blocks = one.as_rchunks().1.iter().zip(other.as_rchunks().1);
    BLOCK
        * blocks
            .rev()
            .take_while(|(one, other)| !differs(one, other))
            .count()
}

#[target_feature(enable = "avx2")]
fn same_at_end_by_avx2(one: &[u8], other: &[u8]) -> usize {
    same_at_end(one, other)
}

pub fn first(one: &[u8], other: &[u8]) -> Option<usize> {
    // A library mostly writes from the start, or not at all.
    if one.first() == other.first() && one == other {
        return None;
    }
    let words = one
        .as_chunks::<WORD>()
        .0
        .iter()
        .zip(other.as_chunks::<WORD>().0);
    let start = WORD * words.take_while(|(one, other)| one == other).count();
    (start..one.len()).find(|at| one[*at] != other[*at])
}

pub fn last(one: &[u8], other: &[u8]) -> Option<usize> {
    let mut end = one.len()
        - if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2, as tested above.
            unsafe { same_at_end_by_avx2(one, other) }
        } else {
            same_at_end(one, other)
        };
    let words = one[..end]
        .as_rchunks::<WORD>()
        .1
        .iter()
        .zip(other[..end].as_rchunks::<WORD>().1);
    end -= WORD * words.rev().take_while(|(one, other)| one == other).count();
    (0..end).rfind(|at| one[*at] != other[*at])
}
