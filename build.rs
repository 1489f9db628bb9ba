//! Converts the built-in policies and profiles from TOML to JSON. Every launch parses some of them, and parsing TOML
//! takes several times as long. `src/config/embedded.rs` includes the results.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

const FOLDERS: [&str; 4] = ["policies", "profiles/agents", "profiles/services", "profiles/stacks"];

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
        fs::create_dir_all(out_dir.join(folder))?;
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "toml")
                && let Err(cause) = convert(&path, &out_dir.join(&path).with_extension("json"))
            {
                // Returning the error would print it with `Debug`, which does not show the line.
                eprintln!("{}: {cause}", path.display());
                std::process::exit(1);
            }
        }
    }
    Ok(())
}

fn convert(source: &Path, destination: &Path) -> Result<(), Box<dyn Error>> {
    let value: serde_json::Value = toml::from_str(&fs::read_to_string(source)?)?;
    Ok(fs::write(destination, value.to_string())?)
}
