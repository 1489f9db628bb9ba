//! Turns the default policy into JSON. Every launch reads it, and TOML takes several times as long.

use std::path::PathBuf;
use std::{env, fs};

const POLICY: &str = "policies/default.toml";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={POLICY}");
    let policy: serde_json::Value = toml::from_str(&fs::read_to_string(POLICY)?)?;
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("default.json"), policy.to_string())?)
}
