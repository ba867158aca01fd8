//! Louver's groups in the kernel's resctrl file system: one for the workers, and one for each class of ghosts.
//!
//! The daemon takes their cache ways from the default group, which has the guests and the rest of the host. It records
//! that *loan* on disk first, so that a later daemon can undo it after a crash. Other software may write to resctrl
//! too, so [`Resctrl::verify`] checks that the masks are still ours, and that no other group overlaps them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Doing, refuse};
use crate::{Error, Result, files};

const PREFIX: &str = "louver-";
/// Some processors take no fewer, and with one way each line would evict the last.
const LEAST_WAYS: u32 = 2;

/// A mask of ways for each cache.
type Masks = Vec<(u32, u64)>;

/// Kept on disk for as long as the default group lacks ways, so that a crash can be undone.
#[derive(Serialize, Deserialize)]
struct Loan {
    format: u32,
    top: PathBuf,
    before: Masks,
    after: Masks,
}

pub struct Resctrl {
    top: PathBuf,
    defaults: Masks,
    least: u32,
    /// The number of ways for all programs together. The workers' ways come below them.
    ways: u32,
    pub most_classes: usize,
    /// The workers' first. A group that is not needed has 0, and stays: its monitoring id would be slow to come back.
    masks: Vec<u64>,
}

fn run_of(first: u32, count: u32) -> u64 {
    ((1 << count) - 1) << first
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path)
        .map(|text| text.trim().into())
        .doing(format_args!("read {path:?}"))
}

fn number(path: &Path, radix: u32) -> Result<u64> {
    u64::from_str_radix(&read(path)?, radix).doing(format_args!("read {path:?}"))
}

fn masks_of(group: &Path) -> Result<Masks> {
    let text = read(&group.join("schemata"))?;
    let line = text
        .lines()
        .find_map(|line| line.trim().strip_prefix("L3:"))
        .unwrap_or_default();
    let parse = |item: &str| {
        item.split_once('=').and_then(|(id, mask)| {
            id.parse()
                .ok()
                .zip(u64::from_str_radix(mask.trim(), 16).ok())
        })
    };
    line.split(';')
        .map(parse)
        .collect::<Option<_>>()
        .ok_or_else(|| Error::Refused(format!("{group:?} has no L3 masks")))
}

/// Adds the kernel's reason to an error, which resctrl gives in `info/last_cmd_status`.
fn explain(top: &Path, what: String, outcome: std::io::Result<()>) -> Result<()> {
    let detail = || {
        read(&top.join("info/last_cmd_status"))
            .ok()
            .filter(|it| it != "ok")
            .map_or(String::new(), |it| format!(" ({it})"))
    };
    outcome.map_err(|error| Error::Refused(format!("cannot {what}: {error}{}", detail())))
}

fn write(top: &Path, path: &Path, line: &str) -> Result<()> {
    let written = File::options()
        .write(true)
        .open(path)
        .and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    explain(top, format!("write {path:?}"), written)
}

fn set_masks(top: &Path, group: &Path, masks: &Masks) -> Result<()> {
    let items = Vec::from_iter(masks.iter().map(|(id, mask)| format!("{id}={mask:x}")));
    write(
        top,
        &group.join("schemata"),
        &format!("L3:{}", items.join(";")),
    )
}

fn remove(top: &Path, group: &Path) -> Result<()> {
    explain(top, format!("remove {group:?}"), fs::remove_dir(group))
}

/// Why this machine cannot divide its cache.
pub fn lack(top: &Path) -> Option<String> {
    if top.join("info/L3/cbm_mask").exists() {
        return None;
    }
    let has_cat = read("/proc/cpuinfo".as_ref())
        .is_ok_and(|text| text.split_whitespace().any(|it| it == "cat_l3"));
    Some(match has_cat {
        // Linux does so for an erratum of Skylake-SP's, and leaves the flag.
        true if top.join("info").exists() && !top.join("info/L3CODE").exists() => {
            "Linux has turned this processor's cache allocation off; boot with rdt=l3cat".into()
        }
        true => format!("resctrl must be mounted at {top:?}, without cdp"),
        false => "the host has no cache allocation (CAT)".into(),
    })
}

/// Undoes what this or an earlier daemon has done. Masks that someone has set since are left alone.
pub fn clean_up(loan: &Path) -> Result<()> {
    let Some(bytes) = files::read_if_there(loan)? else {
        return Ok(());
    };
    let Loan {
        ref top,
        before,
        after,
        ..
    } = files::from_json(loan, &bytes)?;
    if lack(top).is_none() {
        files::names(top)
            .iter()
            .filter(|name| name.starts_with(PREFIX))
            .try_for_each(|name| remove(top, &top.join(name)))?;
        if masks_of(top)? == after {
            set_masks(top, top, &before)?;
        }
    }
    fs::remove_file(loan).doing(format_args!("remove {loan:?}"))
}

