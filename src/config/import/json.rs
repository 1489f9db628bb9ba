//! Reads a JSON settings file, with errors that name the line and the key.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::config::{Error, read_text, shorten};

pub struct JsonFile {
    pub path: PathBuf,
    text: String,
    root: Value,
}

/// A value in the file, with the path of keys that leads to it.
#[derive(Clone)]
pub struct Node<'a> {
    file: &'a JsonFile,
    /// The path of keys, such as `network.allowedDomains[2]`.
    pub key: String,
    pub value: &'a Value,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(path, read_text(path)?)
    }

    /// `path` is only for messages.
    pub fn parse(path: &Path, text: String) -> Result<Self, Error> {
        match KeyFinder::run(&text, None).and_then(|()| serde_json::from_str(&text)) {
            Ok(root) => Ok(Self { path: path.to_owned(), text, root }),
            Err(cause) => {
                let message = cause.to_string();
                let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
                let problem = format!("{problem}; correct the JSON, which takes no comments");
                Err(Error::InvalidAtLine { path: path.to_owned(), line: cause.line(), problem })
            }
        }
    }

    pub fn root(&self) -> Node<'_> {
        Node { file: self, key: String::new(), value: &self.root }
    }
}

impl<'a> Node<'a> {
    pub fn error(&self, problem: impl Display) -> Error {
        let line = KeyFinder::run(&self.file.text, Some(&self.key)).err().map_or(1, |found| found.line().max(1));
        let subject = if self.key.is_empty() { "the file".into() } else { format!("`{}`", shorten(&self.key)) };
        Error::InvalidAtLine { path: self.file.path.clone(), line, problem: format!("{subject} {problem}") }
    }

    pub fn get(&self, name: &str) -> Option<Self> {
        Some(Self { file: self.file, key: join(&self.key, name), value: self.value.get(name)? })
    }

    pub fn require(&self, name: &str) -> Result<Self, Error> {
        self.members()?;
        self.get(name).ok_or_else(|| self.error(format!("lacks `{name}`; add it")))
    }

    pub fn members(&self) -> Result<Vec<(&'a str, Self)>, Error> {
        let object = self.value.as_object().ok_or_else(|| self.error("must be an object, like {}"))?;
        Ok(object.keys().filter_map(|name| Some((name.as_str(), self.get(name)?))).collect())
    }

    pub fn items(&self) -> Result<Vec<Self>, Error> {
        let list = self.value.as_array().ok_or_else(|| self.error("must be a list, like [\"a\"]"))?;
        let item = |(index, value)| Self { file: self.file, key: format!("{}[{index}]", self.key), value };
        Ok(list.iter().enumerate().map(item).collect())
    }

    pub fn text(&self) -> Result<&'a str, Error> {
        let text = self.value.as_str().filter(|text| !text.trim().is_empty() && !text.contains('\0'));
        text.ok_or_else(|| self.error("must be some text in quotes"))
    }

    pub fn flag(&self) -> Result<bool, Error> {
        self.value.as_bool().ok_or_else(|| self.error("must be true or false, without quotes"))
    }
}

fn join(above: &str, name: &str) -> String {
    if above.is_empty() { name.into() } else { format!("{above}.{name}") }
}

/// Walks the JSON text and fails at the `wanted` key, because serde_json gives a line number only with an error. It
/// also fails at a repeated key, whose first value, perhaps a list of denials, would otherwise be lost.
struct KeyFinder<'a> {
    key: String,
    wanted: Option<&'a str>,
}

impl<'a> KeyFinder<'a> {
    fn run(text: &str, wanted: Option<&'a str>) -> serde_json::Result<()> {
        Self { key: String::new(), wanted }.deserialize(&mut serde_json::Deserializer::from_str(text))
    }

    fn check<E: de::Error>(&self) -> Result<(), E> {
        if self.wanted == Some(&self.key) { Err(E::custom("found")) } else { Ok(()) }
    }
}

impl<'de> DeserializeSeed<'de> for KeyFinder<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E: de::Error>(self $(, _: $kind)?) -> Result<(), E> {
            self.check()
        })*
    };
}

impl<'de> Visitor<'de> for KeyFinder<'_> {
    type Value = ();

    scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.check()?;
        let mut index = 0;
        while list.next_element_seed(Self { key: format!("{}[{index}]", self.key), ..self })?.is_some() {
            index += 1;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        self.check()?;
        let mut seen = BTreeSet::new();
        while let Some(name) = object.next_key::<String>()? {
            let member = Self { key: join(&self.key, &name), ..self };
            member.check()?;
            if !seen.insert(name) {
                return Err(de::Error::custom(format!("`{}` is there twice", member.key)));
            }
            object.next_value_seed(member)?;
        }
        Ok(())
    }
}
