//! Decides which HTTP requests may leave the box, by their method and path.

use std::fmt;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use serde::{Deserialize, Serialize, Serializer};

use super::{HostPattern, Target};

/// The ASCII characters that are percent-encoded in a request's path. Bytes above 127 always are.
const ALWAYS_ENCODED: &AsciiSet = &CONTROLS.add(b' ');

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RequestRule {
    pub host: HostPattern,
    /// `None` allows any method, and in `paths` it allows any path.
    methods: Option<Vec<String>>,
    paths: Option<Vec<PathPattern>>,
}

impl RequestRule {
    /// Whether the rule applies to `target`. As with a block rule, one without a port applies to every port.
    pub fn governs(&self, target: &Target) -> bool {
        self.host.closes(&target.host, Some(target.port))
    }

    pub fn accepts(&self, method: &str, path: &UrlPath) -> bool {
        // Servers differ on whether `%2F` is a slash and `;` ends a segment, so every interpretation must match.
        let cut: Vec<&str> = path.decoded.split('/').flat_map(|part| part.split(';').next()).collect();
        let interpretations = [&path.sent, &path.decoded, &cut.join("/")];
        let matches =
            |pattern: &PathPattern| interpretations.iter().all(|interpretation| pattern.globs.is_match(interpretation));
        self.methods
            .as_ref()
            .is_none_or(|methods| methods.iter().any(|listed| listed == "*" || listed.to_uppercase() == method))
            && self.paths.as_ref().is_none_or(|paths| paths.iter().any(matches))
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods = self.methods.as_ref().map_or("*".into(), |methods| methods.join(","));
        let paths =
            self.paths.as_ref().map(|paths| paths.iter().map(|path| path.text.as_str()).collect::<Vec<_>>().join(" "));
        write!(out, "{} {methods} {}", self.host, paths.unwrap_or("/**".into()))
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct PathPattern {
    text: String,
    globs: GlobSet,
}

impl Serialize for PathPattern {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&self.text)
    }
}

impl TryFrom<String> for PathPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.starts_with('/') || text.contains(['?', '#']) {
            return Err("a path starts with / and has no query; write it like /repos/me/app/**".into());
        }
        let encoded = utf8_percent_encode(&text, ALWAYS_ENCODED).to_string();
        let sent = UrlPath::new(&encoded).ok_or("a server could read that path in two ways; write it plainly")?;
        let mut globs = GlobSetBuilder::new();
        // `/a/**` covers `/a` too.
        for glob in
            [&sent.sent, &sent.decoded].into_iter().flat_map(|glob| [glob, glob.strip_suffix("/**").unwrap_or(glob)])
        {
            globs
                .add(GlobBuilder::new(glob).literal_separator(true).build().map_err(|cause| cause.kind().to_string())?);
        }
        Ok(Self { globs: globs.build().map_err(|cause| cause.kind().to_string())?, text })
    }
}

/// A request's normalized path. The proxy sends the same form that it has checked.
pub struct UrlPath {
    pub sent: String,
    /// The path as a server that decodes every escape would read it.
    pub decoded: String,
}

impl UrlPath {
    /// Normalizes `path`. Returns `None` if some server could resolve it to a different location.
    pub fn new(path: &str) -> Option<Self> {
        let plain = decode_unreserved(path.strip_prefix('/')?)?;
        let mut parts: Vec<&str> = Vec::new();
        for part in plain.split('/') {
            match part {
                "" | "." => {}
                ".." => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        parts.extend(plain.rsplit('/').next().filter(|last| ["", ".", ".."].contains(last)).map(|_| ""));
        let sent = format!("/{}", parts.join("/"));
        let decode = |text: String| Some(percent_decode(text.as_bytes()).decode_utf8().ok()?.replace('\\', "/"));
        let decoded = decode(sent.clone())?;
        // Some servers decode twice, end a segment at `;`, or trim white space from it.
        let has_parent_segment = |text: &str| {
            text.split('/').any(|part| part.split([';', '?', '#']).next().is_some_and(|name| name.trim() == ".."))
        };
        let twice = decode(decoded.clone())?;
        (!has_parent_segment(&twice) && !twice.contains(char::is_control)).then_some(Self { sent, decoded })
    }
}

/// Decodes the characters that never need encoding, and writes the other escapes in upper case.
fn decode_unreserved(path: &str) -> Option<String> {
    let mut pieces = path.split('%');
    let mut plain = pieces.next()?.to_owned();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2).filter(|(digits, _)| !digits.starts_with('+'))?;
        match u8::from_str_radix(digits, 16).ok()? {
            byte if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => plain.push(byte.into()),
            byte => plain.push_str(&format!("%{byte:02X}")),
        }
        plain.push_str(rest);
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_matched_as_the_server_will_read_it() {
        let text = "host = 'a.test'\nmethods = ['get']\npaths = ['/repos/me/app/**', '/users/*/keys', '/@me%2fpkg', '/f/*.txt', '/é b']";
        let rule: RequestRule = toml::from_str(text).unwrap();
        let accepts = |method: &str, path: &str| UrlPath::new(path).is_some_and(|path| rule.accepts(method, &path));
        for path in
            ["/repos/me/app", "/repos/me/app/", "//repos/./me/%61pp/x/../y", "/repos/me/app/a%2fb", "/@me%2Fpkg"]
        {
            assert!(accepts("GET", path) && !accepts("POST", path), "{path}");
        }
        for tail in [
            "le",
            "/../other",
            "/%2e%2E/other",
            "/..%2fother",
            "/..;/other",
            "/%252e%252e/other",
            "/..\\other",
            "/%00",
            "/%",
            "/%c0%ae",
        ] {
            assert!(!accepts("GET", &format!("/repos/me/app{tail}")), "{tail}");
        }
        assert!(accepts("GET", "/users/me/keys") && !accepts("GET", "/users/me%2Fx/keys") && !accepts("GET", "*"));
        assert!(accepts("GET", "/f/a.txt") && !accepts("GET", "/f/a.key;.txt") && accepts("GET", "/%C3%A9%20b"));
        assert_eq!(UrlPath::new("/a/b/../%7e%2f/.").unwrap().sent, "/a/~%2F/");
    }
}
