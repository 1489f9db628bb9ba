//! The AppArmor profile that lets this binary use namespaces on Ubuntu.

use std::path::Path;

const APPARMOR_PROFILE: &str = include_str!("../../../packaging/apparmor.in");

/// Returns the profile for the binary at this path, or `None` if the path can't be written in a profile.
pub fn apparmor_profile(name: &str, binary: &Path) -> Option<String> {
    let path = binary.to_str().filter(|path| !path.contains(char::is_control))?;
    let escape = |letter| ['\\'].into_iter().filter(move |_| r#"\"*?[]{}^@"#.contains(letter)).chain([letter]);
    Some(
        APPARMOR_PROFILE
            .replace("@NAME@", name)
            .replace("@BINARY@", &path.chars().flat_map(escape).collect::<String>()),
    )
}

/// Names a profile after its binary's path, as is usual, so that each installation has its own.
pub fn profile_name(binary: &Path) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() || ".-".contains(letter) { letter } else { '_' };
    binary.to_string_lossy().replace('/', ".").trim_start_matches('.').chars().map(plain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_names_the_binary_and_nothing_more() {
        let profile = apparmor_profile("ralph-box", r#"/a b/*/"x"/{y}"#.as_ref()).unwrap();
        assert!(profile.contains(r#"profile ralph-box "/a b/\*/\"x\"/\{y\}" flags"#), "{profile}");
        assert_eq!(apparmor_profile("ralph-box", "/a\nb".as_ref()), None);
    }
}
