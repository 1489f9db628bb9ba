//! Reads the user's settings for an agent, on their way into the box. No token in them gets there unless the user says so.

use std::path::Path;

use policy::{Credential, Network};
use serde_json::Value;
use toml_edit::visit_mut::{self, VisitMut};
use toml_edit::{DocumentMut, Formatted, Item, KeyMut};

use super::settings_tokens;
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::credentials::is_passed;

/// A text in a settings file.
#[derive(Clone, Default)]
pub struct Entry {
    /// The keys that lead to it.
    pub keys: Vec<String>,
    /// The text before it in its list, such as the flag that it is the value of.
    pub previous: String,
    pub text: String,
}

/// Calls `change` with each text of a file. The parsers' limits on nesting bound the recursion.
struct Walk<F> {
    entry: Entry,
    change: F,
    has_changed: bool,
}

impl<F: FnMut(&Entry) -> Option<String>> Walk<F> {
    fn text(&mut self, text: &str) -> Option<String> {
        self.entry.previous = std::mem::replace(&mut self.entry.text, text.into());
        (self.change)(&self.entry).inspect(|_| self.has_changed = true)
    }

    fn beneath(&mut self, key: &str, walk: impl FnOnce(&mut Self)) {
        self.entry.keys.push(key.into());
        self.entry.text.clear();
        walk(self);
        self.entry.keys.pop();
    }

    fn json(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => self.text(text).into_iter().for_each(|new| *text = new),
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(table) => table.iter_mut().for_each(|(key, it)| self.beneath(key, |walk| walk.json(it))),
            _ => {}
        }
    }
}

impl<F: FnMut(&Entry) -> Option<String>> VisitMut for Walk<F> {
    fn visit_table_like_kv_mut(&mut self, key: KeyMut<'_>, item: &mut Item) {
        self.beneath(key.get(), |walk| visit_mut::visit_item_mut(walk, item));
    }

    fn visit_string_mut(&mut self, text: &mut Formatted<String>) {
        if let Some(new) = self.text(text.value()) {
            let decor = text.decor().clone();
            *text = Formatted::new(new);
            *text.decor_mut() = decor;
        }
    }
}

/// Returns the file with the texts that `change` gives, or `None` if it gives none. A file that is neither JSON nor TOML
/// counts as one text.
fn rewrite(name: &Path, content: &[u8], change: impl FnMut(&Entry) -> Option<String>) -> Option<String> {
    let mut walk = Walk { entry: Entry::default(), change, has_changed: false };
    let text = String::from_utf8_lossy(content);
    let text = text.trim_start_matches('\u{feff}');
    let toml = name.extension().filter(|it| *it == "toml").and_then(|_| text.parse::<DocumentMut>().ok());
    let new = match (toml, serde_json::from_str::<Value>(text)) {
        (Some(mut document), _) => {
            walk.visit_document_mut(&mut document);
            let mut with_comment = |line: &str| {
                let (code, comment) =
                    line.split_at(line.find("# ").or(line.starts_with('#').then_some(0)).unwrap_or(line.len()));
                code.to_owned() + walk.text(comment).as_deref().unwrap_or(comment)
            };
            document.to_string().split_inclusive('\n').map(&mut with_comment).collect()
        }
        (_, Ok(mut value)) => {
            walk.json(&mut value);
            format!("{value:#}")
        }
        _ => walk.text(text)?,
    };
    walk.has_changed.then_some(new)
}

pub fn entries(name: &Path, content: &[u8]) -> Vec<Entry> {
    let mut found = Vec::new();
    rewrite(name, content, |entry| {
        found.push(entry.clone());
        None
    });
    found
}

/// Lets the policy use the variables that the agent sets for itself, and the tokens for which the user has declared a
/// secret with no other source.
pub fn add_variables(builder: &mut PolicyBuilder<'_>, entries: &[Entry], env_key: Option<&String>) {
    let is_declared =
        |name: &String| {
            builder.config.layers.iter().any(|(origin, layer)| {
                origin.is_user() && layer.secrets.get(name).is_some_and(|it| it.command.is_empty())
            }) && builder.host_env.variable(name).is_none()
        };
    let tokens: Vec<_> = entries.iter().flat_map(settings_tokens::find).filter(|(name, _)| is_declared(name)).collect();
    let own = entries.iter().filter_map(|entry| match &entry.keys[..] {
        [table, name] if Some(table) == env_key => Some((name.clone(), entry.text.clone())),
        _ => None,
    });
    builder.from_settings.extend(tokens.into_iter().chain(own));
}

/// Gives each token in the box's copies of the settings its stand-in, or else empties it and names it.
pub fn remove_tokens(builder: &mut PolicyBuilder<'_>, network: &Network) {
    let (config, agents) = (builder.config, builder.project.folder().join("agents"));
    let notices = &mut builder.agent.one_time_notices;
    let private = builder.private.iter_mut().filter(|private| private.stored.starts_with(&agents));
    for (file, content) in private.flat_map(|private| &mut private.seeds) {
        let change = |entry: &Entry| {
            let mut text = entry.text.clone();
            for (name, token) in settings_tokens::find(entry) {
                let is_its = |secret: &&Credential| secret.value.as_ref().is_some_and(|value| value.reveal() == token);
                if let Some(secret) = network.credentials.iter().find(is_its) {
                    text = text.replace(&token, &secret.stand_in);
                } else if !is_passed(config, &name)
                    && !network.credentials.iter().any(|it| token.contains(&it.stand_in))
                {
                    text = text.replace(&token, "");
                    let file = file.display();
                    notices.push(match name.is_empty() {
                        true => format!(
                            "left a token out of the box's {file}; it is in a comment, or the file's syntax is faulty"
                        ),
                        false => format!(
                            "left {name} out of the box's {file}; for a stand-in: --secret {name}=HOST; for the real \
                             value: --env {name}"
                        ),
                    });
                }
            }
            (text != entry.text).then_some(text)
        };
        rewrite(file, content, change).into_iter().for_each(|new| *content = new.into());
    }
}
