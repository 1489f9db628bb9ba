//! Reads the stories in a `prd.json`, as snarktank/ralph and ralph-tui write it.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Checkbox, MAX_TASKS, Problem, Task, title_of};

#[derive(Deserialize)]
struct Document<'a> {
    #[serde(rename = "userStories", default, borrow)]
    stories: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a story, like {\"id\": \"US-1\", \"title\": \"...\"}")]
struct Story<'a> {
    id: Value,
    #[serde(default)]
    title: Value,
    #[serde(default)]
    priority: Value,
    depends_on: Option<Vec<Value>>,
    /// This keeps `null` apart from a missing key, and shows where the value is.
    #[serde(default, borrow, deserialize_with = "raw")]
    passes: Option<&'a RawValue>,
}

fn raw<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

/// The JSON begins at the byte `start` of `text`.
pub fn tasks(text: &str, start: usize) -> Result<Vec<Task>, Problem> {
    let document: Document<'_> = serde_json::from_str(&text[start..]).map_err(|it| Problem::Json(it.to_string()))?;
    if document.stories.len() > MAX_TASKS {
        return Err(Problem::TooManyTasks(MAX_TASKS));
    }
    let offset = |part: &RawValue| part.get().as_ptr().addr() - text.as_ptr().addr();
    let name = |value: &Value| title_of(&value.as_str().map_or_else(|| value.to_string(), String::from));
    let task = |(position, whole): (usize, &RawValue)| {
        let invalid = |cause: &str| Problem::Json(format!("story {}: {cause}", position + 1));
        // serde would take a list for a story too, and the position in its message counts from the story's start.
        let object =
            Some(whole.get()).filter(|text| text.starts_with('{')).ok_or_else(|| invalid("it is no object"))?;
        let story: Story<'_> = serde_json::from_str(object)
            .map_err(|cause| invalid(cause.to_string().split(" at line ").next().unwrap_or_default()))?;
        let checkbox = match story.passes {
            Some(passes) if !["true", "false", "null"].contains(&passes.get()) => {
                return Err(invalid("`passes` must be true or false"));
            }
            Some(passes) => Checkbox {
                is_ticked: passes.get() == "true",
                tick: (offset(passes)..offset(passes) + passes.get().len(), "true"),
            },
            None => Checkbox { is_ticked: false, tick: (offset(whole) + 1..offset(whole) + 1, "\"passes\": true, ") },
        };
        Ok(Task {
            key: name(&story.id),
            id: name(&story.id),
            title: name(if story.title.is_null() { &story.id } else { &story.title }),
            text: whole.get().into(),
            checkboxes: vec![checkbox],
            stage: 0,
            depends_on: story.depends_on.iter().flatten().map(name).collect(),
            priority: story.priority.as_f64(),
        })
    };
    document.stories.into_iter().enumerate().map(task).collect()
}

#[cfg(test)]
mod tests {
    use super::super::Plan;

    #[test]
    fn open_stories_are_named_by_priority() {
        let text = r#"{"project": "p", "userStories": [{"id": "A", "title": "Last", "passes": false},
            {"id": "B", "title": "Done", "priority": 1, "passes": true}, {"id": 3, "title": "First", "priority": 2}]}"#;
        assert_eq!(Plan::parse(text.into()).unwrap().open_titles(), ["3: First", "A: Last"]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (stories, cause) in [
            (r#"{"id": 1},"#, "trailing comma at line 1"),
            (r#"{"id": 1}, {"title": "a"}"#, "story 2: missing field `id`"),
            (r#"{"id": 1, "passes": "yes"}"#, "story 1: `passes` must be true or false"),
            (r#"{"id": 1, "dependsOn": "A"}"#, "story 1: invalid type"),
            ("[1]", "story 1: it is no object"),
        ] {
            let problem = Plan::parse(format!(r#"{{"userStories": [{stories}]}}"#).into()).err().unwrap().to_string();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
