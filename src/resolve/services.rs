//! Wraps the command in `ralph-box --services`, which starts the services first.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use policy::Origin;

use super::Error;
use super::binary::own_binary;
use super::builder::PolicyBuilder;
use crate::config::work::ServiceSpec;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the services to start. A higher layer's service replaces a lower one's of the same name.
pub fn find(builder: &PolicyBuilder<'_>) -> Result<Vec<ServiceSpec>, Error> {
    let mut specs = BTreeMap::new();
    for (_, layer) in &builder.config.layers {
        for (name, service) in &layer.services {
            let spec = ServiceSpec {
                name: name.clone(),
                run: service.run.clone(),
                port: service.port.get(),
                ready: service.ready.clone(),
                timeout: service.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0),
                folder: layer.base.as_ref().unwrap_or(&builder.host_env.folder).into(),
            };
            specs.insert(name, spec);
        }
    }
    let skipped: Vec<&String> = builder.config.list(|layer| &layer.skipped_services).collect();
    if let Some(unknown) = skipped.iter().find(|name| !specs.contains_key(**name)) {
        return Err(Error::NoService(unknown.to_string()));
    }
    Ok(specs.into_values().filter(|spec| !skipped.contains(&&spec.name)).collect())
}

/// Returns the command unchanged if there are no services.
pub fn wrap(
    builder: &mut PolicyBuilder<'_>,
    specs: &[ServiceSpec],
    command: Vec<OsString>,
) -> Result<Vec<OsString>, Error> {
    if specs.is_empty() {
        return Ok(command);
    }
    let binary = own_binary(builder, Origin::BuiltIn("services"), |_, _| false)?;
    // The services are passed in a variable, so that the command line stays readable in `ps` and the log.
    builder.env.insert(ServiceSpec::VARIABLE.into(), serde_json::json!(specs).to_string().into());
    Ok([binary.into(), "--services".into()].into_iter().chain(command).collect())
}
