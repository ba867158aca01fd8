//! Splits the text of a manifest's signature or struct into names, numbers and punctuation, for the parser in `syntax`.
//! `Tokens` is only the text that is left, so a copy of it can look ahead.

pub type Result<T> = std::result::Result<T, String>;

const MAX_NAME: usize = 128;

#[derive(Clone, Copy)]
pub struct Tokens<'a>(&'a str);

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME).contains(&text.len())
        && text.chars().all(is_in_word)
        && !text.starts_with(|c: char| c.is_ascii_digit())
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text.trim_start())
    }

    /// The next token, which is empty at the end of the text.
    pub fn peek(&self) -> &'a str {
        let length = match self.0.find(|c| !is_in_word(c)) {
            None => self.0.len(),
            Some(0) if self.0.starts_with("...") => 3,
            Some(0) if matches!(self.0.get(..2), Some("->" | ":=" | "..")) => 2,
            Some(0) => self.0.chars().next().map_or(0, char::len_utf8),
            Some(length) => length,
        };
        &self.0[..length]
    }

    pub fn next(&mut self) -> &'a str {
        let token = self.peek();
        self.0 = self.0[token.len()..].trim_start();
        token
    }

    pub fn accept(&mut self, token: &str) -> bool {
        self.peek() == token && self.next() == token
    }

    pub fn wanted<T>(&self, what: &str) -> Result<T> {
        Err(match self.peek() {
            "" => format!("expected {what} at the end"),
            token => format!(
                "expected {what}, not `{:.40}`",
                token.escape_debug().to_string()
            ),
        })
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        match token {
            _ if self.accept(token) => Ok(()),
            "" => self.wanted("nothing more"),
            _ => self.wanted(&format!("`{token}`")),
        }
    }

    pub fn name(&mut self) -> Result<&'a str> {
        if is_name(self.peek()) {
            Ok(self.next())
        } else {
            self.wanted("a name")
        }
    }

    pub fn number(&mut self) -> Result<i64> {
        let sign = if self.accept("-") { -1 } else { 1 };
        let value = match self.peek().strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => self.peek().parse(),
        };
        let value = value.or_else(|_| self.wanted("a number"))?;
        self.next();
        Ok(value.cast_signed().wrapping_mul(sign))
    }

    /// The names that a colon follows, since a length may be declared after its use.
    pub fn labels(mut self) -> Vec<&'a str> {
        let mut labels = Vec::new();
        loop {
            match (self.next(), self.peek()) {
                ("", _) => return labels,
                (label, ":") => labels.push(label),
                _ => {}
            }
        }
    }
}
