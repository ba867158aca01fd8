//! What a call carries beside its arguments: the bytes that the caller has put in `reserved` room, and the library's
//! exported variables, of which the program has copies. `louver_domain` has the other side of each.

use louver_manifest::Variable;
use louver_marshal::memory::At;
use louver_marshal::wire::{Put, Reader, Result};

use crate::Stub;

impl Stub {
    fn variables(&self) -> impl Iterator<Item = (&Variable, At)> {
        // SAFETY: the stub has a word there for each of the manifest's variables, which the loader has pointed at it.
        let addresses = unsafe { At::new(self.variable_addresses) };
        (self.manifest.variables.iter().enumerate())
            .map(move |(index, it)| (it, addresses.plus(8 * index).follow()))
    }

    pub(super) fn pack(&self, function: usize, to: &mut Vec<u8>) -> Result<()> {
        for (variable, at) in self
            .variables()
            .filter(|(it, _)| it.read_by.contains(&function))
        {
            match &variable.number {
                Some(number) => to.word(at.number(number).cast_unsigned()),
                None if at.word() == 0 => to.push(0),
                None => {
                    to.push(1);
                    to.run(at.follow().string());
                }
            }
        }
        if self.manifest.reserves {
            self.with_kept(|kept| {
                for (number, _, bytes) in &kept.reserved {
                    to.push(1);
                    to.word(*number);
                    to.run(bytes);
                }
            })?;
        }
        Ok(())
    }

    pub(super) fn unpack(&self, function: usize, from: &mut Reader) -> Result<()> {
        for (variable, at) in self
            .variables()
            .filter(|(it, _)| it.written_by.contains(&function))
        {
            at.write(from.bytes(variable.number.as_ref().map_or(0, |it| it.size))?);
        }
        Ok(())
    }
}