impl Resctrl {
    /// Takes the lowest ways from the default group, which has the guests and the rest of the host.
    pub fn claim(top: &Path, ways: u32, loan: &Path) -> Result<Self> {
        if let Some(lack) = lack(top) {
            return Err(Error::Unsupported(lack));
        }
        clean_up(loan)?;
        let (info, ours) = (top.join("info/L3"), run_of(0, ways));
        let least = LEAST_WAYS.max(number(&info.join("min_cbm_bits"), 10)? as u32);
        let (before, devices) = (masks_of(top)?, number(&info.join("shareable_bits"), 16)?);
        let after = Masks::from_iter(before.iter().map(|(id, mask)| (*id, mask & !ours)));
        if ways < 2 * least
            || after.iter().any(|(_, mask)| mask.count_ones() < least)
            || ours & devices != 0
        {
            refuse!(
                "--cache-ways must be at least {}, and leave {least} ways and those that devices share ({devices:x})",
                2 * least
            );
        }
        let groups = files::names(top)
            .into_iter()
            .filter(|name| top.join(name).join("schemata").exists());
        let (ours_already, others): (Vec<_>, Vec<_>) =
            groups.partition(|name| name.starts_with(PREFIX));
        if !ours_already.is_empty() {
            refuse!("another daemon of Louver's has groups in {top:?}");
        }
        // The resource with the fewest sets the limit for all.
        let classes = (files::names(&top.join("info")).iter())
            .filter_map(|name| number(&top.join("info").join(name).join("num_closids"), 10).ok())
            .fold(number(&info.join("num_closids"), 10)?, u64::min);
        let spare = (classes as usize).saturating_sub(others.len() + 2);
        if spare == 0 {
            refuse!("resctrl is full: Louver needs two classes of service");
        }
        files::replace(
            loan,
            &files::to_json(&Loan {
                format: files::FORMAT,
                top: std::path::absolute(top).doing("find resctrl")?,
                before,
                after: after.clone(),
            })?,
        )?;
        let most_classes = spare.min((ways / least - 1) as usize);
        let mut resctrl = Self {
            top: top.into(),
            defaults: after,
            least,
            ways: ways - least,
            most_classes,
            masks: Vec::new(),
        };
        (set_masks(top, top, &resctrl.defaults)
            .and_then(|()| resctrl.set(None, run_of(0, least)))
            .and_then(|()| resctrl.divide(1)))
        .inspect_err(|_| _ = clean_up(loan))?;
        Ok(resctrl)
    }

    /// The directory of a class's group, or for None that of the workers.
    fn group(&self, class: Option<usize>) -> PathBuf {
        self.top
            .join(class.map_or(format!("{PREFIX}workers"), |class| {
                format!("{PREFIX}{class}")
            }))
    }

    fn everywhere(&self, mask: u64) -> Masks {
        self.defaults
            .iter()
            .map(|(id, default)| (*id, if mask == 0 { *default } else { mask }))
            .collect()
    }

    /// The kernel refuses an exclusive group that overlaps another, now and later. It counts the second level
    /// too, where all overlap, so with L2 allocation only `verify` keeps watch.
    fn mode(&self, mask: u64) -> &'static str {
        let has_l2 = ["info/L2", "info/L2CODE"]
            .iter()
            .any(|it| self.top.join(it).exists());
        if mask == 0 || has_l2 {
            "shareable"
        } else {
            "exclusive"
        }
    }

    fn set(&mut self, class: Option<usize>, mask: u64) -> Result<()> {
        let (group, index) = (&self.group(class), class.map_or(0, |it| it + 1));
        if index == self.masks.len() {
            explain(&self.top, format!("make {group:?}"), fs::create_dir(group))?;
            self.masks.push(0);
        }
        write(&self.top, &group.join("mode"), "shareable")?;
        set_masks(&self.top, group, &self.everywhere(mask))?;
        self.masks[index] = mask;
        write(&self.top, &group.join("mode"), self.mode(mask))
    }

    /// Divides the programs' ways evenly among so many classes. No program may be in a class meanwhile.
    pub fn divide(&mut self, classes: usize) -> Result<()> {
        (0..self.masks.len() - 1).try_for_each(|class| self.set(Some(class), 0))?;
        let (least, ways) = (self.least, self.ways);
        let start = |class| least + ways * class as u32 / classes as u32;
        (0..classes).try_for_each(|class| {
            self.set(
                Some(class),
                run_of(start(class), start(class + 1) - start(class)),
            )
        })?;
        self.verify()
    }

    pub fn members(&self, class: Option<usize>) -> Result<Vec<i32>> {
        Ok(read(&self.group(class).join("tasks"))?
            .lines()
            .filter_map(|line| line.parse().ok())
            .collect())
    }

    /// Moves a thread into a class, or for None into the workers'. A thread that has ended meanwhile is no error.
    pub fn join(&self, class: Option<usize>, thread: i32) -> Result<()> {
        let joined = write(
            &self.top,
            &self.group(class).join("tasks"),
            &thread.to_string(),
        );
        joined.or_else(|error| {
            if Path::new(&format!("/proc/{thread}")).exists() {
                Err(error)
            } else {
                Ok(())
            }
        })
    }

    pub fn verify(&self) -> Result<()> {
        for (index, mask) in self.masks.iter().enumerate() {
            let group = &self.group(index.checked_sub(1));
            let is_intact = masks_of(group).is_ok_and(|it| it == self.everywhere(*mask))
                && read(&group.join("mode"))? == self.mode(*mask)
                && read(&group.join("cpus_list"))?.is_empty();
            if !is_intact {
                refuse!("someone else has changed {group:?}");
            }
        }
        let others = files::names(&self.top)
            .into_iter()
            .filter(|name| !name.starts_with(PREFIX));
        let overlaps = |masks: Masks| {
            masks
                .iter()
                .any(|(_, mask)| mask & run_of(0, self.least + self.ways) != 0)
        };
        match others
            .chain([String::new()])
            .map(|name| self.top.join(name))
            .find(|group| masks_of(group).is_ok_and(overlaps))
        {
            Some(group) => {
                refuse!("someone else has set {group:?}, which overlaps the ghosts' ways")
            }
            None => Ok(()),
        }
    }
}
