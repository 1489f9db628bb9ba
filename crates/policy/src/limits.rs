//! How much of the machine a box may use.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// End the box if it uses more memory, such as 8g
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// Let the box use this many processors, such as 2 or 1.5
    #[arg(long, value_name = "N")]
    pub cpus: Option<Cpus>,
    /// Let the box have this many processes and threads
    #[arg(long, value_name = "N", value_parser = count)]
    pub pids: Option<NonZeroU32>,
    /// End the box after this time, such as 90s or 1h30m
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<Span>,
}

impl Limits {
    /// Returns these limits, with each missing one taken from `lower`.
    pub fn over(self, lower: Self) -> Self {
        Self {
            memory: self.memory.or(lower.memory),
            cpus: self.cpus.or(lower.cpus),
            pids: self.pids.or(lower.pids),
            timeout: self.timeout.or(lower.timeout),
        }
    }

    /// Returns the stricter value of each limit.
    pub fn within(self, other: Self) -> Self {
        fn least<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
            one.into_iter().chain(other).min()
        }
        Self {
            memory: least(self.memory, other.memory),
            cpus: least(self.cpus, other.cpus),
            pids: least(self.pids, other.pids),
            timeout: least(self.timeout, other.timeout),
        }
    }

    /// Returns the key and the formatted value of each limit that is set.
    pub fn listed(self) -> Vec<(&'static str, String)> {
        let all = [
            ("memory", self.memory.map(|size| size.to_string())),
            ("cpus", self.cpus.map(|cpus| cpus.get().to_string())),
            ("pids", self.pids.map(|count| count.to_string())),
            ("timeout", self.timeout.map(|span| span.to_string())),
        ];
        all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

pub fn count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "write a whole number above 0")
}

/// A number of processors, in hundredths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "f64")]
pub struct Cpus(pub u64);

impl Cpus {
    pub fn get(self) -> f64 {
        self.0 as f64 / 100.0
    }
}

impl FromStr for Cpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().unwrap_or(f64::NAN).try_into()
    }
}

impl TryFrom<f64> for Cpus {
    type Error = &'static str;

    fn try_from(count: f64) -> Result<Self, Self::Error> {
        let is_sound = count.is_finite() && count >= 0.01;
        is_sound.then(|| Self((count * 100.0).round() as u64)).ok_or("write a number above 0, like 2 or 1.5")
    }
}

impl Serialize for Cpus {
    /// Writes a whole number as an integer, for scripts that read it as one.
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if self.0.is_multiple_of(100) { out.serialize_u64(self.0 / 100) } else { out.serialize_f64(self.get()) }
    }
}

/// A size in bytes. Every unit is a power of 1024, so `8g`, `8GB` and `8GiB` are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Tiny sizes are refused, because a bare 8 is far more likely a forgotten unit than 8 bytes.
        let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
        bytes.filter(|&bytes| bytes >= 1 << 20).map(Self).ok_or("a size is at least 1m; write it like 512m or 8g")
    }
}

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 >> 20 {
            whole @ 1.. if whole % 1024 == 0 => write!(out, "{}g", whole / 1024),
            whole => write!(out, "{whole}m"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The parser would read `M` as months. The upper bound keeps every deadline within the clock's range.
        let span = humantime::parse_duration(&text.trim().to_lowercase()).ok();
        let span = span.filter(|span| !span.is_zero() && span.as_secs() <= 366 * 86_400);
        span.map(Self).ok_or("a time is above zero and at most a year; write it like 90s, 20m or 1h30m")
    }
}

impl TryFrom<String> for Span {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Serialize for Span {
    /// Writes the number of seconds.
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_f64(self.0.as_secs_f64())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&humantime::format_duration(self.0).to_string().replace(' ', ""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_or_a_time_gives_one_value() {
        for text in ["8g", "8G", "8GiB", "8GB", "8 gib", "8192m", "8589934592"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), "8g", "{text}");
        }
        for text in ["90m", "90M", "1h30m", "1h 30min", "5400s"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), "1h30m", "{text}");
        }
        for text in ["", "0", "8", "-1g", "lots", "0s", "99999999999999999999g", "400years"] {
            assert!(text.parse::<Size>().is_err() && text.parse::<Span>().is_err(), "{text}");
        }
    }
}
