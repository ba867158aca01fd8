//! Parses those types of a manifest that are pointers with another value on each side: handles, objects, callbacks,
//! tables and loans.

use super::Parser;
use crate::tokens::Result;
use crate::types::*;

impl Parser<'_> {
    fn declared(&self) -> Option<&Reference> {
        match self.names.types.get(self.tokens.peek())? {
            Type::Reference(reference) => Some(reference),
            _ => None,
        }
    }

    pub(super) fn kind(&mut self) -> Result<usize> {
        match (self.declared().cloned(), self.tokens.name()?) {
            (Some(Reference::Handle(handle)), _) => Ok(handle.kinds[0]),
            (_, name) => Err(format!("there is no [handles.{name}]")),
        }
    }

    fn alternatives(&mut self, each: impl Fn(&mut Self) -> Result<usize>) -> Result<Vec<usize>> {
        let mut all = vec![each(self)?];
        while self.tokens.accept("|") {
            all.push(each(self)?);
        }
        Ok(all)
    }

    pub(super) fn new_handle(&mut self, may_exist: bool) -> Result<Type> {
        let is_marked = self.declared().is_none() && self.tokens.accept("marked");
        self.handle(Action::Makes {
            parents: Vec::new(),
            is_marked,
            may_exist,
        })
    }

    /// Or an object, which takes some of the same words.
    pub(super) fn handle(&mut self, mut action: Action) -> Result<Type> {
        let wakes =
            action == Action::Changes && self.declared().is_none() && self.tokens.accept("stunned");
        let object = match self.declared() {
            Some(Reference::Object { kind, .. }) => Some(*kind),
            _ => None,
        };
        let kinds = match object {
            Some(_) => self.tokens.name().map(|_| Vec::new())?,
            None => self.alternatives(Self::kind)?,
        };
        match &mut action {
            Action::Makes { parents, .. } if self.tokens.accept("of") => {
                *parents = self.alternatives(Self::member)?;
            }
            Action::Frees { only_if_ok } if self.tokens.accept("if") => {
                self.tokens.expect("ok")?;
                *only_if_ok = true;
            }
            Action::Borrows => self.names.borrowed.borrow_mut().extend(&kinds),
            Action::Stuns(test) => {
                self.tokens.expect("if")?;
                *test = self.function()?;
            }
            Action::Follows(previous) => {
                self.tokens.expect("after")?;
                *previous = self.member()?;
            }
            Action::Moves(parent) => {
                self.tokens.expect("to")?;
                *parent = self.member()?;
            }
            _ => {}
        }
        Ok(Type::Reference(match object {
            Some(kind) => Reference::Object { kind, action },
            None => Reference::Handle(Handle {
                kinds,
                action,
                is_nullable: false,
                wakes,
            }),
        }))
    }

    pub(super) fn callback(&mut self) -> Result<Type> {
        Ok(match self.element()? {
            Type::Reference(Reference::Callback { index, .. }) if self.tokens.accept("of") => {
                Type::Reference(Reference::Disposer {
                    callback: index,
                    buffer: self.member()?,
                })
            }
            ty => ty,
        })
    }

    pub(super) fn tables(&mut self) -> Result<Type> {
        let table = |this: &mut Self| match (this.declared().cloned(), this.tokens.name()?) {
            (Some(Reference::Table(only)), _) => Ok(only[0]),
            (_, name) => Err(format!("`{name}` is not in [tables]")),
        };
        Ok(Type::Reference(Reference::Table(self.alternatives(table)?)))
    }

    pub(super) fn loan(&mut self, life: Life) -> Result<Type> {
        let word = self.tokens.peek();
        if let (Some(Type::Struct(definition)), Life::Kept) = (self.names.types.get(word), life) {
            self.tokens.next();
            return Ok(Type::Kept(definition.clone()));
        }
        if !["str", "str16", "u8"].contains(&word) {
            return self.tokens.wanted("`str`, `str16` or `u8[LENGTH]`");
        }
        self.tokens.next();
        let has_length = word == "u8" || self.tokens.peek() == "[";
        let length = has_length.then(|| self.bracketed()).transpose()?;
        Ok(Type::Reference(match (word, length) {
            ("str", Some(count)) if life == Life::Given => {
                self.tokens.expect("by")?;
                let free = self.function()?;
                Reference::Texts { count, free }
            }
            ("str", Some(_)) => return Err("an array of strings is `given`".into()),
            (_, length) => Reference::Loan(Loan {
                life,
                length,
                is_wide: word == "str16",
                is_measured_after: self.tokens.accept("afterwards"),
                only_if: (life == Life::Given && self.tokens.accept("if"))
                    .then(|| self.member())
                    .transpose()?,
            }),
        }))
    }
}
