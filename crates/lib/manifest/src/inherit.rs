//! The manifests that Louver ships, and how another one `extends` such a manifest. It has all of that one's keys and
//! entries but for those that it gives itself. In a list of variants, `"..."` stands for the inherited ones.

use louver_config::Fault;
use toml::Spanned;

use crate::document::{Document, FORMAT, Name, Section, Texts};

macro_rules! shipped {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../manifests/lib/", $name, ".toml")))),*]
    };
}

/// Each name, and its text.
pub const SHIPPED: [(&str, &str); 6] = shipped!(
    "lmdb",
    "pkcs11",
    "sodium",
    "sqlite",
    "sqlite-compat",
    "zlib"
);

/// A mistake that shows in an inherited entry is reported at `extends`.
fn moved(name: Name, extends: &Name) -> Name {
    Spanned::new(extends.span(), name.into_inner())
}

impl<T> Section<T> {
    /// A new entry goes before the next one that replaces an inherited one, since that may use it.
    fn inherit(&mut self, base: Self, extends: &Name, join: impl Fn(T, &T) -> T) {
        let mut all = Vec::from_iter(
            base.0
                .into_iter()
                .map(|(name, it)| (moved(name, extends), it)),
        );
        let mut new = Vec::new();
        for (name, entry) in std::mem::take(&mut self.0) {
            match all.iter().position(|(known, _)| *known == name) {
                Some(index) => {
                    all[index] = (name, join(entry, &all[index].1));
                    all.splice(index..index, new.drain(..));
                }
                None => new.push((name, entry)),
            }
        }
        all.append(&mut new);
        self.0 = all;
    }
}

impl Texts {
    fn join(self, base: &Self) -> Self {
        let (Self::Many(own), Self::One(_) | Self::Many(_)) = (&self, base) else {
            return self;
        };
        let each = own.iter().flat_map(|text| match (&text[..], base) {
            ("...", Self::One(only)) => std::slice::from_ref(only),
            ("...", Self::Many(all)) => all,
            _ => std::slice::from_ref(text),
        });
        Self::Many(each.take(crate::MAX_OF_A_SORT + 1).cloned().collect())
    }
}

impl Document {
    pub fn inherit(mut self) -> Result<Self, Fault> {
        let Some(extends) = self.extends.clone() else {
            return Ok(self);
        };
        let at = extends.span().start;
        let (_, text) =
            (SHIPPED.iter().find(|(name, _)| name == extends.get_ref())).ok_or_else(|| {
                let names = SHIPPED.map(|(name, _)| name).join(", ");
                Fault(
                    at,
                    format!("a manifest can extend only one of Louver's: {names}"),
                )
            })?;
        let base: Self = (FORMAT.read(text.as_bytes(), Ok)).map_err(|it| Fault(at, it.problem))?;

        // These say where one library's files are, and what it reads.
        if self.library.is_none() || self.library == base.library {
            self.library = base.library;
            self.data = self.data.or(base.data);
            self.reads = self.reads.or(base.reads);
            self.environment = self.environment.or(base.environment);
        }
        self.level = self.level.or(base.level);
        self.sees = self.sees.or(base.sees);
        self.setup = self.setup.or(base.setup);
        self.init = self.init.or(base.init);
        self.refusal = self.refusal.or(base.refusal);
        self.serial = self.serial.or(base.serial);
        self.prefers_process = self.prefers_process.or(base.prefers_process);
        self.allocator = self.allocator.or(base.allocator);
        self.public.extend(base.public);
        self.optional
            .extend(base.optional.into_iter().map(|it| moved(it, &extends)));
        self.only_read
            .extend(base.only_read.into_iter().map(|it| moved(it, &extends)));

        self.handles.inherit(base.handles, &extends, |own, _| own);
        self.objects.inherit(base.objects, &extends, |own, _| own);
        self.structs.inherit(base.structs, &extends, Texts::join);
        self.callbacks
            .inherit(base.callbacks, &extends, |own, _| own);
        self.tables.inherit(base.tables, &extends, |own, _| own);
        self.finds.inherit(base.finds, &extends, |own, _| own);
        self.variables
            .inherit(base.variables, &extends, |own, _| own);
        (self.functions.get_or_insert_default()).inherit(
            base.functions.unwrap_or_default(),
            &extends,
            Texts::join,
        );
        Ok(self)
    }
}
