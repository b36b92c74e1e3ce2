//! The value of a table's cell, which a spreadsheet or a data frame may have rewritten.
//!
//! An expected number or truth value counts by its value, so most new spellings change nothing. A cell that has
//! plainly lost its meaning is refused. One that is compared as text, and may have been rewritten, gets a [`Doubt`].

use std::sync::LazyLock;

use regex::Regex;

use super::field::{Field, FieldValue};
use crate::Fault;
use crate::exact_json::ExactJson;
use crate::expectation::Literal;
use crate::number::Number;
use crate::text::{canonical, excerpt};

/// A month's name in English, or its abbreviation in the larger languages of Western Europe.
const MONTH: &str = r"(?i:(jan|ene|gen|f[eé][bv]|m[aä]r|mrz|mrt|a[pvb]r|ma[yig]|mei|ju[nl]|juin|giu|lug|aug|ago|se[pt]|o[cktu]t|nov|d[eé][cz]|dic|sept|janv|févr|juil|août)\.?|january|february|march|april|june|july|august|september|october|november|december)";
/// Excel keeps this many digits of a number, and saves the others as zeros.
const KEPT_DIGITS: usize = 15;
/// Excel saves a fraction as its General format shows it, with this many digits.
const SHOWN_DIGITS: usize = 10;
/// Excel saves a whole number from this power of ten on, such as an id, as 1.23457E+11.
const ROUNDED_EXPONENT: usize = 11;

macro_rules! regex {
    ($($pattern:tt)*) => {
        LazyLock::new(|| Regex::new(&format!($($pattern)*)).expect("it is valid"))
    };
}

static FORMULA_ERROR: LazyLock<Regex> = regex!(r"^(#(NAME\?|VALUE!|REF!|ERROR!)|Err:5\d\d)$");
/// A spreadsheet's scientific form, which has only the digits that its column shows.
static SCIENTIFIC: LazyLock<Regex> =
    regex!(r"^-?\d([.,](?<fraction>\d+))?E(?<exponent>[+-]\d\d+)$");
/// What Excel makes of 1/2 or 3-4.
static DAY_AND_MONTH: LazyLock<Regex> = regex!(r"^(\d\d?-{MONTH}|\d\d\. {MONTH}|{MONTH}-\d\d)$");
static DATE_OR_TIME: LazyLock<Regex> = regex!(
    r"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[/-]\d\d?|\d\d?[-/. ]+{MONTH}([-/ ]\d{{2,4}})?|{MONTH} \d\d?(, \d{{4}})?)?([ T]?\d\d?(:\d\d){{1,2}}(\.\d+)?( ?[AaPp][Mm])?(Z|[+-]\d\d:\d\d)?)?$"
);
static ARTEFACT: LazyLock<Regex> = regex!(
    r#"^(#(N/A|NUM!|DIV/0!|NULL!|SPILL!|##+)|NaN|nan|NaT|<NA>|WAHR|FALSCH|VRAI|FAUX|VERDADEI?RO|FALSO|VERO|(ON)?WAAR|="[^"]*"|'[-+]?[\d.,]+|\(\p{{Sc}}?\d[\d.,]*\)|\d[\d.,]*-)$"#
);

/// A reason to warn that a cell may not say what its author meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    Zeros,
    Thousands,
    Digits,
    Date,
    ValueAsText,
    Artefact,
}

impl Doubt {
    /// What may be wrong with a cell of an expectation or a prompt.
    pub fn of(field: Field, cell: &str, delimiter: char) -> Option<Self> {
        let cell = canonical(cell.trim());
        if field == Field::MaxTokens {
            return SCIENTIFIC.is_match(&cell).then_some(Self::Digits);
        } else if field.is_json() {
            return None;
        }
        match Literal::of_value(&cell) {
            None if DATE_OR_TIME.is_match(&cell) => Some(Self::Date),
            None if ARTEFACT.is_match(&cell) => Some(Self::Artefact),
            None => None,
            Some(_) if !field.takes_values() => Some(Self::ValueAsText),
            Some(Literal::Number(..)) => Self::of_number(&cell, delimiter),
            Some(_) => None,
        }
    }

