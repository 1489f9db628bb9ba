//! Puts the start of the services before the command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use policy::Origin;

use super::Error;
use super::binary::own_binary;
use super::builder::PolicyBuilder;
use crate::config::work::Order;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A higher layer's service replaces a lower one's of the same name.
pub fn wrap(builder: &mut PolicyBuilder<'_>, command: Vec<OsString>) -> Result<Vec<OsString>, Error> {
    let mut config = BTreeMap::new();
    for (_, layer) in &builder.config.layers {
        for (name, service) in &layer.services {
            let order = Order {
                name: name.clone(),
                run: service.run.clone(),
                port: service.port.get(),
                ready: service.ready.clone(),
                timeout: service.timeout.map_or(TIMEOUT, |span| span.0),
                folder: layer.base.as_ref().unwrap_or(&builder.host_env.folder).into(),
            };
            config.insert(name, order);
        }
    }
    if config.is_empty() {
        return Ok(command);
    }
    let binary = own_binary(builder, Origin::BuiltIn("services"), |_, _| false)?;
    // In a variable, so that the command stays readable in `ps` and the log.
    builder.env.insert(Order::VARIABLE.into(), serde_json::json!(Vec::from_iter(config.values())).to_string().into());
    Ok([binary.into(), "--services".into()].into_iter().chain(command).collect())
}
