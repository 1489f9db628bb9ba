//! Keeps the `includeIf "gitdir:..."` conditions of the user's git configuration true in a box without mounts. There
//! `~` means the private home, and a copy is not at the project's path, so git would pick the wrong identity.

use std::path::Path;

use globset::GlobBuilder;
use project::git::Config;

use super::builder::PolicyBuilder;

/// Rewrites the conditions in the box's copies of the global configuration.
pub fn rewrite(builder: &mut PolicyBuilder<'_>) {
    let host_env = builder.host_env;
    let git_dir = builder.repository.as_ref().map_or_else(|| builder.root.join(".git"), |it| it.git_dir.clone());
    let configs =
        builder.private.iter_mut().filter(|it| it.stored.parent() == builder.project.git_config("any").parent());
    for (_, content) in configs.flat_map(|private| &mut private.seeds) {
        let (Some(config), Ok(text)) = (Config::parse(content), str::from_utf8(content)) else { continue };
        let mut text = text.to_owned();
        let conditions =
            config.entries.iter().filter_map(|(key, _)| key.strip_prefix("includeif.")?.strip_suffix(".path"));
        for (keyword, written) in conditions.filter_map(|it| it.split_once(':')).filter(|it| it.0.starts_with("gitdir"))
        {
            let pattern =
                written.strip_prefix("~/").map_or(written.into(), |rest| in_folder(&host_env.real_home, rest));
            let pattern = match &host_env.copy {
                Some(copy) if matches(&pattern, keyword == "gitdir/i", &git_dir) => in_folder(&copy.files(), ""),
                _ => pattern,
            };
            text = text.replace(&quoted(keyword, written), &quoted(keyword, &pattern));
        }
        *content = text.into();
    }
}

/// Returns a pattern that starts with `folder`, whatever characters that has.
fn in_folder(folder: &Path, pattern: &str) -> String {
    let folder =
        folder.to_string_lossy().replace('\\', r"\\").replace('*', r"\*").replace('?', r"\?").replace('[', r"\[");
    format!("{folder}/{pattern}")
}

/// Git lets a relative pattern start anywhere, and one that ends with a slash match everything beneath.
fn matches(pattern: &str, ignores_case: bool, git_dir: &Path) -> bool {
    let (start, end) =
        (if pattern.starts_with('/') { "" } else { "**/" }, if pattern.ends_with('/') { "**" } else { "" });
    let glob = format!("{start}{pattern}{end}").replace('{', r"\{").replace('}', r"\}");
    let glob = GlobBuilder::new(&glob).literal_separator(true).case_insensitive(ignores_case).build();
    glob.is_ok_and(|glob| glob.compile_matcher().is_match(git_dir))
}

fn quoted(keyword: &str, pattern: &str) -> String {
    format!("\"{keyword}:{}\"", pattern.replace('\\', r"\\").replace('"', "\\\""))
}
