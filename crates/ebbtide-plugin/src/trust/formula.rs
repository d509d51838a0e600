//! Which validators must vouch for a plugin, as in `a & (b | c)`.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::str::FromStr;

use super::Name;
use super::limits::{FORMULA_BYTES, FORMULA_DEPTH};

/// Names joined by `&` and `|`, of which `&` binds tighter. There is no negation, since a sender
/// could always keep a proof back, and no formula is met without a proof.
///
/// ```
/// let formula: ebbtide_plugin::trust::Formula = "a & (b | c)".parse()?;
/// assert!(formula.is_met(|validator| validator.as_str() != "c"));
/// assert!(!formula.is_met(|validator| validator.as_str() != "a"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formula(Node);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Node {
    Validator(Name),
    All(Vec<Node>),
    Any(Vec<Node>),
}

/// Where and why text is not a [`Formula`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected} at character {position}")]
pub struct FormulaError {
    expected: &'static str,
    position: usize,
}

impl Formula {
    /// Whether it holds when just the validators that `vouches` picks have vouched.
    pub fn is_met(&self, vouches: impl Fn(&Name) -> bool) -> bool {
        self.0.is_met(&vouches)
    }

    /// Every validator that it names.
    pub fn names(&self) -> BTreeSet<&Name> {
        let (mut names, mut unread) = (BTreeSet::new(), vec![&self.0]);
        while let Some(node) = unread.pop() {
            match node {
                Node::Validator(name) => drop(names.insert(name)),
                Node::All(parts) | Node::Any(parts) => unread.extend(parts),
            }
        }
        names
    }
}

impl Node {
    fn is_met(&self, vouches: &impl Fn(&Name) -> bool) -> bool {
        match self {
            Self::Validator(name) => vouches(name),
            Self::All(parts) => parts.iter().all(|part| part.is_met(vouches)),
            Self::Any(parts) => parts.iter().any(|part| part.is_met(vouches)),
        }
    }
}

impl Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (parts, operator) = match self {
            Self::Validator(name) => return name.fmt(f),
            Self::All(parts) => (parts, " & "),
            Self::Any(parts) => (parts, " | "),
        };
        for (index, part) in parts.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { operator })?;
            match (self, part) {
                (_, Self::Validator(_)) | (Self::Any(_), Self::All(_)) => part.fmt(f)?,
                _ => write!(f, "({part})")?,
            }
        }
        Ok(())
    }
}

impl FromStr for Formula {
    type Err = FormulaError;

    fn from_str(text: &str) -> Result<Self, FormulaError> {
        let mut parser = Parser { text, rest: text };
        // Spaces do not count, so that whatever is read can be written out and read again.
        if text.split_whitespace().map(str::len).sum::<usize>() > FORMULA_BYTES {
            return Err(parser.expected("a shorter formula"));
        }
        let node = parser.any(0)?;
        match parser.rest.trim_start() {
            "" => Ok(Self(node)),
            _ => Err(parser.expected("& or |")),
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

type Parsed = Result<Node, FormulaError>;

impl Parser<'_> {
    fn any(&mut self, depth: usize) -> Parsed {
        self.list('|', Node::Any, |parser| {
            parser.list('&', Node::All, |parser| parser.operand(depth))
        })
    }

    fn list(
        &mut self,
        operator: char,
        join: fn(Vec<Node>) -> Node,
        part: impl Fn(&mut Self) -> Parsed,
    ) -> Parsed {
        let mut parts = vec![part(self)?];
        while self.take(operator) {
            parts.push(part(self)?);
        }
        Ok(match parts.len() {
            1 => parts.remove(0),
            _ => join(parts),
        })
    }

    fn operand(&mut self, depth: usize) -> Parsed {
        if self.take('(') {
            if depth == FORMULA_DEPTH {
                return Err(self.expected("fewer parentheses"));
            }
            let node = self.any(depth + 1)?;
            return match self.take(')') {
                true => Ok(node),
                false => Err(self.expected("&, | or )")),
            };
        }
        let end = self.rest.find(|c| !Name::allows(c));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        let name = word.parse();
        let name = name.map_err(|_| self.expected("a validator's name in lower case, or ("))?;
        self.rest = rest;
        Ok(Node::Validator(name))
    }

    fn take(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let rest = self.rest.strip_prefix(symbol);
        rest.inspect(|rest| self.rest = rest).is_some()
    }

    fn expected(&self, expected: &'static str) -> FormulaError {
        let read = &self.text[..self.text.len() - self.rest.len()];
        FormulaError {
            expected,
            position: read.chars().count() + 1,
        }
    }
}
