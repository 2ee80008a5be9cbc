//! Where a worker may read.

use datafusion::common::{config_datafusion_err, config_err, exec_err};
use datafusion::error::Result;
use kronfusion::execution::Address;

/// Folders and URLs. A prefix is whole names, so `s3://lab/eeg` does not cover `s3://lab/eeg-private`.
pub(super) struct Allowed(pub Vec<Address>);

impl Allowed {
    pub fn new(prefixes: &[impl AsRef<str>]) -> Result<Self> {
        if prefixes.is_empty() {
            return config_err!("a worker reads nothing unless --allow names a folder or a URL");
        }
        let parse = |prefix: &str| {
            let address =
                Address::parse(prefix).map_err(|error| config_datafusion_err!("{}", error.message()))?;
            match &address.local {
                Some(local) if !local.exists() => config_err!("--allow {prefix}: it does not exist"),
                None if address.root.ends_with('/') || prefix.contains('*') => {
                    config_err!("--allow {prefix}: give a bucket or a folder in one, without wildcards")
                }
                _ => Ok(address),
            }
        };
        prefixes.iter().map(|prefix| parse(prefix.as_ref())).collect::<Result<_>>().map(Self)
    }

    /// The address to read for a file: the one that was checked, in which no link is left.
    pub fn admit(&self, name: &str, mut address: Address) -> Result<Address> {
        if let Some(local) = address.local.take() {
            address = Address::of_file(local)?;
        }
        if !self.0.iter().any(|prefix| prefix.contains(&address)) {
            return exec_err!(
                "{name}: it is outside the prefixes that the worker may read, or a link leads there; add it to --allow"
            );
        }
        if address.local.as_ref().is_some_and(|local| !local.exists()) {
            return exec_err!(
                "{name}: the worker has no such file; use an object store, or mount the files at the same path"
            );
        }
        Ok(address)
    }
}
