//! Tests with random inputs. They are seeded, so a failure names a case that can be run again.

use std::os::unix::ffi::OsStringExt;

use super::*;

/// The SplitMix64 generator.
pub struct Random(pub u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) as usize % limit
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }

    /// Returns a file name full of characters that are special to Scheme, a regex or a terminal.
    pub fn name(&mut self) -> OsString {
        let pieces = ["\"", "\\", "\n", "\r", ";", "\"))(allow default)", "#\"", ".*", "|", "[^", "$", "é", "\u{2028}"];
        let mut name = b"n".to_vec();
        for _ in 0..=self.below(6) {
            match self.below(3) {
                0 => name.extend(Some(self.below(256) as u8).filter(|byte| !b"\0/".contains(byte))),
                _ => name.extend(self.pick(&pieces).bytes()),
            }
        }
        OsString::from_vec(name)
    }
}

/// Returns a profile with `name` in every place that takes a path.
pub fn profile_with(name: &OsString) -> Profile {
    let under = |folder: &str| Path::new(folder).join(name);
    let mut policy = granting(&[("/p", Tier::ReadWrite)]);
    for (folder, tier) in
        [("/p/a", Tier::Denied), ("/p/b", Tier::ReadOnly), ("/q", Tier::Auth), ("/r", Tier::ReadWrite)]
    {
        Arc::make_mut(&mut policy.files).add(under(folder).join(name), tier, Origin::FLAG);
    }
    Arc::make_mut(&mut policy.files).links.insert(under("/links"), name.into());
    Arc::make_mut(&mut policy.guards).paths.insert(under("/p/c"), Guarded::File);
    Arc::make_mut(&mut policy.guards).names.push(name.into());
    policy.private.push(Private {
        stored: under("/home"),
        replaces: None,
        variable: Some("HOME".into()),
        seeds: Vec::new(),
    });
    let (temp, generated, tty) = (under("/temp"), under("/generated"), under("/dev"));
    generate(&Inputs { temp: &temp, generated: &generated, tty: Some(&tty), ..inputs(&policy) }).unwrap()
}

#[test]
fn no_path_changes_the_profiles_structure() {
    let plain = profile_with(&"plain".into());
    for seed in 0..1000 {
        let name = Random(seed).name();
        let profile = profile_with(&name);
        assert_eq!(profile.text, plain.text, "seed {seed}");

        let printed = profile.to_string();
        let comments: Vec<&str> = printed.strip_suffix(&plain.text).unwrap().trim_end().split('\n').collect();
        assert_eq!(comments.len(), plain.parameters.len(), "seed {seed}");
        assert!(comments.iter().all(|line| line.starts_with("; ") && !line.contains(char::is_control)), "seed {seed}");

        // The name's pattern matches its other case, and no longer name.
        let (model, name) = (Model::new(&profile), name.to_string_lossy());
        let variant = format!("/p/C/{}", name.to_ascii_uppercase());
        check(&model, "file-write-data", &[&format!("{variant}x"), "/p/c/n0x"], &[&variant]);
    }
}

#[test]
fn the_deepest_rule_wins_as_it_does_in_the_policy() {
    // One name starts with another, and `-` sorts before `/`.
    let mut paths = vec![PathBuf::from("/")];
    for parent in 0..13 {
        paths.extend(["a", "a-b", "Z"].map(|name| paths[parent].join(name)));
    }
    let tiers = [Tier::ReadWrite, Tier::ReadWrite, Tier::ReadOnly, Tier::Auth, Tier::Denied];
    for seed in 0..100 {
        let (mut random, mut policy) = (Random(seed), Policy::default());
        for _ in 0..=random.below(16) {
            let tier = random.pick(&tiers);
            let origin =
                if tier == Tier::Denied { random.pick(&[Origin::FLAG, Origin::Private]) } else { Origin::FLAG };
            Arc::make_mut(&mut policy.files).add(paths[random.below(paths.len())].clone(), tier, origin);
        }
        let (model, files) = (model(&policy), &policy.files);
        for path in &paths[1..] {
            let (readable, writable) = (files.readable(path), files.writable(path));
            let holds_tighter = files.rules_from(path).any(|(_, rule)| rule.tier != Tier::ReadWrite);
            let holds_hidden = files.rules_from(path).any(|(_, rule)| rule.tier == Tier::Denied);
            let movable = writable && !holds_tighter && files.writable(path.parent().unwrap());
            for volume in ["", path_table::DATA_VOLUME] {
                let subject = format!("{volume}{}", path.display());
                let allows = |operation| model.allows(operation, &subject);
                let actual = ["file-read-data", "process-exec", "file-write-data", "file-write-unlink"].map(allows);
                assert_eq!(actual, [readable, readable, writable, movable], "seed {seed}: {subject}");
                assert!(movable || !allows("file-link"), "seed {seed}: {subject}");
                assert!(readable && !holds_hidden || !allows("file-clone"), "seed {seed}: {subject}");
            }
        }
    }
}
