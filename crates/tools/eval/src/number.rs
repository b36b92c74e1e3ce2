//! Numbers by their value, in the spellings that people, models and spreadsheets give them.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

const MINUS_SIGNS: [char; 2] = ['-', '−'];
const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];
const GROUP_SEPARATORS: [char; 5] = [',', '.', ' ', '\'', '’'];
/// The most runs of digits in a number that is looked for in a text.
const MAX_RUNS: usize = 8;

/// A decimal, held exactly, since two long numbers could round to the same float.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decimal {
    is_negative: bool,
    /// The digits, with no zero at either end. Zero has none.
    digits: String,
    /// The power of ten of the last digit.
    exponent: isize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Number {
    /// The value, which for 50% is 0.5.
    pub value: Decimal,
    /// The percent sign or a currency's.
    pub unit: Option<char>,
}

impl Decimal {
    fn new(is_negative: bool, digits: &str, exponent: isize) -> Self {
        let short = digits.trim_end_matches('0');
        match short.trim_start_matches('0') {
            "" => Self::default(),
            significant => Self {
                is_negative,
                digits: significant.into(),
                exponent: exponent + (digits.len() - short.len()).cast_signed(),
            },
        }
    }

    /// The value, if it is a whole number above 0 that fits.
    pub fn count(&self) -> Option<u32> {
        let scale = 10u32.checked_pow(self.exponent.try_into().ok()?)?;
        let count = self.digits.parse::<u32>().ok()?.checked_mul(scale);
        count.filter(|_| !self.is_negative)
    }
}

impl Number {
    /// Reads all of `text` as a number. If it has two [readings](Self::readings), this is the one with a decimal point.
    pub fn parse(text: &str) -> Option<Self> {
        Self::readings(text).into_iter().next()
    }

    /// The values that `text` has with a decimal point and with a decimal comma. 1,000 has two.
    pub fn readings(text: &str) -> Vec<Self> {
        let readings = ['.', ','].map(|point| Self::with_point(text, point));
        let mut readings = Vec::from_iter(readings.into_iter().flatten());
        readings.dedup();
        readings
    }

    /// The numbers in `text`. Digits that could be one number or several, as in 100,200, give each of those.
    pub fn all_in(text: &str) -> impl Iterator<Item = Self> {
        let runs = digit_runs(text);
        let spans = (0..runs.len()).flat_map(move |first| {
            let runs = &runs[first..runs.len().min(first + MAX_RUNS)];
            let joins = |pair: &&[Range<usize>]| pair[1].start - pair[0].end <= '’'.len_utf8();
            let further = runs.windows(2).take_while(joins).count();
            Vec::from_iter(runs[..=further].iter().map(|last| runs[0].start..last.end))
        });
        spans.flat_map(|span| with_signs(text, span).filter_map(Self::parse))
    }

    fn with_point(text: &str, point: char) -> Option<Self> {
        let is_digit = |c: char| c.is_ascii_digit();
        let (before, rest) = text.split_at(text.find(|c| is_digit(c) || c == '.')?);
        let (number, after) = rest.split_at(rest.rfind(is_digit)? + 1);
        let (is_negative, unit) = signs(before, after)?;
        let scientific = number.split_once(['e', 'E']);
        let (number, exponent) = scientific.unwrap_or((number, "0"));
        let (whole, fraction) = number.split_once(point).unwrap_or((number, "0"));
        if !are_digits(fraction)
            || !number.ends_with(is_digit)
            || (scientific.is_some() && !whole.chars().all(is_digit))
        {
            return None;
        }
        let shift = fraction.len() + if unit == Some('%') { 2 } else { 0 };
        let exponent = exponent.parse::<i32>().ok()? as isize - shift.cast_signed();
        let value = Decimal::new(is_negative, &(ungrouped(whole)? + fraction), exponent);
        Some(Self { value, unit })
    }
}

fn are_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether a number is negative, and its unit, from what stands round its digits.
fn signs(before: &str, after: &str) -> Option<(bool, Option<char>)> {
    let sign = before.trim_matches(|c| c == ' ' || CURRENCIES.contains(&c));
    let is_negative = sign.strip_prefix(MINUS_SIGNS) == Some("");
    // A dash and a space start an item of a list.
    let has_sign = (is_negative || sign == "+") && !before.contains(&format!("{sign} "));
    let mut units = (before.chars().filter(|c| CURRENCIES.contains(c))).chain(after.trim().chars());
    let unit = units.next();
    let is_unit = unit.is_none_or(|unit| unit == '%' || CURRENCIES.contains(&unit));
    ((sign.is_empty() || has_sign) && is_unit && units.next().is_none())
        .then_some((is_negative, unit))
}

/// The digits of a whole number, which may be in groups of three.
fn ungrouped(whole: &str) -> Option<String> {
    let Some(separator) = whole.chars().find(|c| !c.is_ascii_digit()) else {
        return Some(whole.into());
    };
    let (first, rest) = whole.split_once(separator)?;
    let is_group = |group: &str| group.len() == 3 && are_digits(group);
    let is_grouped = GROUP_SEPARATORS.contains(&separator)
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.split(separator).all(is_group);
    is_grouped.then(|| whole.replace(separator, ""))
}

/// The runs of digits in `text`. One point does not end a run. Several do, as in a version or a date.
fn digit_runs(text: &str) -> Vec<Range<usize>> {
    static DOTTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]+(\.[0-9]+)*").expect("it is valid"));
    let mut runs = Vec::new();
    for found in DOTTED.find_iter(text) {
        let points = Vec::from_iter(found.as_str().match_indices('.'));
        let mut start = found.start();
        for (at, _) in points.iter().filter(|_| points.len() > 1) {
            runs.push(start..found.start() + at);
            start = found.start() + at + 1;
        }
        runs.push(start..found.end());
    }
    runs
}

/// The digits at `span`, alone and with the characters round them that could be a sign or a unit.
fn with_signs(text: &str, span: Range<usize>) -> impl Iterator<Item = &str> {
    let is_digit = |c: char| c.is_ascii_digit();
    let earlier = text[..span.start].char_indices().rev().take(2);
    // The dash in 3-5 or in GPT-4 is no minus sign.
    let earlier = (earlier.map(|(at, _)| at))
        .take_while(move |&at| !text[at..].starts_with(is_digit))
        .filter(move |&at| {
            text[at..].starts_with(CURRENCIES) || !text[..at].ends_with(char::is_alphanumeric)
        });
    let later = (text[span.end..].char_indices().take(2))
        .take_while(move |&(_, c)| !is_digit(c))
        .map(move |(at, c)| span.end + at + c.len_utf8());
    let ends = [span.end].into_iter().chain(later);
    let starts = [span.start].into_iter().chain(earlier);
    starts.flat_map(move |start| ends.clone().map(move |end| &text[start..end]))
}
