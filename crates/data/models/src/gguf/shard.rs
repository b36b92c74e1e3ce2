//! The names of the files that a large GGUF is split into. The engine finds them by name alone.

use std::fmt;

/// The limit on a model's weight files. A VM has a disk for each.
pub const MAX_SHARDS: u64 = 64;

const EXTENSION: &str = ".gguf";

/// A shard's file name: `PREFIX-00002-of-00003.gguf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardName<'a> {
    pub prefix: &'a str,
    /// The shard's number, from 1.
    pub number: u64,
    pub count: u64,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |text: &str| {
            let valid = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse().ok().filter(|_| valid)
        };
        let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
        let (prefix, number) = rest.rsplit_once('-')?;
        let (number, count) = (five_digits(number)?, five_digits(count)?);
        (1..=count).contains(&number).then_some(Self {
            prefix,
            number,
            count,
        })
    }

    /// A GGUF's name without its extension and any shard number. `None` for other files.
    pub fn stem(name: &'a str) -> Option<&'a str> {
        let (stem, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
        let stem = Self::parse(name).map_or(stem, |shard| shard.prefix);
        extension.eq_ignore_ascii_case(EXTENSION).then_some(stem)
    }

    /// The names of all shards of a model, in order.
    pub fn all(prefix: &'a str, count: u64) -> impl Iterator<Item = Self> {
        (1..=count).map(move |number| Self {
            prefix,
            number,
            count,
        })
    }
}

impl fmt::Display for ShardName<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            prefix,
            number,
            count,
        } = self;
        write!(formatter, "{prefix}-{number:05}-of-{count:05}{EXTENSION}")
    }
}
