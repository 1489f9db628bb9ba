//! Decides which checkpoints expire, and frees their room.

use std::time::{Duration, SystemTime};

use project::checkpoint::{self, Task};
use sys::disk;

use super::{Error, Helper};

/// This many of the newest checkpoints stay, however old they are.
const ALWAYS_KEPT: usize = 10;
/// Of the others, one expires when it is older than this, or when [`MOST_KEPT`] newer ones exist.
const MAX_AGE: Duration = Duration::from_hours(14 * 24);
const MOST_KEPT: usize = 200;
/// The store is packed at least once in this many checkpoints.
pub(super) const CHECKPOINTS_PER_PACK: u32 = 50;

fn is_due(newer: usize, age: Duration) -> bool {
    newer >= ALWAYS_KEPT && (newer >= MOST_KEPT || age > MAX_AGE)
}

/// Takes the expired checkpoints off the list, and returns how many there were. The store must be locked.
pub(super) fn expire(store: &super::Store) -> Result<usize, Error> {
    let (ids, mut count) = (store.ids(), 0);
    // A record that can't be read is left for the user to look at.
    for (newer, record) in (0..ids.len()).rev().zip(&ids).filter_map(|(newer, id)| Some((newer, store.read(*id).ok()?)))
    {
        let age =
            humantime::parse_rfc3339(&record.time).ok().and_then(|time| SystemTime::now().duration_since(time).ok());
        match (record.expires, is_due(newer, age.unwrap_or_default())) {
            (false, _) => {}
            (true, true) => store.unlist(record.id).map(|()| count += 1)?,
            // The others are newer still.
            (true, false) => break,
        }
    }
    Ok(count)
}

/// Frees the objects that no listed checkpoint needs. The store must be locked.
pub(super) fn pack(helper: Helper<'_>) -> Result<(), Error> {
    let store = &super::Store::alone(helper.store.project.clone());
    Helper { store, rules: &[], ..helper }.run(&Task::Pack { keep: store.list_ids()? })
}

/// Does all that `ralph-box clean` does to one store, and returns how many checkpoints have expired.
pub fn clean(helper: Helper<'_>) -> Result<usize, Error> {
    let store = helper.store;
    if !disk::is_folder(&store.folder) {
        return Ok(0);
    }
    let _lock = store.lock()?;
    checkpoint::remove_temporary_objects(&store.folder);
    let expired = expire(store)?;
    if disk::list(&store.folder.join("refs/checkpoints")).is_ok_and(|refs| refs.len() > store.ids().len()) {
        pack(helper)?;
    }
    Ok(expired)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_stay_and_the_others_go_by_age_or_number() {
        let days = |count: u64| Duration::from_hours(count * 24);
        let cases = [(9, 999, false), (10, 13, false), (10, 15, true), (199, 0, false), (200, 0, true)];
        for (newer, age, expected) in cases {
            assert_eq!(is_due(newer, days(age)), expected, "{newer} {age}");
        }
    }
}