    fn of_number(cell: &str, delimiter: char) -> Option<Self> {
        static ZEROS: LazyLock<Regex> = regex!(r"^(0\d+|\d+\.\d*[1-9]0+)$");
        let digits = cell.bytes().filter(u8::is_ascii_digit).count();
        let is_whole = cell.bytes().all(|byte| byte.is_ascii_digit());
        let may_be_rounded = match is_whole {
            true => digits > KEPT_DIGITS && cell[KEPT_DIGITS..].bytes().all(|it| it == b'0'),
            false => digits >= SHOWN_DIGITS || SCIENTIFIC.is_match(cell),
        };
        // With commas between the cells, a point is a decimal point.
        if Number::readings(cell).len() > 1 && (delimiter != ',' || cell.contains(',')) {
            Some(Self::Thousands)
        } else if may_be_rounded {
            Some(Self::Digits)
        } else {
            ZEROS.is_match(cell).then_some(Self::Zeros)
        }
    }

    pub fn explain(self, field: Field, cell: &str) -> String {
        let (name, shown) = (field.into_str(), excerpt(cell));
        let doubt = match self {
            Self::Zeros => "counts by its value, so an answer without those zeros passes too",
            Self::Thousands => "is read with a point for decimals and a comma for thousands",
            Self::Digits => "may have been rounded by a spreadsheet, so check its last digits",
            Self::Date => "is taken as text, and spreadsheets rewrite dates, times and fractions",
            Self::ValueAsText => "is taken as text, and spreadsheets respell such values",
            Self::Artefact => "is taken as text, and looks like a spreadsheet's own",
        };
        format!("{name} {shown} {doubt}; {}", remedy(field))
    }
}

/// How to write a cell so that no spreadsheet rewrites it.
fn remedy(field: Field) -> &'static str {
    match field {
        Field::Equals => "to expect one spelling, use a regex such as ^007$",
        Field::Contains => r#"to expect one spelling, use a list such as ["007"]"#,
        Field::Regex => r#"a list such as ["007"] is left alone"#,
        Field::MaxTokens => "write out all its digits",
        _ => "format the cell as text, or use messages",
    }
}

pub fn value(field: Field, cell: String, delimiter: char) -> Result<FieldValue, Fault> {
    let bare = canonical(cell.trim());
    if let Some(cause) = damage(field, &bare, delimiter) {
        return Err(Fault::Rewritten {
            field: field.into_str(),
            cell,
            cause,
            remedy: remedy(field),
        });
    }
    let is_between = |open, close| cell.starts_with(open) && cell.ends_with(close);
    match field {
        _ if field.takes_values() && Literal::of_value(&bare).is_some() => {
            Ok(FieldValue::Scalar(bare))
        }
        Field::Equals if bare.starts_with('{') && ExactJson::parse(&cell).is_ok() => {
            Ok(FieldValue::Object(cell))
        }
        Field::Contains | Field::Regex => match serde_json::from_str(&cell) {
            Ok(items) if cell.contains('"') => Ok(FieldValue::List(items)),
            // Python's lists, and a word processor's. In a regex they are classes of characters.
            _ if field == Field::Contains
                && (is_between("['", "']") || is_between("[“", "”]") || is_between("[\"", "]")) =>
            {
                Err(Fault::LooseList(cell))
            }
            _ => Ok(FieldValue::Text(cell)),
        },
        _ => Ok(FieldValue::Text(cell)),
    }
}

/// Why the meaning of a cell cannot be told any more.
fn damage(field: Field, cell: &str, delimiter: char) -> Option<&'static str> {
    if field.is_json() {
        None
    } else if FORMULA_ERROR.is_match(cell) {
        Some("is what a spreadsheet leaves of text that it took for a formula")
    } else if has_lost_digits(cell) {
        Some("is a number as a spreadsheet rounds it, so digits may be lost")
    } else if DAY_AND_MONTH.is_match(cell) {
        Some("is the date that a spreadsheet makes of text such as 1/2 or 3-4")
    } else if delimiter == ';' && field.takes_values() && Number::readings(cell).len() > 1 {
        Some("could have thousands or decimals in a file with semicolons")
    } else {
        None
    }
}

fn has_lost_digits(cell: &str) -> bool {
    SCIENTIFIC.captures(cell).is_some_and(|parts| {
        let decimals = parts.name("fraction").map_or(0, |it| it.len());
        (parts["exponent"].parse())
            .is_ok_and(|power: usize| power >= ROUNDED_EXPONENT && power > decimals)
    })
}
