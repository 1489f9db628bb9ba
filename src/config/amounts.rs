//! Amounts of money and of tokens, as flags and configuration files give them.

use std::str::FromStr;

use proxy::usage::Tokens;
use serde::{Deserialize, Serialize};

/// A value that a file may give as a number, or as the text that its flag takes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "write a number, or the text that the flag takes")]
enum NumberOrText {
    Number(serde_json::Number),
    Text(String),
}

impl NumberOrText {
    fn parse<T: FromStr>(self) -> Result<T, T::Err> {
        match self {
            Self::Number(number) => number.to_string().parse(),
            Self::Text(text) => text.parse(),
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "NumberOrText")]
pub struct TokenCount(pub u64);

impl FromStr for TokenCount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The parser is made for sizes. It would read `2b` as two bytes, where a user means two billion.
        let count = parse_size::Config::new().with_byte_suffix(parse_size::ByteSuffix::Deny).parse_size(text.trim());
        count.ok().filter(|count| *count > 0).map(Self).ok_or("write a number above 0, like 5_000_000, 200k or 50m")
    }
}

impl TryFrom<NumberOrText> for TokenCount {
    type Error = &'static str;

    fn try_from(value: NumberOrText) -> Result<Self, Self::Error> {
        value.parse()
    }
}

/// Dollars for a million tokens of each kind.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "NumberOrText", into = "String")]
pub struct Price {
    input: f64,
    cached: f64,
    output: f64,
}

impl Price {
    pub fn of(self, tokens: Tokens) -> f64 {
        let input = tokens.total.saturating_sub(tokens.cached).saturating_sub(tokens.output);
        (input as f64 * self.input + tokens.cached as f64 * self.cached + tokens.output as f64 * self.output) / 1e6
    }
}

impl FromStr for Price {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write the dollars for a million tokens, like 2 or input=1.25,cached=0.125,output=10";
        if let Ok(Dollars(flat)) = text.parse() {
            return Ok(Self { input: flat, cached: flat, output: flat });
        }
        let mut found = [None; 3];
        for part in text.split(',') {
            let (name, amount) = part.split_once('=').ok_or(FORM)?;
            let place = ["input", "cached", "output"].iter().position(|it| *it == name.trim()).ok_or(FORM)?;
            found[place] = Some(amount.parse::<Dollars>().map_err(|_| FORM)?.0);
        }
        let [Some(input), cached, Some(output)] = found else { return Err(FORM) };
        Ok(Self { input, cached: cached.unwrap_or(input), output })
    }
}

impl TryFrom<NumberOrText> for Price {
    type Error = &'static str;

    fn try_from(value: NumberOrText) -> Result<Self, Self::Error> {
        value.parse()
    }
}

impl From<Price> for String {
    fn from(Price { input, cached, output }: Price) -> Self {
        format!("input={input},cached={cached},output={output}")
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "f64")]
pub struct Dollars(pub f64);

impl FromStr for Dollars {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().trim_start_matches('$').parse().unwrap_or(f64::NAN).try_into()
    }
}

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        (amount.is_finite() && amount > 0.0).then_some(Self(amount)).ok_or("write dollars above 0, like 20 or 2.50")
    }
}

impl std::fmt::Display for Dollars {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "${:.*}", if self.0 > 0.0 && self.0 < 0.01 { 4 } else { 2 }, self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_counted_in_thousands_and_millions() {
        for (text, count) in [("200k", 200_000), ("1.5M", 1_500_000), ("5_000_000", 5_000_000), ("7", 7)] {
            assert_eq!(text.parse::<TokenCount>().map(|it| it.0), Ok(count), "{text}");
        }
        assert!(["", "0", "-1", "2b", "1,000", "lots"].iter().all(|text| text.parse::<TokenCount>().is_err()));
    }

    #[test]
    fn each_kind_of_token_has_its_price() {
        let cost = |price: &str| {
            price.parse().map(|it: Price| it.of(Tokens { total: 7_000_000, cached: 4_000_000, output: 1_000_000 }))
        };
        assert_eq!(
            [cost("2"), cost("input=1, output=$10"), cost("output=10,cached=0.5,input=1")],
            [Ok(14.0), Ok(16.0), Ok(14.0)]
        );
        assert!(["", "0", "input=1", "in=1,output=2", "input=1,output=nan"].iter().all(|text| cost(text).is_err()));
    }
}
