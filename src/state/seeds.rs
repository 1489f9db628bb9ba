//! Copies the host's files that a box starts with, and keeps what the box has changed in them as far as possible.

use std::path::Path;

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use sys::disk;

use super::registries::make_parents;
use super::{Error, failed, make_folder};

/// The box can write its file, which takes many times its size once it is parsed. A larger one is replaced.
const MAX_BYTES: u64 = 16 << 20;

/// Copies a seed into `folder`, unless the same content was copied before. A JSON file gets only the keys that have
/// changed on the host. Any other is replaced.
pub fn copy(folder: &Path, name: &Path, content: &[u8]) -> Result<(), Error> {
    // The last content is kept beside the folder, where the box can't reach it. The first release kept its digest.
    let (file, record) = (folder.join(name), folder.with_extension("seeds").join(name));
    let last = disk::read(&record, MAX_BYTES).unwrap_or_default();
    if (last == content || last == Sha256::digest(content).as_slice()) && disk::kind(&file).is_some() {
        return Ok(());
    }
    let parse = |bytes: &[u8]| serde_json::from_slice::<Map<String, Value>>(bytes).ok();
    // If the box has not changed the first release's copy, nothing of that stays, not even a token.
    let own = disk::read(&file, MAX_BYTES).ok().filter(|own| last != Sha256::digest(own).as_slice());
    let merged = parse(content).zip(own.and_then(|own| parse(&own))).and_then(|(new, mut own)| {
        merge(&parse(&last).unwrap_or_default(), &new, &mut own);
        serde_json::to_vec(&own).ok()
    });
    // Ignore a failure to copy. A box may have put a folder in the file's place, which harms only its own work.
    if make_parents(folder, name).and_then(|()| disk::replace(&file, merged.as_deref().unwrap_or(content))).is_err() {
        return Ok(());
    }
    make_folder(record.parent().unwrap_or(folder))?;
    disk::replace(&record, content).map_err(failed(&record))
}

/// Removes the copy of a seed. A file that the box has made by itself stays.
pub fn withdraw(folder: &Path, name: &Path) {
    let _ = disk::remove(&folder.with_extension("seeds").join(name)).and_then(|()| disk::remove(&folder.join(name)));
}

/// Makes in `own` the changes from `old` to `new`. The parser's limit on nesting bounds the recursion.
fn merge(old: &Map<String, Value>, new: &Map<String, Value>, own: &mut Map<String, Value>) {
    own.retain(|key, _| new.contains_key(key) || !old.contains_key(key));
    for (key, value) in new.iter().filter(|(key, value)| old.get(*key) != Some(value)) {
        match (value, own.get_mut(key)) {
            (Value::Object(new), Some(Value::Object(own))) => {
                merge(old.get(key).and_then(Value::as_object).unwrap_or(&Map::new()), new, own);
            }
            _ => drop(own.insert(key.clone(), value.clone())),
        }
    }
}
