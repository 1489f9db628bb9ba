//! The fuzz target for hosts and the paths of URLs.

use super::{Host, HostPattern, Target, UrlPath};

pub fn hosts(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Ok(host) = text.parse::<Host>() {
        let shown = host.to_string();
        assert!(shown.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9') || b"-_.:[]".contains(&byte)));
        assert_eq!(shown.parse(), Ok(host));
    }
    if let Ok(target) = Target::parse(text, Some(443)) {
        assert!(target.rule().parse::<HostPattern>().unwrap().opens(&target), "the suggested rule opens it");
        assert_eq!(Target::parse(&target.to_string(), None), Ok(target));
    }
    if let Ok(pattern) = text.parse::<HostPattern>() {
        assert!(pattern.covers(&pattern));
        assert_eq!(pattern.to_string().parse(), Ok(pattern));
    }
    if let Some(path) = UrlPath::new(text) {
        assert!(path.sent.starts_with('/') && !path.sent.contains("//"));
        assert!(!path.decoded.split('/').any(|part| part == "..") && !path.decoded.contains(char::is_control));
        assert_eq!(UrlPath::new(&path.sent).map(|again| again.sent), Some(path.sent));
    }
}
