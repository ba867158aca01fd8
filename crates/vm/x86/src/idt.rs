//! Decodes an entry of a 64-bit guest's interrupt descriptor table, so that the planner of gates can find its handlers.

pub const ENTRY_SIZE: usize = 16;
pub const VECTORS: usize = 256;

/// The handler's address, if the entry is present.
pub fn handler(entry: &[u8; ENTRY_SIZE]) -> Option<u64> {
    let [a, b, _, _, _, flags, c, d, e, f, g, h, ..] = *entry;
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
        entry[5] = 0x0e;
        assert_eq!(handler(&entry), None);
    }
}
