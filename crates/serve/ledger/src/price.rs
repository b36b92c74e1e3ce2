//! Amounts and prices as people type them, in any one currency.

use std::fmt;
use std::str::FromStr;

const MAX_AMOUNT: f64 = 1e15;

/// An amount, such as `38` or `$38.50`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Money(pub f64);

/// An amount for a stated number of tokens, such as `2.50/1M`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price {
    amount: f64,
    tokens: u64,
}

impl Price {
    pub const FREE: Self = Self {
        amount: 0.0,
        tokens: 1,
    };

    pub(crate) fn of(self, tokens: u64) -> f64 {
        self.amount * tokens as f64 / self.tokens as f64
    }

    pub fn per_million(self) -> f64 {
        self.of(1_000_000)
    }
}

impl FromStr for Price {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (money, unit) = text.split_once('/')?;
            let unit = unit.trim().to_lowercase();
            let unit = ["tokens", "token", "tok"]
                .into_iter()
                .find_map(|word| unit.strip_suffix(word))
                .unwrap_or(&unit);
            let has_number = unit.starts_with(|c: char| c.is_ascii_digit());
            let one = if has_number { "" } else { "1" };
            Some(Self {
                amount: amount(money)?,
                tokens: count(&format!("{one}{unit}")).filter(|_| !text.ends_with('/'))?,
            })
        };
        read().ok_or(
            "it must say how many tokens the price is for, with a point for decimals, \
             such as 2.50/1M or 0.40/1k",
        )
    }
}

impl FromStr for Money {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let monthly = ["/month", "/mo"]
            .into_iter()
            .find_map(|unit| text.trim().strip_suffix(unit));
        amount(monthly.unwrap_or(text))
            .map(Self)
            .ok_or("it must be the cost of a month, with no commas, such as 38 or 1200.50")
    }
}

/// Formats with two decimals, and commas between thousands.
impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{:.2}", self.0.abs());
        let (whole, cents) = text.split_once('.').unwrap_or((&text, "00"));
        let sign = if self.0 <= -0.005 { "-" } else { "" };
        write!(f, "{sign}{}.{cents}", thousands(whole))
    }
}

/// A whole number that is not negative, with commas between its thousands.
pub fn thousands(number: impl ToString) -> String {
    let mut digits = number.to_string();
    for comma in (1..digits.len().saturating_sub(2)).rev().step_by(3) {
        digits.insert(comma, ',');
    }
    digits
}

fn amount(text: &str) -> Option<f64> {
    let digits = text.trim_matches(['$', '€', '£', '¥', ' ']);
    let amount: f64 = digits.parse().ok()?;
    (amount.is_sign_positive() && amount <= MAX_AMOUNT).then_some(amount)
}

/// Reads a whole number above 0, such as `60`, `500k` or `1.5M`.
pub fn count(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let zeros = match unit {
        "" => 0,
        "k" | "thousand" => 3,
        "m" | "million" => 6,
        "b" | "g" | "billion" => 9,
        _ => return None,
    };
    let number = number.trim();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if number.is_empty() || fraction.len() > zeros {
        return None;
    }
    let count = format!("{whole}{fraction:0<zeros$}").parse().ok();
    count.filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_price_needs_its_unit() {
        for text in ["2.50/1M", "$2.5 / MTok", "0.0025/1k", "0.0025/1000 tokens"] {
            assert_eq!(text.parse().map(Price::per_million), Ok(2.5), "{text}");
        }
        for text in [
            "2.50", "2.50/", "2,50/1M", "-1/1M", "NaN/1M", "1/0", "1/day",
        ] {
            assert!(text.parse::<Price>().is_err(), "{text}");
        }
    }

    #[test]
    fn counts_are_whole() {
        assert_eq!(
            ["60", "500k", "1.5 M", "2B"].map(count),
            [60, 500_000, 1_500_000, 2_000_000_000].map(Some)
        );
        let wrong = ["", "k", "0", "1.000", "1,000", "-1", "1e3", "99999999999B"];
        assert_eq!(wrong.map(count), [None; 8]);
    }

    #[test]
    fn money_is_shown_to_the_cent() {
        assert_eq!(
            [0.0, -0.001, -37.5, 999.999, 1680.0, 1_234_567.0].map(|sum| Money(sum).to_string()),
            [
                "0.00",
                "0.00",
                "-37.50",
                "1,000.00",
                "1,680.00",
                "1,234,567.00"
            ]
        );
    }
}
