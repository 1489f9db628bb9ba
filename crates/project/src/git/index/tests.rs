use std::process::Command;

use gix_hash::Kind;

use super::*;

const GITLINK: u32 = 0o160000;
const FILE: u32 = 0o100644;

/// Returns the script's output.
fn sh(folder: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", folder);
    let output = shell.args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn repository(folder: &Path, format: &str) -> Repository {
    sh(folder, &format!("git init -q --object-format={format}"));
    sh(folder, "mkdir -p a/b c d; echo text >a/b/go.mod; touch c/x.csproj d/x; git add .");
    Repository::at(&folder.canonicalize().unwrap()).unwrap()
}

/// An entry as far as its path.
fn entry_header(mode: u32, path_length: usize) -> Vec<u8> {
    [&[0; 24][..], &mode.to_be_bytes(), &[0; 12], &[1; 20], &(path_length.min(0xfff) as u16).to_be_bytes()].concat()
}

fn entry(mode: u32, path: &str) -> Vec<u8> {
    let mut entry = [entry_header(mode, path.len()), path.into()].concat();
    entry.resize((entry.len() + 1).next_multiple_of(8), 0);
    entry
}

fn extension(signature: &str, data: &[u8]) -> Vec<u8> {
    [signature.as_bytes(), &(data.len() as u32).to_be_bytes(), data].concat()
}

fn index(version: u8, entries: &[Vec<u8>], extensions: &[u8]) -> Vec<u8> {
    let count = (entries.len() as u32).to_be_bytes();
    [&b"DIRC\0\0\0"[..], &[version], &count, &entries.concat(), extensions, &[0; 20]].concat()
}

/// The submodules that this index lists, in a worktree that has the folder `a`.
fn submodules(index: &[u8]) -> Option<Vec<PathBuf>> {
    let temp = tempfile::tempdir().unwrap();
    std::fs::create_dir(temp.path().join("a")).unwrap();
    submodules_in(&IndexFile::decode(index, Kind::Sha1)?, &temp.path().canonicalize().unwrap())
}

#[test]
fn content_is_compared_with_the_index_in_both_hash_formats() {
    for format in ["sha1", "sha256"] {
        let temp = tempfile::tempdir().unwrap();
        let (root, mut indexes) = (repository(temp.path(), format).root, Indexes::default());
        assert!(indexes.holds(&root.join("a/b/go.mod"), b"text\n"));
        assert!(!indexes.holds(&root.join("a/b/go.mod"), b"text"));
        assert_eq!(indexes.blob_id(&root.join("untracked")), None);
    }
}

#[test]
fn an_index_cache_answers_only_for_the_manifests_that_it_was_asked_about() {
    let temp = tempfile::tempdir().unwrap();
    let (repository, mut indexes) = (repository(temp.path(), "sha1"), Indexes::default());
    let released = r#"{"stamp": "1", "submodules": [], "files": {}, "folders": {}}"#;
    let index = Index { cache: serde_json::from_str(released).unwrap(), file: OnceCell::new() };
    indexes.by_root.insert(repository.root.clone(), index);
    assert_eq!(indexes.manifest_folders(&repository, &["go.mod".into()]), [Path::new("a/b")]);
    assert_eq!(indexes.manifest_folders(&repository, &["*.csproj".into()]), [Path::new("c")]);
}

#[test]
fn every_form_of_index_is_read_as_git_lists_it() {
    for format in ["sha1", "sha256"] {
        let temp = tempfile::tempdir().unwrap();
        let repository = repository(temp.path(), format);
        for step in [
            "git write-tree; git update-index --untracked-cache; git status",
            "git update-index --add --cacheinfo 160000,$id,d/sub --cacheinfo 100644,$id,c/$(printf %05000d 1)",
            "git update-index --skip-worktree d/x",
            r"printf '100644 %s %s\tc/conflict\n' $id 1 $id 2 $id 3 | git update-index --index-info",
            "git -c index.threads=3 update-index --force-write-index; grep -q IEOT .git/index",
            "git update-index --index-version 4",
            "git -c index.threads=3 update-index --force-write-index; grep -q IEOT .git/index",
        ] {
            sh(temp.path(), &format!("id=$(git hash-object a/b/go.mod); {step}"));
            let file = read(&repository).unwrap_or_else(|| panic!("{format}: {step}"));
            let line = |entry: &IndexEntry| {
                let mode = if entry.is_gitlink() { GITLINK } else { FILE };
                format!("{mode:o} {} {}\t{}\n", entry.id, entry.stage, file.path(entry).escape_ascii())
            };
            assert_eq!(file.entries.iter().map(line).collect::<String>(), sh(temp.path(), "git ls-files --stage"));
        }
        let (root, mut indexes) = (&repository.root, Indexes::default());
        assert_eq!(indexes.submodules(&repository).unwrap(), [Path::new("d/sub")]);
        assert!(indexes.tracked(&root.join("c/conflict")).is_some());
        assert_eq!(indexes.blob_id(&root.join("c/conflict")), None);
        let (path, metadata) = (root.join("a/b/go.mod"), root.join("a/b/go.mod").metadata().unwrap());
        let tracked = Tracked { size: 5, modified: metadata.modified().unwrap(), executable: false };
        assert_eq!(indexes.tracked_from(&root.join("a")), [(path, tracked)]);
    }
}

#[test]
fn a_submodule_that_git_would_enter_is_never_left_out_of_a_list() {
    let listed = |mode, path| submodules(&index(2, &[entry(mode, path)], b""));
    assert_eq!(listed(GITLINK, "a/b"), Some(vec!["a/b".into()]));
    assert_eq!(listed(GITLINK | 0o644, "a/b"), Some(vec!["a/b".into()]));
    for path in ["./a/b", "a/../a/b", "a/b\0c", "/a/b", ""] {
        assert_eq!(listed(GITLINK, path), None, "{path:?}");
    }
    // The folder of a sparse index hides its entries, which matters only if it exists.
    assert_eq!((listed(0o040000, "a/"), listed(0o040000, "b/")), (None, Some(Vec::new())));
}

#[test]
fn a_path_with_a_zero_byte_is_not_returned() {
    let file = IndexFile::decode(&index(2, &[entry(FILE, "a/\0/go.mod")], b""), Kind::Sha1).unwrap();
    assert!(files_in(&file, "a".as_ref()).is_empty() && folders_with(&file, &["go.mod".into()]).is_empty());
}

#[test]
fn an_unsorted_index_gives_no_file_from_another_folder() {
    let entries = ["a/a", "n/b", "a/c", "a/d", "a/e"].map(|path| entry(FILE, path));
    let files = files_in(&IndexFile::decode(&index(2, &entries, b""), Kind::Sha1).unwrap(), "a".as_ref());
    assert!(!files.is_empty() && files.iter().all(|(path, _)| path.starts_with("a")));
}

#[test]
fn offsets_that_lead_git_to_other_entries_are_refused() {
    let is_read = |signature, numbers: &[u32]| {
        let data: Vec<u8> = numbers.iter().flat_map(|number| number.to_be_bytes()).collect();
        submodules(&index(2, &[entry(FILE, "a"), entry(FILE, "b")], &extension(signature, &data))).is_some()
    };
    assert!(is_read("IEOT", &[1, 12, 1, 76, 1]) && !is_read("IEOT", &[1, 12, 1, 200, 1]));
    assert!(is_read("EOIE", &[140, 0, 0, 0, 0, 0]) && !is_read("EOIE", &[20, 0, 0, 0, 0, 0]));
}

#[test]
fn a_deeply_nested_extension_does_not_overflow_the_stack() {
    let tree = extension("TREE", &b"a\0-1 1\n".repeat(200_000));
    assert_eq!(submodules(&index(2, &[], &tree)), Some(Vec::new()));
}

#[test]
fn compressed_paths_do_not_expand_without_limit() {
    let entry = |suffix: &[u8]| [&entry_header(FILE, usize::MAX)[..], &[0], suffix, &[0]].concat();
    let repeated = |count| index(4, &[vec![entry(&[b'a'; 100_000])], vec![entry(b""); count]].concat(), b"");
    assert!(submodules(&repeated(10)).is_some() && submodules(&repeated(8000)).is_none());
}
