//! Parses the *amount* in a manifest's type, such as the length in `in u8[size + 16]`.

use super::Parser;
use crate::tokens::{Result, is_name};
use crate::types::{Amount, Formula};

impl Parser<'_> {
    pub(super) fn member(&mut self) -> Result<usize> {
        let name = self.tokens.name()?;
        let index = self.labels.iter().position(|label| *label == name);
        index.ok_or_else(|| format!("nothing beside it is named `{name}`"))
    }

    pub(super) fn function(&mut self) -> Result<usize> {
        let name = self.tokens.name()?;
        let function = self.names.functions.get(name).copied();
        function.ok_or_else(|| format!("`{name}` is not in [functions]"))
    }

    pub(super) fn bracketed(&mut self) -> Result<Amount> {
        self.tokens.expect("[")?;
        let amount = self.amount()?;
        self.tokens.expect("]").map(|()| amount)
    }

    pub(super) fn amount(&mut self) -> Result<Amount> {
        let mut ahead = self.tokens;
        match (ahead.next(), ahead.peek()) {
            ("(", _) | (_, "+" | "-" | "*" | "/") => self.formula(),
            (name, "(") if is_name(name) => self.call(),
            _ => self.number_or_member(),
        }
    }

    fn number_or_member(&mut self) -> Result<Amount> {
        match is_name(self.tokens.peek()) {
            true => self.member().map(Amount::Member),
            false => self.tokens.number().map(Amount::Fixed),
        }
    }

    fn call(&mut self) -> Result<Amount> {
        let function = self.function()?;
        self.tokens.expect("(")?;
        let mut arguments = vec![self.member()?];
        while arguments.len() < 6 && self.tokens.accept(",") {
            arguments.push(self.member()?);
        }
        self.tokens.expect(")")?;
        Ok(Amount::Call(function, arguments))
    }

    fn formula(&mut self) -> Result<Amount> {
        let is_grouped = self.tokens.accept("(");
        let member = self.member()?;
        let has_term = self.tokens.accept("+") || self.tokens.peek() == "-";
        let plus = if has_term { self.tokens.number()? } else { 0 };
        if is_grouped {
            self.tokens.expect(")")?;
        }
        let may_go_on = is_grouped || !has_term;
        let times = (may_go_on && self.tokens.accept("*")).then(|| self.number_or_member());
        let over = (may_go_on && self.tokens.accept("/")).then(|| self.tokens.number());
        let over = u16::try_from(over.transpose()?.unwrap_or(1))
            .ok()
            .filter(|it| *it > 0);
        Ok(Amount::Formula(Box::new(Formula {
            member,
            plus: plus.try_into().or(Err("a length can add at most 2 GiB"))?,
            times: times.transpose()?,
            over: over.ok_or("a length can be divided by 1 to 65535")?,
        })))
    }
}
