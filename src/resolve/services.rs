//! Puts the start of the services before the command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use super::Error;
use super::binary::own_binary;
use super::draft::Draft;
use crate::config::work::Order;
use crate::policy::Origin;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A higher layer's service replaces a lower one's of the same name.
pub fn wrap(draft: &mut Draft<'_>, command: Vec<OsString>) -> Result<Vec<OsString>, Error> {
    let mut orders = BTreeMap::new();
    for (_, layer) in &draft.config.layers {
        for (name, service) in &layer.services {
            let order = Order {
                name: name.clone(),
                run: service.run.clone(),
                port: service.port.get(),
                ready: service.ready.clone(),
                timeout: service.timeout.map_or(TIMEOUT, |span| span.0),
                folder: layer.base.as_ref().unwrap_or(&draft.machine.folder).into(),
            };
            orders.insert(name, order);
        }
    }
    if orders.is_empty() {
        return Ok(command);
    }
    let binary = own_binary(draft, Origin::BuiltIn("services"), |_, _| false)?;
    // In a variable, so that the command stays readable in `ps` and the log.
    draft.env.insert(Order::VARIABLE.into(), serde_json::json!(Vec::from_iter(orders.values())).to_string().into());
    Ok([binary.into(), "--services".into()].into_iter().chain(command).collect())
}
