//! The library's side of its exported variables, of which the program has copies. The calls that the manifest lists
//! take the program's value along, or bring the library's back.

use louver_marshal::memory::At;
use louver_marshal::wire::{Reader, Result, about};

use crate::instance::Instance;

/// The values that a call has brought, by their variables' indices. None is a null string.
#[derive(Default)]
pub struct Values(Vec<(usize, Option<Vec<u8>>)>);

fn place(instance: &Instance, index: usize) -> At {
    // SAFETY: the library exports a variable there, and the manifest, which is trusted, gives its type.
    unsafe { At::new(instance.library.variables[index]) }
}

impl Values {
    pub fn read(instance: &Instance, function: usize, from: &mut Reader) -> Result<Self> {
        let all = instance.library.manifest.variables.iter().enumerate();
        let values =
            all.filter(|(_, it)| it.read_by.contains(&function))
                .map(|(index, variable)| {
                    let Some(number) = &variable.number else {
                        return Ok((
                            index,
                            from.flag()?
                                .then(|| from.run().map(Vec::from))
                                .transpose()?,
                        ));
                    };
                    let value = number.of(from.word()?);
                    match number.allows(value) {
                        true => Ok((index, Some(value.to_le_bytes()[..number.size].into()))),
                        false => Err(about(&variable.name)(format_args!(
                            "the manifest does not allow {value:#x}"
                        ))),
                    }
                });
        values.collect::<Result<_>>().map(Self)
    }

    /// A string is stored only if the caller has changed it, so that the library's own changes last. `copy` makes a
    /// block for it. The old one is not freed, since another thread may be reading it.
    pub fn store(self, instance: &Instance, copy: impl Fn(&[u8]) -> Result<u64>) -> Result<()> {
        for (index, value) in self.0 {
            if instance.library.manifest.variables[index].number.is_some() {
                place(instance, index).write(&value.unwrap_or_default());
            } else if instance.lock().texts.insert(index, value.clone()).flatten() != value {
                place(instance, index).set_word(value.map_or(Ok(0), |text| copy(&text))?);
            }
        }
        Ok(())
    }
}

pub fn send(instance: &Instance, function: usize, to: &mut Vec<u8>) {
    for (index, variable) in instance.library.manifest.variables.iter().enumerate() {
        if let Some(number) = variable
            .number
            .as_ref()
            .filter(|_| variable.written_by.contains(&function))
        {
            to.extend_from_slice(place(instance, index).bytes(number.size));
        }
    }
}
