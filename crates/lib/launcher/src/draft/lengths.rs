//! Works out the length of a buffer, for a draft: from the parameter that stands beside its pointer, and from the
//! *extents* that `watch` has measured, which are how many bytes the library needed in each call.

use std::collections::BTreeSet;

use louver_crossing::watching::Call;

use super::headers::{Declarations, Parameter};

/// A buffer of fixed size, or what a call adds to a length, is seldom larger.
const LARGEST_KEY: i128 = 64;

pub fn has_word(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.to_lowercase().contains(word))
}

fn is_named_as_length(parameter: &Parameter) -> bool {
    ["n", "num", "cap"].contains(&&parameter.name[..])
        || has_word(
            &parameter.name,
            &["len", "size", "count", "bytes", "items", "room"],
        )
}

fn is_named_for(length: &str, pointer: &str) -> bool {
    let words = ["length", "len", "size", "count", "bytes", "num", "max", "_"];
    let rest = words
        .iter()
        .fold(length.to_lowercase(), |rest, word| rest.replace(word, ""));
    let pointer = pointer.to_lowercase().replace('_', "");
    matches!(&rest[..], "n" | "cap") || pointer.starts_with(&rest) || rest.ends_with(&pointer)
}

/// A parameter that may hold the length of the pointer before it.
pub struct Neighbour {
    pub index: usize,
    /// It is a number, its name is this pointer's or nobody's, and no other length follows it.
    pub is_plain: bool,
}

pub fn beside(declarations: &Declarations, all: &[Parameter], pointer: usize) -> Option<Neighbour> {
    let next = all.get(pointer + 1).filter(|it| is_named_as_length(it))?;
    let is_pointed_to = declarations
        .target(next.ty)
        .is_some_and(|it| it.is_whole() && !it.is_bytes());
    let has_rival = all
        .get(pointer + 2)
        .is_some_and(|it| it.ty.is_whole() && is_named_as_length(it));
    (next.ty.is_whole() || is_pointed_to).then_some(Neighbour {
        index: pointer + 1,
        is_plain: !is_pointed_to && !has_rival && is_named_for(&next.name, &all[pointer].name),
    })
}

/// The calls in which one pointer's extent was measured.
pub struct Extents<'a> {
    /// Each with that extent, in elements.
    seen: Vec<(&'a Call, i128)>,
    parameters: &'a [Parameter<'a>],
}

impl<'a> Extents<'a> {
    pub fn new(
        calls: &'a [Call],
        parameters: &'a [Parameter<'a>],
        pointer: usize,
        element_size: u64,
    ) -> Self {
        let extent = |call: &'a Call| {
            Some((
                call,
                call.arguments[pointer]
                    .extent?
                    .div_ceil(element_size)
                    .into(),
            ))
        };
        Self {
            seen: calls.iter().filter_map(extent).collect(),
            parameters,
        }
    }

    pub fn most(&self) -> Option<i128> {
        self.seen.iter().map(|it| it.1).max()
    }

    /// Each call's number in that parameter, with its extent.
    fn pairs(&self, index: usize) -> Vec<(i128, i128)> {
        let pair =
            |(call, extent): &(&Call, i128)| Some((call.arguments[index].number?.into(), *extent));
        self.seen.iter().filter_map(pair).collect()
    }

    /// Whether the library has kept within what that parameter says.
    pub fn are_within(&self, index: usize) -> bool {
        self.pairs(index)
            .iter()
            .all(|(number, extent)| extent <= number)
    }

    /// Whether that parameter has had two values among the calls in which the library has needed all of `length`.
    fn varies(&self, index: usize, length: impl Fn(i128) -> i128) -> bool {
        let exact = self
            .pairs(index)
            .into_iter()
            .filter(|(number, extent)| *extent > 0 && *extent == length(*number));
        BTreeSet::from_iter(exact).len() > 1
    }

    /// A length that holds for each call, and whether the calls differ enough to rule out any other. One that has failed
    /// may have needed less.
    pub fn fit(&self) -> Option<(String, bool)> {
        let most = self.most().filter(|it| *it > 0)?;
        let numbers = Vec::from_iter(
            (0..self.parameters.len()).filter(|it| self.parameters[*it].ty.is_whole()),
        );
        let mut lengths = numbers
            .iter()
            .copied()
            .filter(|it| is_named_as_length(&self.parameters[*it]));
        for &index in &numbers {
            let (plus, sum) = self.sum(index);
            if self.varies(index, |number| number + plus) {
                return Some((sum, true));
            }
            let pairs = self.pairs(index);
            let times = pairs
                .iter()
                .map(|(number, extent)| extent / number.max(&1))
                .max()
                .unwrap_or(0);
            if pairs
                .iter()
                .all(|(number, extent)| *extent <= number * times)
                && self.varies(index, |it| it * times)
            {
                return Some((format!("{} * {times}", self.parameters[index].name), true));
            }
        }
        // It may depend on any number that has had only one value. Of those that are no length, that is unlikely.
        if lengths.clone().all(|it| self.varies(it, |_| most)) {
            return Some((most.to_string(), true));
        }
        let near = lengths.find_map(|it| {
            Some(self.sum(it)).filter(|it| most > LARGEST_KEY && it.0.abs() <= LARGEST_KEY)
        });
        Some((near.map_or(most.to_string(), |it| it.1), false))
    }

    /// The most that any call has needed beyond that parameter, and that sum as a manifest has it.
    fn sum(&self, index: usize) -> (i128, String) {
        let used = self.pairs(index).into_iter().filter(|it| it.1 > 0);
        let plus = used
            .map(|(number, extent)| extent - number)
            .max()
            .unwrap_or(0);
        let name = &self.parameters[index].name;
        (
            plus,
            match plus {
                0 => name.clone(),
                1.. => format!("{name} + {plus}"),
                _ => format!("{name} - {}", -plus),
            },
        )
    }
}
