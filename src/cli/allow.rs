//! `ralph-box allow`: allows a host or a port in the running boxes, and optionally saves it in the project's file.

use std::io;
use std::num::NonZeroU16;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use policy::{HostPattern, Origin};
use sys::disk;
use toml_edit::{DocumentMut, Item};

use super::{Error, flags, outside, say};
use crate::config::ports::Published;
use crate::config::{self, Config, ConfigPaths, Document, Layer, PROJECT_FILE};
use crate::state::live::{ControlRequest, Live, Reply};

/// Lets this project's running boxes reach a host, or opens a port. Exits 1 if one refuses, or if none is running and
/// nothing is saved. With no argument, it lists what waits for you or was refused.
#[derive(clap::Parser)]
#[command(name = "ralph-box allow")]
pub struct Arguments {
    /// Also add the host to the project's .ralph-box.toml
    #[arg(long, requires = "host")]
    save: bool,
    /// Let the host reach this port of the newest running box
    #[arg(long, value_name = "[HOST:]BOX", group = "subject", conflicts_with = "save")]
    publish: Option<Published>,
    /// Let the boxes reach this port on the host's loopback
    #[arg(long, value_name = "N", value_parser = flags::port, group = "subject", conflicts_with = "save")]
    host_port: Option<NonZeroU16>,
    #[arg(value_name = "HOST[:PORT]", group = "subject")]
    host: Option<HostPattern>,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("allow")?;
    let mut boxes = host_env.live();
    let (request, what, for_later) = match (&arguments.host, arguments.publish, arguments.host_port) {
        (Some(rule), ..) => {
            // With no layers, this checks the host against the managed file alone.
            Config::from_layers(Vec::new(), Vec::new())?.check_host(rule, Origin::FLAG)?;
            if arguments.save {
                say(save(&host_env.config_paths(), rule)?);
            }
            (ControlRequest::Allow(rule.to_string()), rule.to_string(), format!("ralph-box allow --save {rule}"))
        }
        (_, Some(port), _) => {
            // A port of the host can lead to only one box.
            boxes = boxes.into_iter().rfind(|live| !live.is_step).into_iter().collect();
            (ControlRequest::Publish(port), format!("--publish {port}"), format!("--publish {port}"))
        }
        (.., Some(port)) => {
            boxes.retain(|live| !live.is_step);
            (ControlRequest::HostPort(port.get()), format!("--host-port {port}"), format!("--host-port {port}"))
        }
        _ => return Ok(list(&boxes)),
    };
    let mut status = u8::from(boxes.is_empty() && !arguments.save);
    if status != 0 {
        say(format_args!("No box is running in this project; for later runs: {for_later}"));
    }
    for live in boxes {
        let problem = match live.ask(&request) {
            Ok(Reply::Refused(why)) => why,
            Err(_) if live.is_running() => {
                "it does not answer; if it is suspended, the host is allowed once you resume it with `fg`".into()
            }
            _ if live.is_step => continue,
            Err(_) => "it has just ended".into(),
            _ => {
                say(format_args!("Allowed {what} in {}", live.run));
                continue;
            }
        };
        say(format_args!("{}: {problem}", live.run));
        status = 1;
    }
    Ok(status)
}

fn list(boxes: &[Live]) -> u8 {
    let offers = |live: &Live| match live.ask(&ControlRequest::Status) {
        Ok(Reply::Status(status)) => status.offers.iter().map(|offer| format!("{}: {offer}", live.run)).collect(),
        _ => Vec::new(),
    };
    let lines: Vec<String> = boxes.iter().flat_map(offers).collect();
    lines.iter().for_each(say);
    match (boxes, &lines[..]) {
        ([], _) => say("No box is running in this project; to see what the last one was refused: ralph-box log"),
        (_, []) => say("Nothing waits for you, and no host that you could allow was refused"),
        _ => {}
    }
    boxes.is_empty().into()
}

