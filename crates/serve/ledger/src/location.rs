//! Where a home's ledger is: in its own SQLite file, or in a PostgreSQL that hosts share.

use std::path::Path;
use std::sync::Arc;

use crate::Error;
use crate::postgres::Address;

/// The variable whose URL overrides that of `config.toml`.
const VARIABLE: &str = "NEARMETAL_LEDGER";

#[derive(Clone, Debug)]
pub struct Location {
    pub(crate) home: Arc<Path>,
    pub(crate) postgres: Option<Arc<Address>>,
}

impl Location {
    /// The PostgreSQL that `NEARMETAL_LEDGER` or else the setting `ledger` names, or else the home's file.
    pub fn configured(home: &Path, setting: Option<&str>) -> Result<Self, Error> {
        let variable = std::env::var_os(VARIABLE).unwrap_or_default();
        match (variable.to_string_lossy().trim(), setting) {
            ("", None) => Ok(Self::sqlite(home)),
            ("", Some(url)) => Self::postgres(home, url, "`ledger` in config.toml"),
            (url, _) => Self::postgres(home, url, VARIABLE),
        }
    }

    pub fn sqlite(home: &Path) -> Self {
        Self {
            home: home.into(),
            postgres: None,
        }
    }

    fn postgres(home: &Path, url: &str, setting: &'static str) -> Result<Self, Error> {
        let address = Address::parse(url, |name| std::env::var(name).ok());
        let mut address = address.map_err(|cause| Error::Url { setting, cause })?;
        if setting == VARIABLE {
            address.variables.insert(0, VARIABLE.into());
        }
        Ok(Self {
            postgres: Some(address.into()),
            ..Self::sqlite(home)
        })
    }

    /// The variables without which a process would reach another ledger, or this one in another way.
    pub fn variables(&self) -> &[String] {
        self.postgres.as_ref().map_or(&[], |it| &it.variables)
    }

    /// The PostgreSQL's URL, without its password and parameters. `None` for the home's file.
    pub fn url(&self) -> Option<String> {
        self.postgres.as_ref().map(ToString::to_string)
    }
}
