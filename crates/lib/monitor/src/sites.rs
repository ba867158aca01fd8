//! Finds the byte sequences with which code could change its own rights: WRPKRU, XRSTOR and VMFUNC. A jump can land
//! within an instruction, so every offset counts. pku's monitor searches all code before it becomes executable, and
//! `louver lib scan` searches files.

use std::fmt;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use serde::Serialize;

/// Decoding falls into step with the real instructions well within this.
const RUN_UP: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Wrpkru,
    Xrstor,
    Vmfunc,
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("{self:?}").to_uppercase())
    }
}

pub fn sequences(code: &[u8]) -> impl Iterator<Item = (usize, Kind)> {
    memchr::memchr_iter(0x0f, code).filter_map(|at| match code[at + 1..] {
        [0x01, 0xef, ..] => Some((at, Kind::Wrpkru)),
        [0x01, 0xd4, ..] => Some((at, Kind::Vmfunc)),
        // With a register as its operand, it is LFENCE.
        [0xae, modrm, ..] if modrm >> 3 & 7 == 5 && modrm >> 6 != 3 => Some((at, Kind::Xrstor)),
        _ => None,
    })
}

pub fn is_intended(code: &[u8], at: usize) -> bool {
    let start = at.saturating_sub(RUN_UP);
    let mut decoder = Decoder::with_ip(64, &code[start..], start as u64, DecoderOptions::NONE);
    decoder
        .iter()
        .find(|each| each.next_ip() > at as u64)
        .is_some_and(|each| {
            matches!(
                each.mnemonic(),
                Mnemonic::Wrpkru | Mnemonic::Vmfunc | Mnemonic::Xrstor | Mnemonic::Xrstor64
            )
        })
}
