//! The `name` or `uuid` of a policy's `[[vm]]` section, which says what VMs the section is for.
//!
//! A name may be a glob pattern. One that only looks like a VM's name would leave that VM to `[default]`, so invisible
//! characters are refused, and likely mistakes are pointed out.

use glob::Pattern;
use icu_properties::CodePointSetData;
use icu_properties::props::DefaultIgnorableCodePoint;
use louver_discover::MAX_NAME;

/// It is displayed as `name=TEXT` or `uuid=TEXT`.
#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
pub enum Selector {
    #[strum(to_string = "uuid={0}")]
    Uuid(String),
    /// A VM may be called anything, so a name always fits as it stands, even one that is also a pattern.
    #[strum(to_string = "name={text}")]
    Name {
        text: String,
        pattern: Option<Pattern>,
    },
}

/// How a selector fits a VM, from the best down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Uuid,
    Name,
    Pattern,
}

/// In lower case, as VMs are known.
pub fn uuid(text: &str) -> Option<String> {
    let groups = text.split('-').map(str::len);
    let is_hex = text.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
    (is_hex && groups.eq([8, 4, 4, 4, 12])).then(|| text.to_ascii_lowercase())
}

fn is_invisible(c: char) -> bool {
    let is_ignorable = CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c);
    is_ignorable || c.is_control() || (c.is_whitespace() && c != ' ')
}

fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

impl Selector {
    pub fn by_uuid(text: &str) -> Result<Self, String> {
        let wrong = || "a UUID has 32 hex digits, as 8-4-4-4-12".into();
        uuid(text).map(Self::Uuid).ok_or_else(wrong)
    }

    /// A name that only looks like a VM's would leave that VM to `[default]`.
    pub fn by_name(name: &str) -> Result<Self, String> {
        match name.chars().find(|c| is_invisible(*c)) {
            _ if !(1..=MAX_NAME).contains(&name.len()) => {
                Err(format!("a `name` has 1 to {MAX_NAME} bytes"))
            }
            Some(hidden) => Err(format!(
                "this `name` has the invisible U+{:04X}",
                u32::from(hidden)
            )),
            None if name.trim() != name => Err("this `name` starts or ends with a space".into()),
            None => Ok(Self::Name {
                text: name.to_owned(),
                pattern: Pattern::new(name).ok().filter(|_| has_wildcard(name)),
            }),
        }
    }

    pub fn fit(&self, name: Option<&str>, uuid: Option<&str>) -> Option<Fit> {
        match self {
            Self::Uuid(own) => (uuid == Some(own)).then_some(Fit::Uuid),
            Self::Name { text, .. } if name == Some(text) => Some(Fit::Name),
            Self::Name { pattern, .. } => pattern.as_ref()?.matches(name?).then_some(Fit::Pattern),
        }
    }

    /// What is wrong with a name that is all but sure to be a slip, though a VM could be called so.
    pub fn slip(&self) -> Option<&'static str> {
        let Self::Name { text, pattern } = self else {
            return None;
        };
        if text.replace("[,]", "").contains(',') {
            Some(
                "a `name` is no list, so give each VM its own [[vm]], or write a comma in a name as [,]",
            )
        } else if uuid(text).is_some() {
            Some("this `name` is a UUID, so give it as `uuid`, or put its first digit in brackets")
        } else if has_wildcard(text) && pattern.is_none() {
            Some("this `name` is no pattern, since it has `**`, or a `[` without its `]`")
        } else {
            None
        }
    }

    /// Whether it would fit a VM of this name, but for upper and lower case.
    pub fn fits_but_for_case(&self, name: &str) -> bool {
        let Self::Name { text, .. } = self else {
            return false;
        };
        Self::by_name(&text.to_lowercase())
            .is_ok_and(|lower| lower.fit(Some(&name.to_lowercase()), None).is_some())
    }
}