/// Adds `rule` to the project's file, and trusts the result. The file must therefore be trusted already or need no
/// trust, or this would accept the rest of its content unseen.
fn save(config_paths: &ConfigPaths, rule: &HostPattern) -> Result<String, Error> {
    let path = config_paths.root.join(PROJECT_FILE);
    let config = Config::load(config_paths, "".as_ref(), Layer::default())?;
    config.check_host(rule, Origin::FLAG)?;
    let is_closed = |block: &HostPattern| {
        rule.exact().is_some_and(|host| block.closes(host, rule.port)) || block.covers(rule) && block.port.is_none()
    };
    if let Some((block, origin)) = config.sourced(|layer| &layer.network.block).find(|(block, _)| is_closed(block)) {
        return Err(Error::Flags(format!(
            "{origin} blocks {block}, and a block overrides an allow, so remove it first"
        )));
    }
    let read = |own: &Path| own.symlink_metadata().is_ok().then(|| config::read_text(own));
    let old = config_paths.state.records().with_host_file(&path, read).transpose()?;
    let before = Document::new(&path, old.clone().unwrap_or("version = 1\n".into()));
    let was_trusted = config_paths.state.trusts(&path, &before.digest())?;
    if let Some((key, _)) = before.widenings()?.into_iter().next().filter(|_| !was_trusted) {
        return Err(config::Error::Untrusted { path, keys: key }.into());
    }
    if before.layer()?.network.allow.contains(rule) {
        return Ok(format!("{} allows {rule} already", path.display()));
    }
    let save_error =
        |cause| Error::Io { step: format!("add to {}", path.display()), cause, fix: "add the host by hand" };
    let text = with_host(old.as_deref().unwrap_or("version = 1\n"), rule)
        .ok_or_else(|| save_error(io::ErrorKind::InvalidData.into()))?;
    // Trust the new content before writing it, or a running box's guards would treat it as an unreviewed change.
    config_paths.state.trust(&path, Document::new(&path, text.clone()).digest())?;
    let real = disk::resolve(&path).real;
    let mode = real.metadata().map_or(0o644, |file| file.permissions().mode());
    if let Err(cause) = disk::replace(&real, text.as_bytes()) {
        was_trusted.then(|| config_paths.state.trust(&path, before.digest())).transpose()?;
        return Err(save_error(cause));
    }
    let _ = disk::set_mode(&real, rustix::fs::Mode::from_raw_mode(mode as _));
    Ok(format!("Saved {rule} in {}", path.display()))
}

/// Returns `text` with `rule` added to `network.allow`, keeping the comments and the layout. Returns `None` if the text
/// has no place for it.
fn with_host(text: &str, rule: &HostPattern) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    let network = document.entry("network").or_insert_with(toml_edit::table).as_table_like_mut()?;
    let list = network.entry("allow").or_insert(Item::Value(toml_edit::Array::new().into())).as_array_mut()?;
    let start = list.iter().last().and_then(|last| last.decor().prefix()?.as_str()?.rsplit_once('\n'));
    let Some(indent) = start.map(|(_, indent)| format!("\n{indent}")) else {
        list.push(rule.to_string());
        return Some(document.to_string());
    };
    // The list has one entry per line. Whatever follows the last entry, such as a comment, must stay on that line.
    let last = list.iter_mut().last()?.decor_mut();
    let mut after = last.suffix().and_then(|text| text.as_str()).unwrap_or_default().to_owned();
    last.set_suffix("");
    after.push_str(list.trailing().as_str().unwrap_or_default());
    list.push_formatted(
        toml_edit::Value::from(rule.to_string()).decorated(format!("{}{indent}", after.trim_end()), ""),
    );
    list.set_trailing("\n");
    list.set_trailing_comma(true);
    Some(document.to_string())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_keeps_its_layout() {
        let add = |list: &str| super::with_host(&format!("[network]\nallow = {list}\n"), &"b.test".parse().unwrap());
        for comma in ["", ","] {
            let saved = add(&format!("[\n  'a.test'{comma} # why\n]")).unwrap();
            assert_eq!(saved, "[network]\nallow = [\n  'a.test', # why\n  \"b.test\",\n]\n");
        }
        assert_eq!(add("['a.test']").unwrap(), "[network]\nallow = ['a.test', \"b.test\"]\n");
    }
}
