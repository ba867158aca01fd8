//! Finds how many bytes a call needs at each of its pointers: the least size of a copy with which a `trial` of the call
//! gets through.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use louver_crossing::watching::{Argument, Seen, Shape};

use crate::trial::{Outcome, Trial};

/// Of one function, in one process. Each has other numbers than those before it.
const MAX_CALLS: usize = 5;
const MAX_TIME: Duration = Duration::from_secs(2);
const MAX_EXTENT: u64 = 1 << 20;

/// What has been measured of one function.
#[derive(Default)]
pub struct Survey {
    tried: HashSet<Vec<Option<u64>>>,
    spent: Duration,
    /// The number and the extent of each argument of the latest call.
    latest: Vec<(Option<u64>, Option<u64>)>,
}

/// The least size that `fits`, which says None if it cannot tell. `hints` are tried first, since each try is a fork.
fn least(hints: Vec<u64>, fits: impl Fn(u64) -> Option<bool>) -> Option<u64> {
    // All below `low` are too small, and `high` fits.
    let (mut low, mut high) = (0, None);
    let mut hints = hints
        .into_iter()
        .flat_map(|hint| [hint, hint.wrapping_sub(1)]);
    while high != Some(low) {
        let hint = hints.find(|it| (low..high.unwrap_or(MAX_EXTENT)).contains(it));
        let size = hint.unwrap_or(high.map_or(4 * low.max(8), |high| low.midpoint(high)));
        match (size <= MAX_EXTENT).then(|| fits(size))?? {
            true => high = Some(size),
            false => low = size + 1,
        }
    }
    high
}

impl Survey {
    /// The extent may be what it was, or have grown as a number has.
    fn hints(&self, index: usize, arguments: &[Seen]) -> Vec<u64> {
        let next = arguments.get(index + 1).and_then(|it| it.number);
        let Some((_, Some(extent))) = self.latest.get(index) else {
            return next.into_iter().collect();
        };
        let grown = (self.latest.iter().zip(arguments)).filter_map(|((then, _), now)| {
            Some(extent.wrapping_add(now.number?).wrapping_sub((*then)?))
        });
        [*extent].into_iter().chain(grown).collect()
    }

    /// Fills in what trials show, and returns whether there were any.
    pub fn measure(
        &mut self,
        function: u64,
        shape: &Shape,
        words: &[u64],
        arguments: &mut [Seen],
    ) -> bool {
        let kinds = || shape.arguments.iter().zip(arguments.iter());
        let key = kinds().map(|(kind, it)| match kind {
            Argument::Number(_) => it.number,
            _ => Some(it.is_null.into()),
        });
        let is_buffer = |kind: &Argument| {
            matches!(
                kind,
                Argument::Bytes | Argument::Text | Argument::Numbers(_)
            )
        };
        if !kinds().any(|(kind, it)| is_buffer(kind) && !it.is_null)
            || self.tried.len() == MAX_CALLS
            || self.spent > MAX_TIME
            || !self.tried.insert(key.collect())
        {
            return false;
        }
        let (start, trial) = (Instant::now(), Trial::new(function, words));
        for (index, kind) in shape.arguments.iter().enumerate() {
            if !is_buffer(kind) || words[index] == 0 {
                continue;
            }
            if *kind == Argument::Text {
                arguments[index].is_path = trial.run(index, None) == Outcome::Opens;
            }
            let fits =
                |size| match (start.elapsed() < MAX_TIME).then(|| trial.run(index, Some(size)))? {
                    Outcome::Returns => Some(true),
                    Outcome::Overruns => Some(false),
                    Outcome::Opens | Outcome::Unclear => None,
                };
            let text = (*kind == Argument::Text)
                .then(|| crate::trial::Own.text(words[index]).len() as u64 + 1);
            let hints = text.into_iter().chain(self.hints(index, arguments));
            arguments[index].extent = least(hints.collect(), fits);
            arguments[index].number = text.or(arguments[index].number);
        }
        self.spent += start.elapsed();
        self.latest = arguments.iter().map(|it| (it.number, it.extent)).collect();
        true
    }
}
