//! Decodes a guest's interrupt descriptor table, so that the planner of gates can find its handlers.

pub const VECTORS: usize = 256;

/// For a kernel of 32 or 64 `bits`.
pub const fn entry_size(bits: u32) -> usize {
    bits as usize / 4
}

/// The handler's address, if the entry is present. A 32-bit entry is the first half of a 64-bit one.
pub fn handler(entry: &[u8]) -> Option<u64> {
    let [a, b, _, _, _, flags, c, d, ref upper @ ..] = *entry else {
        return None;
    };
    let [e, f, g, h] = upper.first_chunk().copied().unwrap_or_default();
    (flags & 0x80 != 0).then(|| u64::from_le_bytes([a, b, c, d, e, f, g, h]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_the_three_parts_of_a_present_entry() {
        let mut entry = [
            0x30, 0x12, 0x10, 0, 0, 0x8e, 0xc0, 0x81, 0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0,
        ];
        assert_eq!(handler(&entry), Some(0xffff_ffff_81c0_1230));
        assert_eq!(handler(&entry[..entry_size(32)]), Some(0x81c0_1230));
        entry[5] = 0x0e;
        assert_eq!(handler(&entry), None);
    }
}
