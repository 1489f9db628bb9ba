//! A port of the box that the host can reach.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Written")]
pub struct Published {
    pub on_host: u16,
    pub in_box: u16,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "a port, or a text like \"8080:3000\"")]
enum Written {
    Port(i64),
    Text(String),
}

impl FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (on_host, in_box) = text.split_once(':').unwrap_or((text, text));
        let port = |text: &str| {
            text.parse().map(NonZeroU16::get).map_err(|_| "write one port, from 1 to 65535, or HOST:BOX like 8080:3000")
        };
        Ok(Self { on_host: port(on_host)?, in_box: port(in_box)? })
    }
}

impl TryFrom<Written> for Published {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written {
            Written::Port(port) => port.to_string().parse(),
            Written::Text(text) => text.parse(),
        }
    }
}

impl Serialize for Published {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if self.on_host == self.in_box { Written::Port(self.in_box.into()) } else { Written::Text(self.to_string()) }
            .serialize(out)
    }
}

impl fmt::Display for Published {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.on_host == self.in_box { self.in_box.fmt(out) } else { write!(out, "{}:{}", self.on_host, self.in_box) }
    }
}
